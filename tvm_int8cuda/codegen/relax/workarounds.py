"""The faults of TVM 0.27's Relax passes that we step around. Each has a test that shows the fault."""

from typing import Any

import tvm
from tvm import relax, topi


@relax.expr_functor.mutator
class _MakeEmptyTensors(relax.PyExprMutator):
    def visit_generic_const_(self, constant: Any) -> Any:
        shape = [int(extent) for extent in getattr(constant.ty, "shape", ())]
        if all(shape):
            return constant
        return self.builder_.emit_te(topi.full, shape, str(constant.ty.dtype), 0)


@tvm.transform.module_pass(opt_level=0, name="FoldConstant")
def fold_constants(module: Any, context: Any) -> Any:
    """FoldConstant, but empty tensors are made at run time: a file with an empty one cannot be loaded."""
    module = relax.transform.FoldConstant()(module)
    mutator = _MakeEmptyTensors(module)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            mutator.builder_.update_func(name, mutator.visit_expr(function))
    return mutator.builder_.get()


def returned_calls(function: Any) -> dict[Any, Any]:
    """The calls, by variable, from which a lowered function's result is put together."""
    values = {b.var: b.value for block in function.body.blocks for b in block.bindings}
    found, waiting = {}, list(relax.analysis.free_vars(function.body.body))
    while waiting:
        if (value := values.pop(var := waiting.pop(), None)) is not None:
            waiting.extend(relax.analysis.free_vars(value))
            if isinstance(value, relax.Call):
                found[var] = value
    return found


def rewrite_cuda_graph(module: Any) -> Any:
    """RewriteCUDAGraph, with each call's outputs in memory of their own.

    It keeps all storage from call to call, except that of outputs, which it loses track of at a
    reshape or a tuple's item. So while it runs, functions also return what lies behind those.
    """

    def returning(function: Any, result: Any, ty: Any) -> Any:
        body = relax.SeqExpr(function.body.blocks, result)
        return relax.Function(function.params, body, ty, function.is_pure, function.attrs)

    module = module.clone()
    functions = {name: f for name, f in module.functions_items() if isinstance(f, relax.Function)}
    for name, function in functions.items():
        behind = [var for var in returned_calls(function) if isinstance(var.ty, relax.TensorType)]
        widened = relax.Tuple([function.body.body, *behind])
        module[name] = returning(function, widened, relax.AnyType())
    module = relax.transform.RewriteCUDAGraph()(relax.transform.Normalize()(module))
    for name, function in functions.items():
        module[name] = returning(module[name], module[name].body.body.fields[0], function.ret_ty)
    return relax.transform.Normalize()(module)
