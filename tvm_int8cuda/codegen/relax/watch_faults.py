"""Has each call of a Relax function spoil its outputs if it faults: see VmFaults in vm_support.cuh."""

from typing import Any

from tvm import relax


def _not_computed(function: Any) -> list[Any]:
    """The parameters and constants that it returns, or returns views of. They must not be filled."""
    values = {b.var: b.value for block in function.body.blocks for b in block.bindings}
    found, waiting = [], [function.body.body]
    for expr in waiting:
        if expr in values:
            waiting.append(values[expr])
        elif isinstance(expr, relax.Tuple):
            waiting += expr.fields
        elif isinstance(expr, relax.TupleGetItem):
            waiting.append(expr.tuple_value)
        elif not isinstance(expr, relax.Call):
            found.append(expr)
        elif getattr(expr.op, "name", "") == "relax.reshape":
            waiting.append(expr.args[0])
    return found


def _watched(function: Any, narrows: bool, key: int) -> Any:
    def call(name: str, *arguments: Any) -> Any:
        value = relax.Call(relax.ExternFunc(name), arguments, None, [relax.TupleType([])])
        return relax.VarBinding(relax.Var("_", relax.TupleType([])), value)

    # The VM keeps whatever it is asked to allocate once, so each VM has a flag of its own.
    maker = relax.Tuple([relax.ExternFunc("int8cuda_new_faults"), relax.prim_value(key)])
    kept = relax.op.call_builtin_with_ctx(
        "vm.builtin.cuda_graph.get_cached_alloc", maker, ty_args=relax.AnyType()
    )
    faults, result = relax.Var("faults", relax.AnyType()), function.body.body
    begin = call("int8cuda_watch_faults", faults, relax.Tuple(list(function.params)))
    excluded = relax.Tuple(_not_computed(function))
    end = call("int8cuda_watch_faults", faults, result, excluded, relax.prim_value(int(narrows)))
    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    block = relax.BindingBlock([relax.VarBinding(faults, kept), begin, *bindings, end])
    body = relax.SeqExpr([block], result)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def watch_faults(module: Any, narrows: bool) -> Any:
    module = module.clone()
    for number, (name, function) in enumerate(module.functions_items()):
        is_public = isinstance(function, relax.Function) and "global_symbol" in function.attrs
        if is_public and "_cuda_graph_" not in name.name_hint:
            module[name] = _watched(function, narrows, 2**40 + number)
    return relax.transform.Normalize()(module)
