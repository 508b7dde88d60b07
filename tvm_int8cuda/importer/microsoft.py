"""Converters for the operators that onnxruntime's quantizer and optimizers write."""

import functools
from collections.abc import Callable

from ..graph import ops
from ..graph.ir import Node
from ..support import dims
from . import layers
from .arithmetic import leaky, swish
from .operator import MICROSOFT, Operator
from .operator import converts as converts_in
from .quantized import integer_matmul, rescaled, zero_or_default
from .rms_norms import rms_norm

converts = functools.partial(converts_in, domain=MICROSOFT)


def _plus(x: Node, bias: Node | None) -> Node:
    return ops.add(x, bias) if bias else x


@converts("Gelu", "BiasGelu", "FastGelu")
def _gelu(op: Operator) -> Node:
    kind = "gelu_tanh" if op.proto.op_type == "FastGelu" else "gelu"
    return ops.elementwise(kind, _plus(op[0], op.optional(1)))


@converts("QuickGelu")
def _quick_gelu(op: Operator) -> Node:
    return swish(op, default_alpha=1.702)


@converts("FusedMatMul")
def _fused_matmul(op: Operator) -> Node:
    op.refuse(transBatchA=0, transBatchB=0)
    return ops.multiply(ops.matmul(*layers.oriented(op, op[0], op[1])), op.attribute("alpha", 1.0))


@converts("SkipLayerNormalization")
def _skip_layer_norm(op: Operator) -> list[Node]:
    ops.require(not any(op.proto.output[1:3]), "its training outputs are not supported")
    total = ops.add(_plus(op[0], op.optional(4)), op[1])
    beta = op.optional(3) or ops.const(0, total.dtype)
    out = ops.layer_norm(total, op[2], beta, op.attribute("epsilon", 1e-12))
    return [out, out, out, total]


