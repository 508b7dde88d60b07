"""Converters for float products, convolutions, pools and norms."""

import dataclasses
from collections.abc import Callable

from ..graph import ops
from ..graph.ir import Node
from ..problems import Window
from ..support import dims
from .layout import flatten
from .operator import Operator, converts
from .pool_windows import pooled, taps_inside


@converts("MatMul")
def _matmul(op: Operator) -> Node:
    return ops.matmul(op[0], op[1])


def oriented(op: Operator, a: Node, b: Node) -> tuple[Node, Node]:
    a = ops.swap_last(a) if op.attribute("transA") else a
    return a, ops.swap_last(b) if op.attribute("transB") else b


@converts("Gemm")
def _gemm(op: Operator) -> Node:
    out = ops.multiply(ops.matmul(*oriented(op, op[0], op[1])), op.attribute("alpha", 1.0))
    return ops.add(out, ops.multiply(op[2], op.attribute("beta", 1.0))) if op.optional(2) else out


def as_image(x: Node) -> Node:
    """NCHW or NCW to NHWC. The transpose comes first, so that it cancels the layer before's."""
    ops.require(x.rank != 5, "three-dimensional convolutions and pools are not supported")
    ops.require(x.rank in (3, 4), "only images of one or two dimensions are supported")
    if x.rank == 4:
        return ops.to_nhwc(x)
    return ops.reshape(ops.swap_last(x), (x.shape[0], 1, x.shape[2], x.shape[1]))


def like(image: Node, original: Node) -> Node:
    if original.rank == 4:
        return ops.to_nchw(image)
    return ops.swap_last(ops.reshape(image, ops.resized(image.shape, 1)))


