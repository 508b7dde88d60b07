"""Recognizes the few forms that set a tensor's size, however a file spells them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...graph.ir import Node
from ...graph.kernels import base
from ...problems.base import BYTES
from ...problems.elementwise import ELEMENTWISE
from ...support import dims
from ..match import either_order, scaled

MOVES = ("reshape", "transpose", "slice", "broadcast")
NORMS = ("layer_norm", "rms_norm")
PRODUCTS = ("matmul", "int_matmul", "conv", "int_conv")


class Normalized(NamedTuple):
    """x / sqrt(mean(x * x) + epsilon) * size * gain, over any axes."""

    x: Node
    epsilon: float
    size: float
    gain: Node | None = None


def depth(product: Node) -> int:
    a, b = product.inputs[:2]
    return dims.largest(dims.product(b.shape[1:]) if product.op.endswith("conv") else a.shape[-1])


def is_average(product: Node) -> bool:
    """Whether a softmax gives the weights of its sums."""
    a = product.inputs[0]
    return product.op == "matmul" and "softmax" in (a.op, *(x.op for x in a.inputs))


def _unmoved(node: Node) -> Node:
    while node.op in (*MOVES, "cast"):
        node = node.inputs[0]
    return node


def is_count(node: Node) -> bool:
    """Whether it is an integer input, such as a mask, or a sum of one. It is never faint."""
    while node.op in (*MOVES, "cast", "sum") or _with_number(node, "maximum"):
        node = min(node.inputs, key=lambda x: x.is_constant)
    return node.op == "input" and "int" in node.dtype and node.dtype not in BYTES


def _with_number(node: Node, *ops: str) -> tuple[Node, float] | None:
    pairs = either_order(node) if node.op in ops else ()
    return next(((x, number.scalar) for x, number in pairs if number.scalar is not None), None)


def scale_source(scale: Node) -> Node | None:
    """The tensor whose range gives this scale to a quantizer at run time."""
    scale = base(scale)
    if scale.op == "slice" and scale.inputs[0].op == "dynamic_params":
        return scale.inputs[0].inputs[0]
    if (gained := scaled(scale)) and (floored := _with_number(gained[0], "maximum")):
        largest = floored[0]
        if largest.op == "max" and largest.inputs[0].op == "abs" and gained[1] < 1 / 100:
            return largest.inputs[0].inputs[0]
    return None


def curve(node: Node) -> tuple[Node, Callable[[np.ndarray], np.ndarray]] | None:
    """(x, f) if the node is f(x) for each value, and f is not just a factor or an offset."""
    if node.op not in ELEMENTWISE or node.op == "cast" or "float" not in node.dtype:
        return None
    free = {x for x in node.inputs if x.scalar is None}
    is_square = node.op == "multiply" and node.inputs[0] is node.inputs[1]
    is_affine = node.op in ("add", "subtract", "multiply", "divide", "dequantize", "where")
    if len(free) != 1 or (is_affine and not is_square):
        return None
    (x,) = free

    def function(values: np.ndarray) -> np.ndarray:
        values = np.abs(values) + 1e-30 if node.op in ("log", "sqrt", "power") else values
        return ELEMENTWISE[node.op].numpy(*(values if y is x else y.scalar for y in node.inputs))

    return x, function


def _divided_by_length(x: Node, root: Node) -> Normalized | None:
    root, epsilon = _unmoved(root), 0.0
    if floored := _with_number(root, "add", "maximum"):
        root, epsilon = _unmoved(floored[0]), floored[1] * floored[1]
    if root.op != "sqrt":
        return None
    total = _unmoved(root.inputs[0])
    if floored := _with_number(total, "add", "maximum"):
        total, epsilon = _unmoved(floored[0]), epsilon + abs(floored[1])
    if total.op not in ("mean", "sum") or not (squares := curve(total.inputs[0])):
        return None
    is_square = total.inputs[0].op == "multiply" or (
        total.inputs[0].op == "power" and total.inputs[0].inputs[1].scalar == 2
    )
    if not is_square or _unmoved(squares[0]) is not _unmoved(x):
        return None
    count = 1 if total.op == "mean" else total.inputs[0].elements / total.elements
    return Normalized(x, epsilon / count, count**-0.5)


def normalized(node: Node) -> Normalized | None:
    """For the norms that stay written out: over groups, over an image, or to unit length."""
    if node.op == "divide":
        return _divided_by_length(*node.inputs)
    for x, factor in either_order(node) if node.op == "multiply" else ():
        if (ratio := _unmoved(factor)).op == "divide" and ratio.inputs[0].is_constant:
            if found := _divided_by_length(x, ratio.inputs[1]):
                return found._replace(gain=ratio.inputs[0])
    return None
