"""Turns the global buffers that a TIR function allocates for itself into extra results.

Relax then plans them with all other memory, and no allocation happens inside a CUDA graph.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax


def _scratch(function: Any) -> list[Any]:
    root = getattr(function.body, "block", None)
    return [buffer for buffer in root.alloc_buffers if buffer.scope() == "global"] if root else []


def with_scratch_as_params(function: Any, at: int) -> Any:
    if not (scratch := _scratch(function)):
        return function
    root = function.body.block
    kept = [buffer for buffer in root.alloc_buffers if buffer.scope() != "global"]
    block = type(root)(
        root.iter_vars, root.reads, root.writes, root.name_hint, root.body,
        root.init, kept, root.match_buffers, root.annotations,
    )  # fmt: skip
    params = [*list(function.params)[:at], *scratch, *list(function.params)[at:]]
    body = type(function.body)([], True, block)
    return tvm.tirx.PrimFunc(params, body, function.ret_type, attrs=function.attrs)


def sizes_as_called(function: Any, call: Any) -> dict[Any, Any]:
    """For each of a TIR function's variables, the size that a call_tir gives it."""
    inputs, results = call.args[1].fields, list(getattr(call.ty, "fields", [call.ty]))
    types, sizes = [each.ty for each in inputs] + results, dict[Any, Any]()
    for param, ty, value in zip(function.params, types, [*inputs, *results], strict=False):
        is_tensor = isinstance(ty, relax.TensorType)
        pairs = zip(param.shape, ty.shape or (), strict=False) if is_tensor else [(param, value)]
        sizes.update((dim, size) for dim, size in pairs if isinstance(dim, tvm.ir.Var))
    return sizes


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.module, self.variable = module, ""

    def visit_var_binding_(self, binding: Any) -> None:
        self.variable = binding.var.name  # which tells `inspect` the call's node
        relax.PyExprMutator.visit_var_binding_(self, binding)

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if getattr(call.op, "name", "") != "relax.call_tir" or not _scratch(
            self.module[call.args[0]]
        ):
            return call
        name, inputs = call.args[:2]
        function, results = self.module[name], list(getattr(call.ty, "fields", [call.ty]))
        sizes = sizes_as_called(function, call)
        as_called = tvm.ir.Var, lambda var: sizes.get(var, var)
        extra = [
            relax.TensorType([tvm_ffi.structural_map(dim, as_called) for dim in b.shape], b.dtype)
            for b in _scratch(function)
        ]
        lifted = self.builder_.add_func(
            with_scratch_as_params(function, len(inputs.fields) + len(results)), name.name_hint
        )
        out = self.builder_.emit(relax.call_tir(lifted, inputs, results + extra), self.variable)
        return relax.Tuple([out[i] for i in range(len(results))]) if len(results) > 1 else out[0]


@tvm.transform.module_pass(opt_level=0, name="LiftScratch")
def lift_scratch(module: Any, context: Any) -> Any:
    rewriter = _Rewriter(module)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            rewriter.builder_.update_func(name, rewriter.visit_expr(function))
    return relax.transform.DeadCodeElimination()(rewriter.builder_.get())
