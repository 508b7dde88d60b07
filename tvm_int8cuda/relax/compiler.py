"""From a plan to a report and a shared library, through Relax."""

from pathlib import Path
from typing import Any

import tvm

from ..plan import Plan
from ..report import make_report
from ..targets import make_target
from ..toolchain.build import run_tool
from ..toolchain.locate import find_cxx
from . import pipeline
from .emit import to_module


class Compiler:
    runtime = "relax"

    def __init__(self, plan: Plan) -> None:
        self._plan, self._target = plan, make_target(plan.strategy.gpu)
        self._module, self._choices = pipeline.schedule(
            to_module(plan.graph, plan.strategy), self._target
        )

    def report(self) -> dict[str, Any]:
        calls = []
        for block in self._module["main"].body.blocks:
            for binding in block.bindings:
                kind = getattr(getattr(binding.value, "op", None), "name", "")
                if kind == "relax.call_dps_packed":
                    name = str(binding.value.args[0].global_symbol)
                    calls.append((name, self._choices.get(name)))
                elif kind == "relax.call_tir":
                    callee = binding.value.args[0]
                    body = self._module[callee].body
                    # Each loop nest at the top of a function is a launch of its own.
                    nests = len(getattr(getattr(body, "block", body).body, "seq", [body]))
                    calls += [(f"int8cuda_tvm_{callee.name_hint}", None)] * nests
        return make_report(self._plan, calls)

    def export(self, library: Path) -> None:
        def link(output: str, objects: list[str], **options: Any) -> None:
            run_tool(
                [find_cxx(), "-shared", *objects, "-ldl", "-lrt", "-lpthread", "-o", output],
                library.parent,
            )

        built = pipeline.build(self._module, self._choices, self._target)
        executable = tvm.relax.build(built, self._target, relax_pipeline=None)
        executable.export_library(str(library), fcompile=link, workspace_dir=str(library.parent))
