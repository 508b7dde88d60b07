"""Relay's operators in terms of the graph's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ...graph.reading import NotLiftedError, convolution, ints, max_pool, zero_as, zeros_for
from ...problems import Window
from ...problems.base import BYTES
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS
from . import idioms

# Each takes the operands, with those of a tuple in its place; the attributes; and a placeholder of
# the result's type.
Rule = Callable[[list[Node], Any, Node], Node]


def _require(condition: object) -> None:
    if not condition:
        raise NotLiftedError


def _zeros(x: list[Node], out: Node, weight_axes: int = 0) -> list[Node]:
    if len(x) == 2:
        return zeros_for(x, out)
    a, b = (zero_as(zero, values.dtype) for values, zero in zip(x[:2], x[2:4], strict=True))
    return [ops.reshape(a, ()), ops.reshape(b, () if b.size == 1 else (-1, *(1,) * weight_axes))]


def _dense(x: list[Node], attrs: Any, out: Node) -> Node:
    return ops.matmul(x[0], ops.swap_last(x[1]), *_zeros(x, out))


def _matmul(x: list[Node], attrs: Any, out: Node) -> Node:
    a = ops.swap_last(x[0]) if attrs.transpose_a else x[0]
    return ops.matmul(a, x[1] if not attrs.transpose_b else ops.swap_last(x[1]), *_zeros(x, out))


def _conv(x: list[Node], attrs: Any, out: Node) -> Node:
    return convolution(x[0], x[1], attrs, _zeros(x, out, weight_axes=3))


def _quantized(x: Node, params: list[Node], axis: Any, dtype: str) -> Node:
    scale, zero = (ops.along(each, int(axis), x) for each in params)
    return ops.quantize(x, scale, zero_as(zero, dtype))


def _dequantized(x: Node, params: list[Node], axis: Any = -1) -> Node:
    scale, zero = (ops.along(each, int(axis), x) for each in params)
    if x.dtype != "int32":
        return ops.dequantize(x, scale, zero_as(zero, x.dtype))
    # Sums, whose conversion belongs in the product's epilogue.
    if idioms.is_move(x) and scale.size == zero.size == 1:
        return ops.same_view(_dequantized(x.inputs[0], [ops.reshape(p, ()) for p in params]), x)
    centred = not zero.is_constant or zero.value.any()
    sums = ops.add(x, ops.elementwise("negative", zero)) if centred else x
    return ops.multiply(idioms.as_float(sums), scale)


def _requantize(x: list[Node], attrs: Any, out: Node) -> Node:
    return _quantized(_dequantized(x[0], x[1:3], attrs.axis), x[3:], attrs.axis, out.dtype)


def _qnn_binary(op: str, x: list[Node], attrs: Any, out: Node) -> Node:
    a, b = _dequantized(x[0], x[2:4], attrs.lhs_axis), _dequantized(x[1], x[4:6], attrs.rhs_axis)
    return _quantized(ops.elementwise(op, a, b), x[6:], -1, out.dtype)


def _qnn_unary(op: str, x: list[Node], attrs: Any, out: Node) -> Node:
    floats = _dequantized(x[0], x[1:3])
    return _quantized(RULES[op]([floats], attrs, floats), x[3:], -1, out.dtype)


def _qnn_concatenate(x: list[Node], attrs: Any, out: Node) -> Node:
    count = len(x) // 3
    parts = (_dequantized(x[i], [x[count + i], x[2 * count + i]]) for i in range(count))
    return ops.concat([_quantized(part, x[-2:], -1, out.dtype) for part in parts], int(attrs.axis))


def _cast(x: list[Node], attrs: Any, out: Node) -> Node:
    if x[0].op == "cast" and x[0].inputs[0].dtype in BYTES and x[0].dtype in ("int32", "float32"):
        x = [x[0].inputs[0]]
    try:
        if out.dtype in BYTES:
            return idioms.narrowed(x[0], out.dtype)
        if out.dtype == "float32" and "int" in x[0].dtype:
            return idioms.to_float(x[0])
    except NotLiftedError:  # the zero point does not fit the bytes
        pass
    return ops.cast(x[0], out.dtype)


def _layer_norm(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(int(attrs.axis) in (-1, out.rank - 1) and attrs.center and attrs.scale)
    return ops.layer_norm(x[0], x[1], x[2], attrs.epsilon)


def _take(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(not int(attrs.batch_dims))
    table, axis = (ops.reshape(x[0], (-1,)), 0) if attrs.axis is None else (x[0], int(attrs.axis))
    return (idioms.lookup if attrs.mode == "clip" else ops.take)(table, x[1], axis)


def _reduce(op: str, x: list[Node], attrs: Any, out: Node) -> Node:
    _require(op != "mean" or "float" in out.dtype)
    axes = range(x[0].rank) if attrs.axis is None else [a % x[0].rank for a in ints(attrs.axis)]
    axes = [a for a in range(x[0].rank) if (a in axes) != bool(attrs.exclude)]
    _require(axes)
    return ops.reduce(op, x[0], axes, bool(attrs.keepdims))


def _argmax(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(len(attrs.axis or ()) == 1 and not (attrs.exclude or attrs.select_last_index))
    axis = int(attrs.axis[0]) % x[0].rank
    found = ops.make("argmax", x, ops.resized(x[0].shape, axis, 1), "int64", axis=axis)
    return ops.cast(ops.reshape(found, out.shape), out.dtype)


def _variance(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(not attrs.unbiased)
    centred = ops.subtract(*x)
    return _reduce("mean", [ops.multiply(centred, centred)], attrs, out)


def _slice(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(attrs.slice_mode == "end")
    node, strides = x[0], (*ints(attrs.strides or ()), *(1,) * out.rank)
    axes = ints(attrs.axes) if attrs.axes else range(out.rank)
    begins, ends = ints(attrs.begin), ints(attrs.end)
    for axis, begin, end, stride in zip(axes, begins, ends, strides, strict=False):
        picked = range(int(node.shape[axis]))[begin:end:stride]  # type: ignore[arg-type]
        node = ops.slice_(node, axis % node.rank, picked.start, len(picked), stride)
    return node


def _pad(x: list[Node], attrs: Any, out: Node) -> Node:
    widths = [ints(pair) for pair in attrs.pad_width]
    _require(attrs.pad_mode == "constant" and x[1].scalar is not None and np.min(widths) >= 0)
    return ops.pad(x[0], widths, x[1].scalar)


def _average_pool(x: list[Node], attrs: Any, out: Node) -> Node:
    padding = ints(attrs.padding) * (4 // len(attrs.padding))
    plain = "float" in out.dtype and (attrs.count_include_pad or not any(padding))
    _require(plain and attrs.layout in ("NCHW", "NHWC") and attrs.out_layout in ("", attrs.layout))
    window = Window(ints(attrs.pool_size), ints(attrs.strides), ints(attrs.dilation), padding)
    image = ops.to_nhwc(x[0]) if attrs.layout == "NCHW" else x[0]
    means = ops.divide(ops.pool("sum_pool", image, window), math.prod(window.size))
    return ops.to_nchw(means) if attrs.layout == "NCHW" else means


def _whole_image_mean(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(out.dtype not in BYTES and attrs.layout in ("NCHW", "NHWC"))
    axes = [str(attrs.layout).index(axis) for axis in "HW"]
    if "float" in out.dtype:
        return ops.reduce("mean", x[0], axes)
    return ops.divide(ops.reduce("sum", x[0], axes), math.prod(ints(x[0].shape[a] for a in axes)))


def _stack(x: list[Node], attrs: Any, out: Node) -> Node:
    if out.shape == (2,) and (params := idioms.dynamic_params(*x)):
        return params
    axis = int(attrs.axis) % out.rank
    return ops.concat([ops.reshape(each, ops.resized(out.shape, axis, 1)) for each in x], axis)


def _left_shift(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(x[1].scalar is not None and 0 <= x[1].scalar < np.iinfo(out.dtype).bits - 1)
    return ops.multiply(x[0], 2 ** x[1].scalar)


def _cumsum(x: list[Node], attrs: Any, out: Node) -> Node:
    _require(attrs.axis is not None and not attrs.exclusive)
    return ops.scan("cumsum", ops.cast(x[0], out.dtype), int(attrs.axis))


def _filled(value: Node, out: Node) -> Node:
    return ops.broadcast(ops.cast(value, out.dtype), out.shape)


def _elementwise(op: str, x: list[Node], attrs: Any, out: Node) -> Node:
    return ops.elementwise(op, *x)


_SAME_MEMORY = (
    *("reshape", "reshape_like", "squeeze", "expand_dims", "nn.batch_flatten", "copy"),
    *("annotation.stop_fusion", "annotation.cast_hint"),
)
# Relay's `round` sends ties away from zero.
_SAME_MEANING = {op for op, x in ELEMENTWISE.items() if "relay" not in x.lacking_in} - {"round"}
_QNN_BINARY = {"qnn.add": "add", "qnn.subtract": "subtract", "qnn.mul": "multiply"}
_QNN_UNARY = ("sqrt", "rsqrt", "exp", "erf", "sigmoid", "tanh", "abs", "log")

RULES: dict[str, Rule] = {
    **{op: functools.partial(_elementwise, op) for op in _SAME_MEANING},
    **{op: functools.partial(_reduce, op) for op in REDUCTIONS},
    **dict.fromkeys(_SAME_MEMORY, lambda x, attrs, out: ops.reshape(x[0], out.shape)),
    **dict.fromkeys(("nn.dense", "qnn.dense"), _dense),
    **dict.fromkeys(("nn.matmul", "nn.batch_matmul", "qnn.batch_matmul"), _matmul),
    **dict.fromkeys(("nn.conv2d", "qnn.conv2d"), _conv),
    **dict.fromkeys(("nn.global_avg_pool2d", "nn.adaptive_avg_pool2d"), _whole_image_mean),
    **dict.fromkeys(("zeros", "zeros_like"), lambda x, attrs, out: _filled(ops.const(0), out)),
    **dict.fromkeys(("ones", "ones_like"), lambda x, attrs, out: _filled(ops.const(1), out)),
    **dict.fromkeys(("full", "full_like"), lambda x, attrs, out: _filled(x[-1], out)),
    **{name: functools.partial(_qnn_binary, op) for name, op in _QNN_BINARY.items()},
    **{f"qnn.{op}": functools.partial(_qnn_unary, op) for op in _QNN_UNARY},
    "qnn.quantize": lambda x, attrs, out: _quantized(x[0], x[1:], attrs.axis, out.dtype),
    "qnn.dequantize": lambda x, attrs, out: _dequantized(x[0], x[1:], attrs.axis),
    "qnn.requantize": _requantize,
    "qnn.concatenate": _qnn_concatenate,
    "nn.avg_pool2d": _average_pool,
    "nn.bias_add": lambda x, attrs, out: ops.add(x[0], ops.along(x[1], int(attrs.axis), x[0])),
    "nn.layer_norm": _layer_norm,
    "nn.max_pool2d": lambda x, attrs, out: max_pool(x[0], attrs),
    "nn.pad": _pad,
    "nn.relu": lambda x, attrs, out: ops.elementwise("relu", x[0]),
    "nn.softmax": lambda x, attrs, out: ops.scan("softmax", x[0], int(attrs.axis)),
    "argmax": _argmax,
    "broadcast_to": lambda x, attrs, out: ops.broadcast(x[0], out.shape),
    "cast": _cast,
    "clip": lambda x, attrs, out: idioms.saturated(x[0], attrs.a_min, attrs.a_max),
    "concatenate": lambda x, attrs, out: ops.concat(x, int(attrs.axis)),
    "cumsum": _cumsum,
    "greater": lambda x, attrs, out: ops.elementwise("less", *x[::-1]),
    "greater_equal": lambda x, attrs, out: ops.elementwise("less_equal", *x[::-1]),
    "left_shift": _left_shift,
    "multiply": lambda x, attrs, out: idioms.product(*x),
    "not_equal": lambda x, attrs, out: ops.elementwise("logical_not", ops.elementwise("equal", *x)),
    "rsqrt": lambda x, attrs, out: ops.divide(1, ops.elementwise("sqrt", x[0])),
    "shape_of": lambda x, attrs, out: ops.const(x[0].shape, out.dtype),
    "stack": _stack,
    "strided_slice": _slice,
    "take": _take,
    "transpose": lambda x, attrs, out: ops.transpose(x[0], attrs.axes or range(out.rank)[::-1]),
    "variance": _variance,
    "where": lambda x, attrs, out: idioms.choice(*x),
}


def _split(x: list[Node], attrs: Any, outs: list[Node], index: int) -> Node:
    axis = int(attrs.axis) % x[0].rank
    start = sum((out.shape[axis] for out in outs[:index]), start=0)
    return ops.slice_(x[0], axis, start, outs[index].shape[axis])


def _batch_norm(x: list[Node], attrs: Any, outs: list[Node], index: int) -> Node:
    _require(index == 0 and attrs.center and attrs.scale)
    return ops.batch_norm(x[0], x[1:], int(attrs.axis), attrs.epsilon)


def _dropout(x: list[Node], attrs: Any, outs: list[Node], index: int) -> Node:
    _require(index == 0)
    return x[0]


# For one result of an operator that has several.
ITEM_RULES = {"split": _split, "nn.batch_norm": _batch_norm, "nn.dropout": _dropout}
