"""Which node of our graph each call of a scheduled module computes.

TVM's fusion renames variables and shares equal functions, so the answer is found by walking the
module before and after it in step.
"""

from typing import Any

import tvm
from tvm import relax

_PREFIX = "node"


def variable_name(place: int) -> str:
    """For the node at this place in the graph's order. The model's own names stay out of TVM."""
    return f"{_PREFIX}{place}_"


def place_of(variable: Any) -> int | None:
    number = variable.name.removeprefix(_PREFIX).partition("_")[0]
    return int(number) if variable.name.startswith(_PREFIX) and number.isdecimal() else None


def _values(function: Any) -> dict[Any, Any]:
    return {b.var: b.value for block in function.body.blocks for b in block.bindings}


def _operands(value: Any) -> list[Any]:
    if isinstance(value, relax.Call):
        return list(value.args)
    if isinstance(value, relax.TupleGetItem):
        return [value.tuple_value]
    if isinstance(value, relax.Tuple):
        return list(value.fields)
    return [value] if isinstance(value, relax.Var) else []


def _old_variables(before: Any, after: Any) -> dict[Any, Any]:
    """For each variable of the fused main function, the one that had its value before."""
    old_values, new_values = _values(before["main"]), _values(after["main"])
    found: dict[Any, Any] = {}
    # Inside a fused function, `scope` has its variables' values and its parameters' arguments.
    stack: list[tuple[Any, Any, dict[Any, Any]]] = [
        (before["main"].body.body, after["main"].body.body, {})
    ]
    while stack:
        old, new, scope = stack.pop()
        if isinstance(new, relax.Var) and old in old_values:
            if new in scope:
                new = scope.pop(new)
                if isinstance(new, relax.Var):
                    stack.append((old, new, scope))
                    continue
            elif new in new_values and new not in found:
                found[new], new = old, new_values[new]
                if isinstance(getattr(new, "op", None), relax.GlobalVar):
                    fused = after[new.op]
                    scope = _values(fused) | dict(zip(fused.params, new.args, strict=True))
                    stack.append((old, fused.body.body, scope))
                    continue
            else:
                continue
            old = old_values[old]
        elif isinstance(new, relax.Var):
            continue
        stack += [(a, b, scope) for a, b in zip(_operands(old), _operands(new), strict=False)]
    return found


@relax.expr_functor.mutator
class _Renamer(relax.PyExprMutator):
    def __init__(self, old_variables: dict[Any, Any]) -> None:
        super().__init__()
        self.old_variables = old_variables

    def visit_dataflow_var_def_(self, var: Any) -> Any:
        return relax.DataflowVar(self.old_variables.get(var, var).name, var.ty)

    def visit_var_def_(self, var: Any) -> Any:
        old = self.old_variables.get(var)
        return var if old is None else relax.Var(old.name, var.ty)


@tvm.transform.module_pass(opt_level=0, name="FuseOpsKeepingNames")
def fuse_ops_keeping_names(module: Any, context: Any) -> Any:
    fused = relax.transform.FuseOps()(module)
    if "main" in fused:
        fused["main"] = _Renamer(_old_variables(module, fused)).visit_expr(fused["main"])
    return fused
