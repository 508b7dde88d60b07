"""From a plan to a report and a shared library, through Relay."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import autotvm, relay

from ...graph.ir import Node
from ...runtime.report import Report
from ...support import dims
from ...support.errors import Int8CudaError
from ...toolchain.build import Unit, compile_units, link_model, link_object
from ..model_source import executor_units
from ..plan import Plan
from ..report import Call, make_report
from ..targets import make_target
from . import tasks
from .codegen import command_list_of, functions_in
from .emit import to_module
from .hook import PASS
from .launching.commands import CommandList
from .launching.model import called_functions, model_source


class Compiler:
    runtime = "relay"
    needs_relay = False  # known after `export`

    def __init__(self, plan: Plan) -> None:
        for name, spec in plan.signature.inputs.items():
            if free := dims.symbols(spec.shape):
                raise Int8CudaError(
                    f"input {name!r} has the free dimension {free[0]}, and --max-shapes needs "
                    "TVM 0.27. Under 0.19, give --shapes."
                )
        self._plan, self._target = plan, make_target(plan.strategy.gpu)
        # Numbered, as their names would reach generated code.
        self._module = to_module(
            plan.graph, plan.strategy, [f"input{i}" for i in range(len(plan.graph.inputs))]
        )
        plan.dump.stage("relay.txt", lambda: self._module.astext(show_meta_data=False))

    def report(self) -> Report:
        T = relay.transform  # noqa: N806
        with self._target, tvm.transform.PassContext(opt_level=3):
            passes = [
                relay.qnn.transform.CanonicalizeOps(),
                T.SimplifyInference(),
                T.FoldConstant(),
                T.FuseOps(),
            ]
            fused = tvm.transform.Sequential(passes)(self._module)
        calls, nodes = list[Call](), self._plan.graph.nodes()

        def node_of(call: Any) -> Node | None:
            return nodes[call.span.line] if isinstance(call.span, tvm.ir.Span) else None

        def note(expr: Any) -> None:
            if not (isinstance(expr, relay.Call) and isinstance(expr.op, relay.Function)):
                return
            marks = dict(expr.op.attrs)
            if command_list := command_list_of(expr.op):
                (choice,) = map(tasks.tuned, command_list.choices)
                calls.append(Call(str(marks["global_symbol"]), node_of(expr), choice))
            elif "Primitive" in marks and "relay.reshape_only" not in marks:
                operators = relay.analysis.list_op_freqs(tvm.IRModule.from_expr(expr.op))
                calls.append(Call("_".join(["fused", *map(str, operators)]), node_of(expr.op.body)))

        relay.analysis.post_order_visit(fused["main"].body, note)
        return make_report(self._plan, calls)

    @property
    def shared_bytes(self) -> int:
        """This TVM's own kernels stay within the 48 KiB that every GPU has."""
        choices = (choice for each in self._functions().values() for choice in each.choices)
        return max((choice.kernels[0].shared_bytes for choice in choices), default=0)

    def export(self, library: Path) -> Iterable[np.ndarray]:
        functions, arch = self._functions(), self._plan.strategy.gpu.arch
        units = [unit for each in functions.values() for unit in each.units()]
        compile_units([*units, *executor_units(arch)], self._plan.dump)
        # Any context but the fallback keeps relay.build from downloading tuning logs.
        with autotvm.apply_history_best([]), tvm.transform.PassContext(3, disabled_pass=[PASS]):
            built = relay.build(self._module, target=self._target)
        source, weights = model_source(built, self._plan.signature, functions)
        self.needs_relay = bool(called_functions(built) - functions.keys())
        model = Unit(source, arch, host_only=True)
        kernels = [unit for each in functions.values() for unit in each.kernel_units()]
        linked = link_object(
            compile_units([*kernels, model, *executor_units(arch)], self._plan.dump)
        )
        built.export_library(str(library), link_model, [str(linked)])
        return weights

    def _functions(self) -> dict[str, CommandList]:
        """Ours by name, with the configs of any log that is being applied."""
        return {name: x.choosing(tasks.tuned) for name, x in functions_in(self._module)}