def window_of(op: Operator, size: list[int]) -> Window:
    def pair(values: list[int], fill: int) -> tuple[int, int]:
        return (fill, values[0]) if len(values) == 1 else (values[0], values[1])

    pads = op.attribute("pads", [0] * 4)
    window = Window(
        pair(size, 1),
        pair(op.attribute("strides", [1]), 1),
        pair(op.attribute("dilations", [1]), 1),
        (*pair(pads[: len(pads) // 2], 0), *pair(pads[len(pads) // 2 :], 0)),
    )
    ops.require(
        min(*window.size, *window.stride, *window.dilation) > 0 <= min(pads), f"{window} is invalid"
    )
    return window


def _typical_extents(image: Node, window: Window) -> list[int]:
    """The height and width, for padding that follows them. Free ones must be whole strides."""
    for extent, stride in zip(image.shape[1:3], window.stride, strict=True):
        if dims.symbols([extent]):
            whole = dims.quotient(extent, stride) * stride
            ops.require_equal((whole, extent), "its padding would change with a free size")
    return list(map(dims.largest, image.shape[1:3]))


def _window(op: Operator, image: Node, size: list[int]) -> Window:
    window, mode = window_of(op, size), op.attribute("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return window
    before, after = [], []
    for axis, extent in enumerate(_typical_extents(image, window)):
        stride = window.stride[axis]
        total = max((extent - 1) // stride * stride + window.reach(axis) - extent, 0)
        before.append((total + 1) // 2 if mode == "SAME_LOWER" else total // 2)
        after.append(total - before[-1])
    return dataclasses.replace(window, padding=(before[0], before[1], after[0], after[1]))


def convolve(op: Operator, x: Node, w: Node, *zeros: Node, finish: Callable[[Node], Node]) -> Node:
    """`finish` gets the result in NHWC."""
    image, filters = as_image(x), as_image(w)
    window = _window(op, image, list(map(dims.largest, filters.shape[1:3])))
    return like(finish(ops.conv(image, filters, window, op.attribute("group", 1), *zeros)), x)


@converts("Conv")
def _conv(op: Operator) -> Node:
    return convolve(op, op[0], op[1], finish=lambda y: ops.add(y, op[2]) if op.optional(2) else y)


def _rounded_up(window: Window, image: Node) -> Window:
    """ceil_mode: one more window, unless it would start in the padding."""
    ends = list(window.padding[2:])
    never_in_padding = all(window.reach(i) - ends[i] >= window.stride[i] for i in (0, 1))
    if never_in_padding and dims.symbols(image.shape[1:3]):
        bottom, right = (end + stride - 1 for end, stride in zip(ends, window.stride, strict=True))
        return dataclasses.replace(window, padding=(*window.padding[:2], bottom, right))
    for axis, extent in enumerate(_typical_extents(image, window)):
        stride, before = window.stride[axis], window.padding[axis]
        span = extent + before + ends[axis] - window.reach(axis)
        if span + -span % stride < extent + before:
            ends[axis] += -span % stride
    return dataclasses.replace(window, padding=(*window.padding[:2], ends[0], ends[1]))


def pool(op: Operator, x: Node, is_max: bool) -> Node:
    image = as_image(x)
    given = _window(op, image, op.attribute("kernel_shape"))
    window = _rounded_up(given, image) if op.attribute("ceil_mode") else given
    if is_max:
        return like(pooled("max_pool", image, window), x)
    margins = given.padding if op.attribute("count_include_pad") else None
    counts = taps_inside(image, window, margins)
    return like(ops.divide(pooled("sum_pool", image, window), ops.cast(counts, x.dtype)), x)


@converts("MaxPool", "AveragePool")
def _pool(op: Operator) -> Node:
    return pool(op, op[0], op.proto.op_type == "MaxPool")


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: Operator) -> Node:
    return ops.reduce("max" if "Max" in op.proto.op_type else "mean", op[0], range(2, op[0].rank))


@converts("BatchNormalization")
def _batch_norm(op: Operator) -> Node:
    op.refuse(training_mode=0)
    params = [ops.cast(op[i], op[0].dtype) for i in (1, 2, 3, 4)]
    return ops.batch_norm(op[0], params, 1, op.attribute("epsilon", 1e-5))


@converts("LayerNormalization")
def _layer_norm(op: Operator) -> list[Node]:
    x, axis = op[0], ops.axis_of(op[0], op.attribute("axis", -1))
    gamma, beta = (
        ops.broadcast(op.optional(i) or ops.const(0, x.dtype), x.shape[axis:]) for i in (1, 2)
    )
    rows = ops.reshape(x, (*x.shape[:axis], gamma.size))
    epsilon, wide, axes = op.attribute("epsilon", 1e-5), ops.cast(x, "float32"), range(axis, x.rank)
    mean = ops.reduce("mean", wide, axes)
    variance = ops.reduce("mean", ops.elementwise("power", ops.subtract(wide, mean), 2), axes)
    reciprocal = ops.divide(1, ops.elementwise("sqrt", ops.add(variance, epsilon)))
    return [ops.reshape(ops.layer_norm(rows, gamma, beta, epsilon), x.shape), mean, reciprocal]


def softmax(x: Node, axis: int | None, opset: int) -> Node:
    if opset >= 13 or axis in (-1, x.rank - 1):
        return ops.scan("softmax", x, -1 if axis is None else axis)
    return ops.reshape(ops.scan("softmax", flatten(x, 1 if axis is None else axis), 1), x.shape)


@converts("Softmax")
def _softmax(op: Operator) -> Node:
    return softmax(op[0], op.attribute("axis"), op.opset)


@converts("LogSoftmax")
def _log_softmax(op: Operator) -> Node:
    x = op[0]
    axis = ops.axis_of(x, op.attribute("axis", -1 if op.opset >= 13 else 1))
    axes = [axis] if op.opset >= 13 else range(axis, x.rank)
    shifted = ops.subtract(x, ops.reduce("max", x, axes))
    total = ops.reduce("sum", ops.elementwise("exp", shifted), axes)
    return ops.subtract(shifted, ops.elementwise("log", total))
