"""From a plan to a report and a shared library, through Relax."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tvm

from ...runtime.report import Report
from ...strategy.choice import Choice
from ...support.tracing import phase
from ...toolchain.build import link_model
from ..plan import Plan
from ..report import Call, make_report
from ..targets import make_target
from . import pipeline
from .emit import CHOICE, to_module
from .provenance import place_of
from .schedules import SHARED_BYTES, WHY_PLAIN


class Compiler:
    runtime, needs_relay = "relax", False

    def __init__(self, plan: Plan) -> None:
        self._plan, self._target = plan, make_target(plan.strategy.gpu)
        with phase("write Relax"):
            module = to_module(plan.graph, plan.strategy)
        plan.dump.stage("relax.py", module.script)
        with phase("schedule"):
            self._module, self._choices = pipeline.schedule(module, self._target)
        plan.dump.stage("scheduled.py", self._module.script)

    @property
    def shared_bytes(self) -> int:
        ours = [
            kernel.shared_bytes for each in self._choices.values() for kernel in each.all_kernels
        ]
        tvms = [int(each.attrs.get(SHARED_BYTES, 0)) for each in self._module.functions.values()]
        return max(ours + tvms)

    def report(self) -> Report:
        calls, nodes, notes = [], self._plan.graph.nodes(), []
        for block in self._module["main"].body.blocks:
            for binding in block.bindings:
                kind = getattr(getattr(binding.value, "op", None), "name", "")
                node = None if (place := place_of(binding.var)) is None else nodes[place]
                if kind == "relax.call_dps_packed":
                    name = str(binding.value.args[0].global_symbol)
                    calls.append(Call(name, node, self._choices.get(name)))
                elif kind == "relax.call_tir":
                    callee = binding.value.args[0]
                    if choice := self._module[callee].attrs.get(CHOICE):  # our shader
                        calls.append(
                            Call(f"int8cuda_tvm_{callee.name_hint}", node, Choice.loads(choice))
                        )
                        continue
                    body = self._module[callee].body
                    # Each loop nest at the top of a function is a launch of its own.
                    nests = len(getattr(getattr(body, "block", body).body, "seq", [body]))
                    calls += [Call(f"int8cuda_tvm_{callee.name_hint}", node)] * nests
                    if why := self._module[callee].attrs.get(WHY_PLAIN):
                        what = repr(node.name) if node and node.name else callee.name_hint
                        notes.append(
                            f"{what} has a plain schedule, as TVM's default does not suit it: {why}"
                        )
        report = make_report(self._plan, calls)
        report["notes"] = [*report["notes"], *notes]
        return report

    def export(self, library: Path) -> Iterable[np.ndarray]:
        plan = self._plan
        weights: Iterable[np.ndarray] = []
        if plan.strategy.gpu.is_vulkan:
            built = pipeline.build_for_vulkan(self._module, self._target)
        else:
            built, weights = pipeline.build(
                self._module,
                self._choices,
                self._target,
                plan.dump,
                plan.signature,
                plan.signature.narrows,
            )
        executable = tvm.relax.build(built, self._target, relax_pipeline=None)
        executable.export_library(
            str(library), fcompile=link_model, workspace_dir=str(library.parent)
        )
        return weights
