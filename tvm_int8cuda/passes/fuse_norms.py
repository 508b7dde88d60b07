"""Turns each LayerNorm, with the sums and table lookups before it, into one kernel."""

from ..graph import ops
from ..graph.ir import Graph, Node
from ..graph.kernels import KernelCall, base, substitute
from ..problems import Norm, Term
from ..problems.norm import MAX_TERMS
from ..strategy.selection import Strategy
from ..support import dims
from ..support.dims import Dim, Shape
from .find_integer_products import describe
from .match import FLOAT_TYPES, either_order, stored_form


def _is_product(node: Node) -> bool:
    """Or one that is only scaled."""
    node = base(node)
    while node.op in ("multiply", "cast"):
        node = base(max(node.inputs, key=lambda x: (not x.is_constant, x.size == node.size)))
    return node.op in ("int_matmul", "int_conv", "matmul", "conv")


def _period(term: Shape, whole: Shape) -> Dim | None:
    """After how many rows a broadcast term repeats; None if it does not simply repeat."""
    while len(term) > 1 and term[0] == 1:
        term = term[1:]
    return dims.product(term[:-1]) if term and whole[-len(term) :] == term else None


def _addends(graph: Graph, x: Node) -> list[Node]:
    addends = [x]
    for _ in range(MAX_TERMS - 1):
        for node in addends:
            if node.op != "add" or graph.only_user(node) is None:
                continue
            is_bias = any(a.is_constant and _is_product(b) for a, b in either_order(node))
            if not is_bias and all(_period(each.shape, x.shape) for each in node.inputs):
                at = addends.index(node)
                addends[at : at + 1] = node.inputs
                break
    return addends


def _call(graph: Graph, norm: Node) -> KernelCall:
    x, gamma, beta = norm.inputs
    operands = {"gamma": ops.cast(gamma, "float32"), "beta": ops.cast(beta, "float32")}
    terms, scalars = [], [norm.attrs["epsilon"], 1, 0]
    for i, addend in enumerate(_addends(graph, x)):
        data, scale, zero = stored_form(addend)
        period, lookup = _period(addend.shape, x.shape), base(data)
        assert period is not None
        scalars += [scale, zero]
        table = lookup.inputs[0] if lookup.op == "take" and lookup.attrs["axis"] == 0 else None
        if table and table.is_constant and table.shape[1:] == x.shape[-1:]:
            operands |= {f"data{i}": table, f"ids{i}": lookup.inputs[1]}
            terms.append(Term(data.dtype, period, lookup.inputs[1].dtype, table.value.shape[0]))
        else:
            operands[f"data{i}"] = data
            terms.append(Term(data.dtype, period))
    problem = Norm(dims.product(x.shape[:-1]), dims.largest(x.shape[-1]), tuple(terms), x.dtype)
    return KernelCall(
        problem, operands | {"scalars": ops.const(scalars, "float32")}, name=norm.name
    )


def fuse_norms(graph: Graph, strategy: Strategy) -> None:
    for norm in graph.find("layer_norm"):
        # The kernel reads gamma and beta before the previous kernel has finished.
        constant = all(each.is_constant for each in norm.inputs[1:])
        if norm.dtype not in FLOAT_TYPES or not constant:
            reason = "it is not fp16 or fp32 with constant weights"
        elif strategy.takes((call := _call(graph, norm)).problem):
            substitute(graph, norm, call.outputs()["out"])
            continue
        else:
            reason = strategy.why_not(call.problem)
        graph.notes.append(f"{describe(norm)} is not fused: {reason}")
