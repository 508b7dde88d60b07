"""Turns each LayerNorm or RMSNorm, with the sums and table lookups before it, into one kernel."""

from dataclasses import replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, substitute
from ...graph.reference import reduced_in
from ...problems import Norm, Term
from ...problems.base import floats
from ...problems.kinds.norm import MAX_TERMS, ROTATIONS, NormScalars, hadamard
from ...strategy.selection import Strategy
from ...support import dims
from ...support.dims import Dim, Shape
from ..canonical.find_integer_products import describe
from ..canonical.find_layer_norm import NORMS
from ..match import FLOAT_TYPES, either_order, scaled, stored_form
from ..products.mixed_residuals import block_product


def _is_product(node: Node) -> bool:
    """Whether it is a product, apart from scales and casts."""
    node = base(node)
    while node.op in ("multiply", "cast"):
        node = base(max(node.inputs, key=lambda x: (not x.is_constant, x.size == node.size)))
    return node.op in ("int_matmul", "int_conv", "matmul", "conv")


def _ends_an_epilogue(total: Node) -> bool:
    """Whether a product will add the rest as its residual, which moves the fewest bytes."""
    for term in total.inputs:
        node = base(term)
        while node.op in ("add", "multiply") and any(x.is_constant for x in node.inputs):
            node = base(min(node.inputs, key=lambda x: x.is_constant))
        if _is_product(node) and total.inputs[0].shape == total.inputs[1].shape:
            return True
    return False


def _period(term: Shape, whole: Shape) -> Dim | None:
    """After how many rows a broadcast term repeats; None if it does not simply repeat."""
    while len(term) > 1 and term[0] == 1:
        term = term[1:]
    return dims.product(term[:-1]) if term and whole[-len(term) :] == term else None


def _addends(graph: Graph, x: Node) -> list[Node]:
    addends = [x]
    for _ in range(MAX_TERMS - 1):
        for node in addends:
            if node.op != "add" or any(map(block_product, node.inputs)):
                continue
            if graph.only_user(node) is None and (node is not x or _ends_an_epilogue(x)):
                continue
            is_bias = any(a.is_constant and _is_product(b) for a, b in either_order(node))
            if not is_bias and all(_period(each.shape, x.shape) for each in node.inputs):
                at = addends.index(node)
                addends[at : at + 1] = node.inputs
                break
    return addends


def _lookup(addend: Node) -> tuple[Node, Node, float, float] | None:
    """(table, indices, scale, zero), if it is rows of a constant table."""
    unscaled, factor = scaled(addend) or (addend, 1.0)
    data, scale, zero = stored_form(unscaled)
    take = base(data)
    if take.op != "take" or take.attrs["axis"] != 0:
        return None
    table, ids = take.inputs
    is_table = table.is_constant and table.shape[1:] == addend.shape[-1:]
    return (table, ids, scale * factor, zero) if is_table else None


def _call(graph: Graph, norm: Node) -> KernelCall:
    x, gamma, beta = norm.inputs
    operands = {"gamma": ops.cast(gamma, "float32"), "beta": ops.cast(beta, "float32")}
    terms, params = [], []
    addends = _addends(graph, x)
    for i, addend in enumerate(addends):
        period = _period(addend.shape, x.shape)
        assert period is not None
        if lookup := _lookup(addend):
            data, ids, scale, zero = lookup
            operands[f"ids{i}"] = ids
            terms.append(Term(data.dtype, period, ids.dtype, data.value.shape[0]))
        else:
            data, scale, zero = stored_form(addend)
            terms.append(Term(data.dtype, period))
        operands[f"data{i}"] = data
        params.append((scale, zero))
    rows, width = dims.product(x.shape[:-1]), dims.largest(x.shape[-1])
    problem = Norm(rows, width, tuple(terms), x.dtype, centres=norm.op == "layer_norm")
    if graph.only_user(x) is None and (len(addends) > 1 or _lookup(x)):
        problem = replace(problem, sum_dtype=x.dtype)
    scalars = NormScalars(norm.attrs["epsilon"], gain=1, zero=0, terms=params)
    operands["scalars"] = ops.const(floats(scalars))
    return KernelCall(problem, operands, name=norm.name)


def _rotated(graph: Graph, norm: Node, call: KernelCall) -> tuple[Node, KernelCall] | None:
    """The Hadamard transform of groups of columns that alone reads the norm, and a call for both."""
    product, *others = graph.readers(norm)
    if others or product.op != "matmul" or not (matrix := product.inputs[1]).is_constant:
        return None
    size, problem = matrix.value.shape[-1], call.problem
    assert isinstance(problem, Norm)
    if matrix.shape != (size, size) or size not in ROTATIONS or problem.width % size:
        return None
    if not np.array_equal(matrix.value, matrix.value[:, :1] * hadamard(size)):
        return None
    factors = ops.const(np.resize(matrix.value[:, 0], problem.width), "float32")
    affine = {name: ops.multiply(call.operands[name], factors) for name in ("gamma", "beta")}
    return product, call.changed(replace(problem, rotation=size), **affine)


def _written_out(norm: Node) -> Node:
    x, gamma, beta = (ops.cast(each, reduced_in(each.dtype)) for each in norm.inputs)
    normal = ops.multiply(x, ops.inverse_rms(x, norm.attrs["epsilon"]))
    return ops.cast(ops.add(ops.multiply(normal, gamma), beta), norm.dtype)


def fuse_norms(graph: Graph, strategy: Strategy) -> None:
    for norm in graph.find(*NORMS):
        # The kernel reads gamma and beta before the previous kernel has finished.
        constant = all(each.is_constant for each in norm.inputs[1:])
        if norm.dtype not in FLOAT_TYPES or not constant:
            reason = "it is not fp16 or fp32 with constant weights"
        elif strategy.takes((call := _call(graph, norm)).problem):
            last, call = _rotated(graph, norm, call) or (norm, call)
            outputs = call.outputs()
            substitute(graph, last, outputs["out"])
            if "sum" in outputs:
                substitute(graph, norm.inputs[0], outputs["sum"])
            continue
        else:
            reason = strategy.why_not(call.problem)
        graph.notes.append(f"{describe(norm)} is not fused: {reason}")
        if norm.op == "rms_norm":
            graph.replace(norm, _written_out(norm))
