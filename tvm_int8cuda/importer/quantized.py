"""Converters for ONNX's own quantized operators."""

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..problems.base import BYTES
from ..support.dims import Dim
from .layers import convolve
from .operator import MICROSOFT, TYPES, Operator, converts


def zero_or_default(op: Operator, index: int, dtype: str) -> Node:
    return ops.squeeze_lone(op.optional(index) or ops.const(0, dtype))


def _for_each_element(blocks: Node, axis: int, size: int, length: Dim) -> Node:
    """Scales or zero points that each serve `size` neighbours along the axis."""
    if blocks.size == 1 or blocks.shape[axis] == 1:
        return blocks
    return ops.take(blocks, ops.divide(ops.arange(length), size), axis)


def _along_axis(op: Operator, dtype: str) -> list[Node]:
    params = op[1], zero_or_default(op, 2, dtype)
    if size := op.attribute("block_size"):
        axis = ops.axis_of(op[0], op.attribute("axis", 1))
        return [_for_each_element(x, axis, size, op[0].shape[axis]) for x in params]
    return [ops.along(x, op.attribute("axis", 1), op[0]) for x in params]


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def _quantize(op: Operator) -> Node:
    scale, zero = _along_axis(op, TYPES.get(op.attribute("output_dtype"), "uint8"))
    precision = TYPES.get(op.attribute("precision"), scale.dtype)
    return ops.quantize(op[0], ops.cast(scale, precision), zero)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def _dequantize(op: Operator) -> Node:
    scale, zero = _along_axis(op, op[0].dtype)
    dtype = TYPES.get(op.attribute("output_dtype"), scale.dtype)
    return ops.cast(ops.dequantize(op[0], scale, zero), dtype)


@converts("MatMulNBits", domain=MICROSOFT)
def _matmul_in_blocks(op: Operator) -> Node:
    ops.require(op.attribute("bits", 4) == 8, "only weights of 8 bits are supported")
    ops.require(not op.optional(4), "weights in another order (g_idx) are not supported")
    k, n, size = (op.attribute(name, 0) for name in ("K", "N", "block_size"))
    ops.require(min(k, n, size) > 0, "it needs K, N and block_size")
    values = ops.slice_(ops.reshape(op[1], (n, -1)), 1, 0, k)
    zero = op.optional(3) or ops.const(np.full(n, 128, "uint8"))
    scale, zero = (_for_each_element(ops.reshape(x, (n, -1)), 1, size, k) for x in (op[2], zero))
    if zero.dtype == "uint8":
        weights = ops.dequantize(values, scale, zero)
    else:
        weights = ops.multiply(ops.subtract(ops.cast(values, zero.dtype), zero), scale)
    y = ops.matmul(op[0], ops.swap_last(weights))
    return ops.add(y, op[5]) if op.optional(5) else y


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(op: Operator) -> list[Node]:
    return list(ops.dynamic_quantize(op[0]))


def per_row(x: Node) -> Node:
    return ops.reshape(x, (-1, 1)) if x.rank == 1 and x.size != 1 else x


def integer_matmul(a: Node, b: Node, a_zero: Node, b_zero: Node) -> Node:
    typed = a.dtype == a_zero.dtype and b.dtype == b_zero.dtype and {a.dtype, b.dtype} <= set(BYTES)
    ops.require(typed, "its operands and their zero points must be int8 or uint8 alike")
    for x, zero in ((a, per_row(a_zero)), (b, b_zero)):
        fits = ops.broadcast_shape(x.shape, zero.shape) == x.shape
        ops.require(fits, "a zero point does not fit")
    a_zero = per_row(a_zero)
    summed = a_zero.shape[-1:], b_zero.shape[-2:-1] if b.rank > 1 else b_zero.shape
    if any(extent != 1 for part in summed for extent in part):  # no correction can follow the sum
        return ops.matmul(ops.centred(a, a_zero), ops.centred(b, b_zero))
    return ops.matmul(a, b, a_zero, b_zero)


def rescaled(sums: Node, a_scale: Node, b_scale: Node) -> Node:
    a_scale, b_scale = (ops.cast(ops.squeeze_lone(x), "float32") for x in (a_scale, b_scale))
    return ops.multiply(ops.cast(sums, "float32"), ops.multiply(a_scale, b_scale))


@converts("MatMulInteger")
def _matmul_integer(op: Operator) -> Node:
    return integer_matmul(op[0], op[1], *(zero_or_default(op, i + 2, op[i].dtype) for i in (0, 1)))


@converts("QLinearMatMul")
def _qlinear_matmul(op: Operator) -> Node:
    sums = integer_matmul(op[0], op[3], *(zero_or_default(op, i + 2, op[i].dtype) for i in (0, 3)))
    return ops.quantize(rescaled(sums, per_row(op[1]), op[4]), ops.cast(op[6], "float32"), op[7])


def _conv_zeros(op: Operator, x: int, w: int, x_zero: int, w_zero: int) -> tuple[Node, Node]:
    image_zero = zero_or_default(op, x_zero, op[x].dtype)
    ops.require(image_zero.size == 1, "the image must have one zero point")
    return image_zero, ops.reshape(zero_or_default(op, w_zero, op[w].dtype), (-1, 1, 1, 1))


@converts("ConvInteger")
def _conv_integer(op: Operator) -> Node:
    return convolve(op, op[0], op[1], *_conv_zeros(op, 0, 1, 2, 3), finish=lambda sums: sums)


@converts("QLinearConv")
def _qlinear_conv(op: Operator) -> Node:
    def finish(sums: Node) -> Node:
        biased = ops.add(sums, op[8]) if op.optional(8) else sums
        return ops.quantize(rescaled(biased, op[1], op[4]), op[6], op[7])

    return convolve(op, op[0], op[3], *_conv_zeros(op, 0, 3, 2, 5), finish=finish)
