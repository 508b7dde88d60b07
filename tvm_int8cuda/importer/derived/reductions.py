"""Converters for reductions, scans and norms that take a few of the graph's operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ...graph.reference import reduced_in
from ...support import dims
from ..layout import flip
from ..operator import Operator, converts
from .activations import complement

Axes = Sequence[int]
Combine = Callable[[Node, Node], Node]


def _widened(x: Node) -> Node:
    return ops.cast(x, reduced_in(x.dtype))


def _sum(x: Node, axes: Axes) -> Node:
    return ops.reduce("sum", x, axes) if axes else x


def _squares(x: Node, axes: Axes) -> Node:
    return _sum(ops.multiply(x, x), axes)


def _norm(x: Node, axes: Axes, order: int) -> Node:
    if order == 2:
        return _of_floats("sqrt", _squares(x, axes))
    sizes = ops.elementwise("abs", x)
    if order == 1:
        return _sum(sizes, axes)
    return ops.elementwise("power", _sum(ops.elementwise("power", sizes, order), axes), 1 / order)


def _as_float(x: Node) -> Node:
    return x if "float" in x.dtype else ops.cast(x, "float64")


def _of_floats(op: str, x: Node) -> Node:
    return ops.elementwise(op, _as_float(x))


def _finite(x: Node) -> Node:
    """For taking a maximum off: an infinite one would leave NaN."""
    top = float(np.finfo(x.dtype).max)
    return ops.elementwise("maximum", ops.elementwise("minimum", x, top), -top)


def _log_sum_exp(x: Node, axes: Axes) -> Node:
    if not axes:
        return x
    top = _finite(ops.reduce("max", x := _as_float(x), axes))
    total = _sum(ops.elementwise("exp", ops.subtract(x, top)), axes)
    return ops.add(ops.elementwise("log", total), top)


def _log_add_exp(x: Node, y: Node) -> Node:
    top = _finite(ops.elementwise("maximum", x, y))
    total = ops.add(*(ops.elementwise("exp", ops.subtract(each, top)) for each in (x, y)))
    return ops.add(ops.elementwise("log", total), top)


def _shifted(x: Node, axis: int, places: int, fill: float) -> Node:
    widths = [(places if each == axis else 0, 0) for each in range(x.rank)]
    return ops.slice_(ops.pad(x, widths, fill), axis, 0, x.shape[axis])


def _scan(x: Node, axis: int, combine: Combine, neutral: float) -> Node:
    """Each round doubles how far back an element has looked."""
    for power in range((dims.largest(x.shape[axis]) - 1).bit_length()):
        x = combine(x, _shifted(x, axis, 1 << power, neutral))
    return x


def _product_along(x: Node, axis: int) -> Node:
    """By halves, with slices alone, so that it folds on the sizes of a shape too."""
    if not isinstance(length := x.shape[axis], int):
        ops.require_size(not dims.may_be_zero(length), "it may multiply no values at all")
        return ops.slice_(_scan(x, axis, ops.multiply, 1), axis, length - 1, 1)
    if length < 2:
        return x if length else ops.broadcast(ops.const(1, x.dtype), ops.resized(x.shape, axis, 1))
    half = length // 2
    pairs = ops.multiply(*(ops.slice_(x, axis, start, half) for start in (0, half)))
    total = _product_along(pairs, axis)
    return ops.multiply(total, ops.slice_(x, axis, length - 1, 1)) if length % 2 else total


def _product(x: Node, axes: Axes) -> Node:
    for axis in axes:
        x = _product_along(x, axis)
    return x


_REDUCTIONS: dict[str, Callable[[Node, Axes], Node]] = {
    "ReduceL1": lambda x, axes: _norm(x, axes, 1),
    "ReduceL2": lambda x, axes: _norm(x, axes, 2),
    "ReduceLogSum": lambda x, axes: _of_floats("log", _sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceProd": _product,
    "ReduceSumSquare": _squares,
}


@converts(*_REDUCTIONS)
def _reduce(op: Operator) -> Node:
    x, given = op[0], op.numbers(1, "axes")
    if not given and not op.attribute("noop_with_empty_axes"):
        given = range(x.rank)
    axes = sorted({ops.axis_of(x, axis) for axis in given or ()})
    y = ops.cast(_REDUCTIONS[op.proto.op_type](_widened(x), axes), x.dtype)
    rest = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    return y if op.attribute("keepdims", 1) else ops.reshape(y, rest)


@converts("CumProd")
def _cumulative_product(op: Operator) -> Node:
    axis = ops.axis_of(op[0], op.numbers(1)[0])
    x = _widened(flip(op[0], axis) if op.attribute("reverse") else op[0])
    x = _scan(_shifted(x, axis, 1, 1) if op.attribute("exclusive") else x, axis, ops.multiply, 1)
    return ops.cast(flip(x, axis) if op.attribute("reverse") else x, op[0].dtype)


@converts("LogCumSumExp")
def _log_cumulative_sum_exp(op: Operator) -> Node:
    axis = ops.axis_of(op[0], op.attribute("axis", 0))
    return ops.cast(_scan(_widened(op[0]), axis, _log_add_exp, -np.inf), op[0].dtype)


def _first_largest(x: Node, axis: int) -> Node:
    return ops.make("argmax", [x], ops.resized(x.shape, axis, 1), "int64", axis=axis)


@converts("ArgMax", "ArgMin")
def _place_of_extreme(op: Operator) -> Node:
    x, axis = op[0], ops.axis_of(op[0], op.attribute("axis", 0))
    if op.proto.op_type == "ArgMin":
        x = ops.elementwise("negative", x) if "float" in x.dtype else complement(x)
    if op.attribute("select_last_index"):
        found = ops.subtract(ops.sizes(x.shape[axis] - 1), _first_largest(flip(x, axis), axis))
    else:
        found = _first_largest(x, axis)
    keeps = op.attribute("keepdims", 1)
    return found if keeps else ops.reshape(found, ops.resized(found.shape, axis))


@converts("Hardmax")
def _hardmax(op: Operator) -> Node:
    x = op[0]
    axis = ops.axis_of(x, op.attribute("axis", -1 if op.opset >= 13 else 1))
    rows = x if op.opset >= 13 else ops.reshape(x, (*x.shape[:axis], -1))
    places = ops.along(ops.arange(rows.shape[axis]), axis, rows)
    is_first = ops.elementwise("equal", places, _first_largest(rows, axis))
    return ops.reshape(ops.cast(is_first, x.dtype), x.shape)


def _in_float32(compute: Callable[[Operator, Node], Node]) -> Any:
    return lambda op: ops.cast(compute(op, _widened(op[0])), op[0].dtype)


@converts("LpNormalization")
@_in_float32
def _lp_normalization(op: Operator, x: Node) -> Node:
    length = _norm(x, [ops.axis_of(x, op.attribute("axis", -1))], op.attribute("p", 2))
    # A row of zeros stays as it is.
    return ops.divide(x, ops.elementwise("maximum", length, float(np.finfo(x.dtype).tiny)))


@converts("GlobalLpPool")
@_in_float32
def _global_lp_pool(op: Operator, x: Node) -> Node:
    return _norm(x, range(2, x.rank), op.attribute("p", 2))


@converts("MeanVarianceNormalization")
@_in_float32
def _mean_variance_normalization(op: Operator, x: Node) -> Node:
    axes = op.attribute("axes", (0, 2, 3)) or range(x.rank)
    centred = ops.subtract(x, ops.reduce("mean", x, axes))
    deviation = ops.elementwise("sqrt", ops.reduce("mean", ops.multiply(centred, centred), axes))
    return ops.divide(centred, ops.add(deviation, op.attribute("epsilon", 1e-9)))


@converts("LRN")
@_in_float32
def _local_response_normalization(op: Operator, x: Node) -> Node:
    size = op.attribute("size", 0)
    ops.require(size > 0 and x.rank > 1, "it needs a size, and channels")
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    squares = ops.pad(ops.multiply(x, x), widths, 0)
    total = functools.reduce(ops.add, (ops.slice_(squares, 1, i, x.shape[1]) for i in range(size)))
    scaled = ops.multiply(total, op.attribute("alpha", 1e-4) / size)
    base = ops.add(scaled, op.attribute("bias", 1.0))
    return ops.multiply(x, ops.elementwise("power", base, -op.attribute("beta", 0.75)))
