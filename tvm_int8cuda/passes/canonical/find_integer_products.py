"""Rewrites each quantized product as an int32 product of bytes, times its scales."""

from dataclasses import dataclass

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.reference import compute
from ...problems.base import BYTES
from ...support import dims
from ..analysis.intervals import Intervals
from ..match import peel_views, shrink
from .find_token_scales import with_whole_weights


@dataclass(frozen=True)
class Quantized:
    """(values - zero) * scale, with all three of one rank, or scalars."""

    values: Node
    scale: Node
    zero: Node

    def varies_along(self, *axes: int) -> bool:
        params = [x for x in (self.scale, self.zero) if x.rank]
        return any(x.shape[axis] != 1 for x in params for axis in axes)


def _narrow(node: Node) -> Node | None:
    """The bytes that a wider integer tensor was made from."""
    if node.op == "cast" and node.inputs[0].dtype in BYTES:
        return node.inputs[0]
    return next((ops.cast(node, dtype) for dtype in BYTES if node.fits(dtype)), None)


def _integer_form(node: Node) -> tuple[Node, Node, Node] | None:
    """Frameworks write a byte product by widening the operands, and subtracting zero points."""
    wide, zero = node.inputs if node.op == "subtract" else (node, ops.const(0, node.dtype))
    values = _narrow(wide)
    if values is None or wide.shape != node.shape:
        return None
    if zero.fits(values.dtype):
        return values, ops.const(1, "float32"), ops.cast(zero, values.dtype)
    if zero.op == "cast" and zero.inputs[0].dtype == values.dtype:
        return values, ops.const(1, "float32"), zero.inputs[0]
    return None


def _quantized(node: Node) -> Quantized | None:
    source, replay = peel_views(node)
    if source.op == "dequantize" and source.inputs[0].dtype in BYTES:
        values, *params = source.inputs
    elif node.dtype == "int32" and (found := _integer_form(source)):
        values, *params = found
    else:
        return None
    for i, x in enumerate(params):
        if x.size == 1:
            params[i] = ops.reshape(x, ())
        elif source is node:
            params[i] = ops.with_rank(x, node.rank)
        else:
            params[i] = shrink(replay(ops.broadcast(x, source.shape)))
    return Quantized(replay(values), *params)


def _may_wrap(node: Node, a: Quantized, b: Quantized) -> bool:
    """Whether a float product's sums could pass what int32 holds."""
    depth = dims.product(b.values.shape[1:]) if node.op == "conv" else b.values.shape[-2]
    if node.dtype == "int32" or dims.largest(depth) * 255**2 < 2**31:
        return False
    source = peel_views(a.values)[0]
    if source.op == "quantize" and source.inputs[0].op == "softmax" and a.scale.scalar:
        is_by_row = source is a.values and source.inputs[0].attrs["axis"] == source.rank - 1
        if is_by_row and 2 * 255 / abs(a.scale.scalar) < 2**31:  # rounding at most doubles them
            return False
    intervals, weights = Intervals(), ops.centred(b.values, b.zero)
    total = intervals.peak(weights) * dims.largest(depth)
    if weights.is_constant:
        total = np.abs(weights.value).sum((1, 2, 3) if node.op == "conv" else -2, "int64").max()
    return intervals.peak(ops.centred(a.values, a.zero)) * total >= 2**31


def _integer_product(graph: Graph, node: Node) -> Node | None:
    a, b = map(_quantized, node.inputs)
    if a is None or b is None:
        return None
    if _may_wrap(node, a, b):
        graph.int8_ops += 1
        graph.notes.append(f"{describe(node)} runs in float: its sums may not fit in int32")
        return None
    if node.op == "matmul" and not (a.varies_along(-1) or b.varies_along(-2)):
        sums, b_scale = ops.matmul(a.values, b.values, a.zero, b.zero), b.scale
    elif node.op == "conv" and not (a.varies_along(0, 1, 2, 3) or b.varies_along(1, 2, 3)):
        window, groups = node.attrs["window"], node.attrs["groups"]
        sums = ops.conv(a.values, b.values, window, groups, a.zero, b.zero)
        b_scale = ops.reshape(b.scale, (-1,))
    elif (
        node.op == "matmul"
        and (product := with_whole_weights(node.inputs[0], b.values, b.zero))
        and not b.varies_along(-2)
    ):
        graph.int8_ops += 1
        return ops.multiply(product, b.scale)
    else:
        graph.int8_ops += 1
        graph.notes.append(f"{describe(node)} runs in float: its scales vary along the summed axis")
        return None
    if node.dtype == "int32":
        return sums
    scale = ops.multiply(ops.cast(a.scale, "float32"), ops.cast(b_scale, "float32"))
    return ops.cast(ops.multiply(ops.cast(sums, "float32"), scale), node.dtype)


def describe(node: Node) -> str:
    """For notes: the operator's name in the model, if it has one."""
    return node.origin.operator if node.origin else repr(node)


def _dequantized_constant(node: Node) -> Node | None:
    if node.op == "dequantize" and all(each.is_constant for each in node.inputs):
        return ops.const(compute(node, [each.value for each in node.inputs]))
    return ops.fold(node)


def find_integer_products(graph: Graph) -> None:
    for node in graph.find("matmul", "conv"):
        if new := _integer_product(graph, node):
            graph.replace(node, new)
    graph.rewrite(_dequantized_constant)
    graph.int8_ops += len(list(graph.find("int_matmul", "int_conv")))
