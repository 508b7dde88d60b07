"""Converters for ONNX's own quantized operators."""

from ..graph import ops
from ..graph.ir import Node
from ..problems.base import BYTES
from .layers import convolve
from .operator import MICROSOFT, TYPES, Operator, converts


def zero_or_default(op: Operator, index: int, dtype: str) -> Node:
    return ops.squeeze_lone(op.optional(index) or ops.const(0, dtype))


def _along_axis(op: Operator, dtype: str) -> list[Node]:
    params = op[1], zero_or_default(op, 2, dtype)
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
