"""Rewrites each spelling of "int8 with a scale for each row" into one:

    scale = max(max(abs(x), last axis), floor) * gain
    values = quantize(x, scale, 0)

and the float that it stands for into dequantize(values, scale, 0). Rows may be groups of a token's
columns, if the model reshapes first.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import base, substitute
from ...graph.pattern import Op, matches
from ...problems.rows import GROUP
from ..match import FLOAT_TYPES, either_order, is_zero, other_operand, scaled, shrink


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


@dataclass(frozen=True)
class RowScale:
    """(max(the largest magnitude in each row of x, floor) * gain) ** power."""

    x: Node
    floor: float = 0.0
    gain: float = 1.0
    power: int = 1

    def times(self, factor: float) -> "RowScale":
        return replace(self, gain=self.gain * factor**self.power)

    def inverse(self) -> "RowScale":
        return replace(self, power=-self.power)

    def is_like(self, other: "RowScale") -> bool:
        return self.x is other.x and _close(self.floor, other.floor)

    def build(self) -> Node:
        largest = ops.reduce("max", ops.elementwise("abs", self.x), [-1])
        return ops.multiply(ops.elementwise("maximum", largest, self.floor), self.gain)


def _extreme(node: Node) -> tuple[Node, str] | None:
    """(x, "max" or "min") if, where it is positive, the node is that far from 0 in x's rows."""
    node = base(node)
    turn = node.op if node.op in ("abs", "negative") else None
    node = base(node.inputs[0]) if turn else node
    for inner, bound in either_order(node) if node.op in ("maximum", "minimum") else ():
        if is_zero(shrink(bound)) and base(inner).op == node.op[:3]:
            node = base(inner)
    if node.op not in ("max", "min") or node.attrs["axes"] != (node.rank - 1,):
        return None
    right_way = turn == "abs" or (turn == "negative") == (node.op == "min")
    return (node.inputs[0], node.op) if right_way else None


def _as_scale(node: Node, known: dict[Node, RowScale]) -> RowScale | None:
    if node.op == "max" and node.attrs["axes"] == (node.rank - 1,) and node.inputs[0].op == "abs":
        return RowScale(node.inputs[0].inputs[0])
    if node.op in ("reshape", "cast"):
        return known.get(node.inputs[0])
    if (found := scaled(node)) and found[0] in known:
        return known[found[0]].times(found[1])
    if node.op == "divide" and (node.inputs[0].scalar or 0) > 0 and node.inputs[1] in known:
        return known[node.inputs[1]].inverse().times(node.inputs[0].scalar)
    if node.op not in ("maximum", "minimum"):
        return None
    for inner, bound in either_order(node):
        if (scale := known.get(inner)) and scale.power == 1 and bound.scalar is not None:
            if node.op == "minimum":  # Clip's default, which bounds nothing
                return scale if bound.scalar >= np.finfo("float32").max else None
            return replace(scale, floor=max(scale.floor, bound.scalar / scale.gain))
    one, other = map(_extreme, node.inputs)
    if node.op == "maximum" and one and other and one[0] is other[0] and one[1] != other[1]:
        return RowScale(one[0])
    return None


def row_scales(graph: Graph) -> dict[Node, RowScale]:
    """Every node that is such a scale, in the shape that broadcasts along its rows."""
    known: dict[Node, RowScale] = {}
    for node in graph.nodes():
        if node.dtype == "float32" and (scale := _as_scale(node, known)):
            known[node] = scale
    return {
        node: scale
        for node, scale in known.items()
        if scale.x.dtype == "float32" and (node.shape == (*scale.x.shape[:-1], 1) or node.size == 1)
    }


def _divisor(ratio: Node, scales: dict[Node, RowScale]) -> RowScale | None:
    """The s for which the node is s.x / s."""
    factor = 1.0
    if found := scaled(ratio):
        ratio, factor = found
    for way in matches(Op(("multiply", "divide"), "x", "by"), ratio):
        if (scale := scales.get(way["by"])) and scale.x is way["x"]:
            scale = scale if ratio.op == "divide" else scale.inverse()
            return scale.times(1 / factor) if scale.power == 1 else None
    return None


def _rounded(node: Node, scales: dict[Node, RowScale]) -> RowScale | None:
    """The s for which the node's values are those of quantize(s.x, s, 0)."""
    if node.op == "quantize" and node.dtype == "int8" and is_zero(shrink(node.inputs[2])):
        x, divisor = node.inputs[:2]
        scale = scales.get(base(divisor) if divisor.size == 1 else divisor)
        if scale and scale.x is x and scale.power == 1:
            return scale
        scale = _divisor(x, scales) if (divisor.scalar or 0) > 0 else None
        return scale.times(divisor.scalar) if scale else None
    low, high, rounds = -math.inf, math.inf, False
    for _ in range(3):
        if node.op == "round":
            node, rounds = node.inputs[0], True
        elif node.op in ("maximum", "minimum"):
            inner, bound = node.inputs[::-1] if node.inputs[0].is_constant else node.inputs
            if bound.scalar is None or not float(bound.scalar).is_integer():
                return None
            if node.op == "maximum":
                low = max(low, bound.scalar)
            else:
                high = min(high, bound.scalar)
            node = inner
    if not (rounds and (scale := _divisor(node, scales))):
        return None
    reach = round(1 / scale.gain + 1e-3)
    same_bounds = (max(low, -reach), min(high, reach)) == (max(-128, -reach), min(127, reach))
    return scale if same_bounds else None