@converts("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(op: Operator) -> list[Node]:
    ops.require(not any(op.proto.output[1:3]), "its training outputs are not supported")
    total = ops.add(_plus(op[0], op.optional(3)), op[1])
    out, _ = rms_norm(op, total, op[2], default_epsilon=1e-12)
    return [out, out, out, total]


@converts("EmbedLayerNormalization", "QEmbedLayerNormalization")
def _embed_layer_norm(op: Operator) -> list[Node]:
    is_quantized = op.proto.op_type.startswith("Q")

    def weights(i: int) -> Node:
        return ops.dequantize(op[i], op[i + 6], op[i + 11]) if is_quantized else op[i]

    ids, length = op[0], op[0].shape[1]
    ops.require(dims.largest(length) <= dims.largest(op[3].shape[0]), "it has too few positions")
    positions = (None if is_quantized else op.optional(8)) or ops.arange(length)
    total = ops.add(ops.take(weights(2), ids, 0), ops.take(weights(3), positions, 0))
    if op.optional(1):
        total = ops.add(total, ops.take(weights(4), op[1], 0))
    out = ops.layer_norm(total, weights(5), weights(6), op.attribute("epsilon", 1e-12))
    mask = op.optional(7) or ops.broadcast(ops.const(0, "int32"), ids.shape)
    lengths = ops.reduce("sum", ops.cast(ops.cast(mask, "bool"), "int32"), [1], keep=False)
    return [out, lengths, total]


@converts("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(op: Operator) -> Node:
    a, scale, zero = ops.dynamic_quantize(op[0])
    sums = integer_matmul(a, op[1], zero, zero_or_default(op, 3, op[1].dtype))
    return _plus(rescaled(sums, scale, op[2]), op.optional(4))


@converts("MatMulIntegerToFloat")
def _matmul_integer_to_float(op: Operator) -> Node:
    """Either scale may be the one for each column."""
    sums = integer_matmul(op[0], op[1], *(zero_or_default(op, i + 4, op[i].dtype) for i in (0, 1)))
    return _plus(ops.cast(rescaled(sums, op[2], op[3]), op[2].dtype), op.optional(6))


@converts("QGemm")
def _qgemm(op: Operator) -> Node:
    zeros = (zero_or_default(op, i + 2, op[i].dtype) for i in (0, 3))
    sums = _plus(integer_matmul(*layers.oriented(op, op[0], op[3]), *zeros), op.optional(6))
    out = rescaled(sums, ops.multiply(op[1], op.attribute("alpha", 1.0)), op[4])
    return ops.quantize(out, op[7], zero_or_default(op, 8, op[0].dtype)) if op.optional(7) else out


def _real(op: Operator, index: int) -> Node:
    """The input at `index`, whose scale and zero point follow it."""
    return ops.dequantize(op[index], op[index + 1], zero_or_default(op, index + 2, op[index].dtype))


def _stored(op: Operator, value: Node, index: int, dtype: str) -> Node:
    return ops.quantize(value, op[index], zero_or_default(op, index + 1, dtype))


def _add_scalar(op: Operator, x: int, scalar: int) -> Node:
    """In onnxruntime's own order: adding a number can put every result on a tie."""

    def ratio(value: Node, index: int) -> Node:
        return ops.multiply(ops.cast(value, "float32"), ops.divide(op[index + 1], op[6]))

    zeros = [zero_or_default(op, index, op[0].dtype) for index in (x + 2, scalar + 2, 7)]
    both = ops.add(ratio(zeros[0], x), ratio(zeros[1], scalar))
    fixed = ops.subtract(ops.cast(zeros[2], "float32"), both)
    total = ops.add(ratio(op[x], x), ops.add(ratio(op[scalar], scalar), fixed))
    return ops.quantize(total, ops.const(1, "float32"), ops.const(0, op[0].dtype))


@converts("QLinearAdd", "QLinearMul")
def _qlinear_binary(op: Operator) -> Node:
    if op.proto.op_type == "QLinearAdd" and 1 in (op[0].size, op[3].size):
        return _add_scalar(op, *((0, 3) if op[3].size == 1 else (3, 0)))
    combine = ops.add if op.proto.op_type == "QLinearAdd" else ops.multiply
    return _stored(op, combine(_real(op, 0), _real(op, 3)), 6, op[0].dtype)


_UNARY: dict[str, Callable[[Operator, Node], Node]] = {
    "QLinearSigmoid": lambda op, x: ops.elementwise("sigmoid", x),
    "QLinearLeakyRelu": lambda op, x: leaky(x, op.attribute("alpha", 0.01)),
    "QLinearSoftmax": lambda op, x: layers.softmax(
        x, op.attribute("axis", -1), op.attribute("opset")
    ),
    "QLinearAveragePool": lambda op, x: layers.pool(op, x, is_max=False),
    "QLinearGlobalAveragePool": lambda op, x: ops.reduce("mean", x, range(2, x.rank)),
    "QLinearReduceMean": lambda op, x: ops.reduce(
        "mean", x, op.attribute("axes"), op.attribute("keepdims")
    ),
}


@converts(*_UNARY)
def _qlinear_unary(op: Operator) -> Node:
    last = op.attribute("channels_last")
    value = _UNARY[op.proto.op_type](op, ops.to_nchw(_real(op, 0)) if last else _real(op, 0))
    return _stored(op, ops.to_nhwc(value) if last else value, 3, op[0].dtype)


@converts("QLinearConcat")
def _qlinear_concat(op: Operator) -> Node:
    parts = [_real(op, index) for index in range(2, len(op.proto.input), 3)]
    return _stored(op, ops.concat(parts, op.attribute("axis")), 0, op[2].dtype)


@converts("QLinearWhere")
def _qlinear_where(op: Operator) -> Node:
    return _stored(op, ops.elementwise("where", op[0], _real(op, 1), _real(op, 4)), 7, op[1].dtype)
