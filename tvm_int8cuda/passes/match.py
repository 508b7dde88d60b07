"""Small questions that several passes ask about a node."""

import functools
from collections.abc import Callable

import numpy as np

from ..graph import ops
from ..graph.ir import VIEWS, Node
from ..graph.kernels import base
from ..graph.pattern import Op, rule

FLOAT_TYPES = ("float16", "float32")
ROW_MAJOR_INDEX = Op("add", Op("multiply", "rows", "width"), "columns")


def other_operand(node: Node, one: Node) -> Node:
    return node.inputs[1] if node.inputs[0] is one else node.inputs[0]


def either_order(node: Node) -> list[tuple[Node, Node]]:
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]


def peel_views(node: Node) -> tuple[Node, Callable[[Node], Node]]:
    """What a node is a view of, and a function that takes the same view of another tensor."""
    views = []
    while node.op in VIEWS:
        views.append(node)
        node = node.inputs[0]
    return node, lambda x: functools.reduce(ops.same_view, reversed(views), x)


@rule(Op(("multiply", "divide"), "x", "factor"))
def scaled(node: Node, x: Node, factor: Node) -> tuple[Node, float] | None:
    """(x, c) if the node is x times a positive constant c."""
    if node.dtype in FLOAT_TYPES and x.shape == node.shape and 0 < (factor.scalar or 0) < np.inf:
        return x, factor.scalar if node.op == "multiply" else 1 / factor.scalar
    return None


def unsmoothed(x: Node) -> tuple[Node, dict[str, Node]]:
    """The tensor before a constant factor for each column, and that factor as an operand."""
    for inner, factors in either_order(base(x)) if base(x).op == "multiply" else ():
        if inner.shape == base(x).shape and factors.is_constant:
            if factors.shape[-1:] == (factors.size,) == inner.shape[-1:]:
                return inner, {"factors": ops.const(factors.value.ravel(), "float32")}
    return x, {}


def static_params(node: Node) -> tuple[float, int] | None:
    """The scale and zero point of a quantize or dequantize of bytes, if each is one known number."""
    if node.op not in ("quantize", "dequantize") or node.inputs[2].dtype not in ("int8", "uint8"):
        return None
    scale, zero = node.inputs[1].scalar, node.inputs[2].scalar
    return (scale, zero) if zero is not None and 0 < (scale or 0) < np.inf else None


def stored_form(node: Node) -> tuple[Node, float, float]:
    """(x, scale, zero) such that the node is (x - zero) * scale, with x as narrow as can be."""
    if base(node).op == "cast" and base(node).inputs[0].dtype == "float16":
        return ops.reshape(base(node).inputs[0], node.shape), 1.0, 0.0
    params = static_params(base(node)) if base(node).op == "dequantize" else None
    return (ops.reshape(base(node).inputs[0], node.shape), *params) if params else (node, 1.0, 0.0)


def shrink(node: Node) -> Node:
    """The smallest tensor that broadcasts to this one."""
    if node.op == "broadcast":
        return shrink(node.inputs[0])
    if not node.is_constant:
        return node
    value = node.value
    for axis, extent in enumerate(value.shape):
        if extent > 1:
            first, second = (value[(slice(None),) * axis + (slice(i, i + 1),)] for i in (0, 1))
            if np.array_equal(first, second) and (value == first).all():
                value = first
    if value is node.value:
        return node
    return ops.const(value.reshape(()) if value.size == 1 else value)


def keeps_matrix(view: Node) -> bool:
    return view.shape[-2:] == view.inputs[0].shape[-2:]


def is_same_matrix(node: Node) -> bool:
    """Whether it only casts its input to a float, or regroups its leading axes."""
    is_float_cast = node.op == "cast" and node.dtype in FLOAT_TYPES
    return is_float_cast or (node.op == "reshape" and keeps_matrix(node))


def is_zero(node: Node) -> bool:
    return node.is_constant and not node.value.any()


def params_source(scale: Node, zero: Node) -> Node | None:
    """The pair (scale, zero point) that these two were taken from, if there is one."""
    zero = base(zero)
    scale, zero = base(scale), base(zero.inputs[0]) if zero.op == "cast" else zero
    if scale.op == zero.op == "slice" and (scale.attrs["start"], zero.attrs["start"]) == (0, 1):
        pair = scale.inputs[0]
        if pair is zero.inputs[0] and (pair.shape, pair.dtype) == ((2,), "float32"):
            return pair
    return None