def _restored(
    graph: Graph, values: Node, scale: RowScale, scales: dict[Node, RowScale]
) -> list[Node]:
    """The nodes that are `values` times their scale."""
    # Each path ends in a node that is a multiple of the values or, once scaled, of the floats.
    found, paths = [], [(values, 1.0, False)]
    for node, factor, is_scaled in paths:
        if is_scaled and _close(factor, 1):
            found.append(node)
            continue
        for user in (each for each in graph.users(node) if each.shape == node.shape):
            dequantizes = user.op == "dequantize" and user.inputs[1].scalar
            if user.op == "cast" and user.dtype in FLOAT_TYPES:
                paths.append((user, factor, is_scaled))
            elif (constant := scaled(user)) is not None:
                paths.append((user, factor * constant[1], is_scaled))
            elif dequantizes and is_zero(shrink(user.inputs[2])):
                paths.append((user, user.inputs[1].scalar, False))
            elif not is_scaled and (by := _multiplier(user, node, scales)) and by.is_like(scale):
                paths.append((user, factor * by.gain / scale.gain, True))
    return found


def _multiplier(user: Node, node: Node, scales: dict[Node, RowScale]) -> RowScale | None:
    """The scale that `user` multiplies the node by."""
    if user.op == "multiply":
        by = scales.get(other_operand(user, node))
    elif user.op == "divide" and user.inputs[0] is node and user.inputs[1] in scales:
        by = scales[user.inputs[1]].inverse()
    else:
        return None
    return by if by and by.power == 1 else None


def _rewrite(graph: Graph, node: Node, scale: RowScale, scales: dict[Node, RowScale]) -> None:
    divisor, zero = scale.build(), ops.const(0, "int8")
    values = ops.quantize(scale.x, divisor, zero)
    floats = ops.dequantize(values, divisor, zero)

    def multiple(other: RowScale) -> Node:
        factor = other.gain / scale.gain
        return divisor if _close(factor, 1) else ops.multiply(divisor, factor)

    for each in _restored(graph, node, scale, scales):
        graph.replace(each, ops.cast(floats, each.dtype))
    for cast in (user for user in graph.users(node) if (user.op, user.dtype) == ("cast", "int8")):
        graph.replace(cast, values)
    graph.replace(node, ops.cast(values, node.dtype))
    for old, other in reversed([pair for pair in scales.items() if pair[1].is_like(scale)]):
        if other.power == 1:
            substitute(graph, old, multiple(other))
        for user in graph.users(old) if other.power == -1 else ():
            if user.op == "divide" and user.inputs[1] is old:
                substitute(graph, user, ops.multiply(user.inputs[0], multiple(other)))


def find_token_scales(graph: Graph) -> None:
    scales = row_scales(graph)
    # Last first: then a chain is met at its end, and a rewrite never changes a later scale's x.
    for node in reversed(list(graph.find("quantize", "round", "maximum", "minimum"))):
        if scales and graph.users(node) and (scale := _rounded(node, scales)):
            _rewrite(graph, node, scale, scales)


def _groups_of(a: Node) -> Node | None:
    """The dequantize behind a tensor whose tokens have a scale for each GROUP columns."""
    source = base(a)
    if source.op != "dequantize" or source.inputs[0].dtype != "int8" or source.dtype != "float32":
        return None
    by_group = source.shape[-1] == GROUP and source.inputs[1].shape == (*source.shape[:-1], 1)
    whole = isinstance(a.shape[-1], int) and a.shape[-1] % GROUP == 0
    return source if by_group and whole and is_zero(source.inputs[2]) else None


def with_whole_weights(a: Node, weights: Node, zero: Node) -> Node | None:
    """The product of such a tensor with int8 weights, in float and without the weights' scales."""
    fits = weights.is_constant and (weights.rank, weights.dtype) == (2, "int8") and is_zero(zero)
    return ops.matmul(a, ops.cast(weights, "float32")) if fits and _groups_of(a) else None


def grouped_product(node: Node) -> tuple[Node, Node] | None:
    """For a product that `with_whole_weights` made: that of its int8 operands, and the scales."""
    a, b = node.inputs
    if not ((source := _groups_of(a)) and b.is_constant and b.rank == 2):
        return None
    weights, zero = ops.cast(b, "int8"), ops.const(0, "int8")
    if not np.array_equal(weights.value, b.value):
        return None
    product = ops.matmul(ops.reshape(source.inputs[0], a.shape), weights, zero, zero)
    product.name = node.name
    return product, source.inputs[1]
