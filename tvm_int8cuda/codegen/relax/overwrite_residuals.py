"""Has a convolution store its result over its residual, if nothing reads that later.

A residual network then keeps one large tensor in the L2 cache, where two would not fit.
"""

from collections.abc import Mapping
from typing import Any

from tvm import relax

from ...strategy.choice import Choice
from ..dispatch import operand_slots


class _Lifetimes:
    """Of the allocations in a function whose calls have explicit results."""

    def __init__(self, function: Any) -> None:
        self.bindings = list(function.body.blocks[0].bindings)
        self.allocations = set[Any]()
        self.memory: dict[Any, set[Any]] = {}  # what a variable may be a view of
        self.last_use: dict[Any, int] = {}
        fields: dict[Any, Any] = {}
        for place, binding in enumerate(self.bindings):
            value = binding.value
            if isinstance(value, relax.Tuple):
                fields[binding.var] = value.fields
            if isinstance(value, relax.TupleGetItem) and value.tuple_value in fields:
                value = fields[value.tuple_value][value.index]
            if getattr(getattr(value, "op", None), "name", "") == "relax.builtin.alloc_tensor":
                self.allocations.add(binding.var)
            else:
                self.memory[binding.var] = self.behind(value)
                self.last_use |= dict.fromkeys(self.memory[binding.var], place)
        self.last_use |= dict.fromkeys(self.behind(function.body.body), len(self.bindings))

    def behind(self, value: Any) -> set[Any]:
        variables = relax.analysis.free_vars(value)
        tensors = (
            each for each in variables if isinstance(each.ty, relax.TensorType | relax.TupleType)
        )
        return set().union(*(self.memory.get(each, {each}) for each in tensors))


def _residuals(function: Any, choices: Mapping[str, Choice]) -> dict[Any, Any]:
    """For each allocation that is not needed, the tensor that can take its place."""
    lifetimes, found = _Lifetimes(function), {}
    for place, binding in enumerate(lifetimes.bindings):
        callee = getattr(binding.value, "op", None)
        choice = isinstance(callee, relax.ExternFunc) and choices.get(str(callee.global_symbol))
        if not choice or not all(kernel.may_overwrite_residual for kernel in choice.kernels):
            continue
        tensors = [each for each in binding.value.args if not isinstance(each, relax.ShapeExpr)]
        names = [*operand_slots(choice), "out"]
        operands = dict(zip(names, tensors, strict=False))
        residual, out = operands.pop("residual"), operands.pop("out")
        memory = lifetimes.behind(residual)
        is_own = len(memory) == 1 and memory <= lifetimes.allocations
        is_shared = any(memory & lifetimes.behind(each) for each in operands.values())
        is_read_later = any(lifetimes.last_use[each] > place for each in memory)
        is_returned = lifetimes.last_use[out] == len(lifetimes.bindings)
        if is_own and not (is_shared or is_read_later or is_returned):
            found[out] = residual
    return found


def overwrite_residuals(module: Any, choices: Mapping[str, Choice]) -> Any:
    """After CallTIRRewrite, and before memory is planned, which takes a reshape for a view."""
    if not any(each.kernels[0].may_overwrite_residual for each in choices.values()):
        return module
    module = module.clone()
    for name, function in module.functions_items():
        is_flat = isinstance(function, relax.Function) and len(function.body.blocks) == 1
        if not is_flat or not (found := _residuals(function, choices)):
            continue
        builder = relax.BlockBuilder()
        views = {
            out: builder.normalize(relax.op.reshape(residual, out.ty.shape))
            for out, residual in found.items()
        }
        bindings = [
            relax.VarBinding(each.var, views[each.var]) if each.var in views else each
            for each in function.body.blocks[0].bindings
        ]
        body = relax.SeqExpr([relax.BindingBlock(bindings)], function.body.body)
        module[name] = builder.normalize(
            relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
        )
    return module
