"""Converters for TopK, NonZero and NonMaxSuppression."""

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ...graph.kernels import base
from ...support import dims
from ...support.dims import Dim, Shape
from ..operator import Operator, converts


@converts("TopK")
def _top_k(op: Operator) -> list[Node]:
    """Its results are always sorted, which `sorted=0` allows."""
    x, axis = op[0], ops.axis_of(op[0], op.attribute("axis", -1))
    (k,), length = np.ravel(op.numbers(1, "k")).tolist(), x.shape[axis]
    ops.require(x.dtype != "bool", "it cannot sort bools")
    ops.require(not isinstance(k, int) or k >= 0, f"k is {k}")
    room, most = op.counts.padded(length), op.counts.padded(k)
    ops.require_equal((dims.maximum(room, most), room), f"it may want {most} of {room} values")
    order = [*(each for each in range(x.rank) if each != axis), axis]
    moved = ops.transpose(x, order)
    rows, smallest = dims.product(moved.shape[:-1]), not op.attribute("largest", 1)
    matrix = ops.reshape(moved, (rows, length))
    places = ops.make("top_k", [matrix], (rows, k), "int64", smallest=smallest)
    if op.counts.among([length]):  # a call with fewer than k values is at fault
        places = ops.take(ops.arange(length), places, 0)
    starts = ops.multiply(ops.reshape(ops.arange(rows), (rows, 1)), ops.sizes(length))
    values = ops.take(ops.reshape(matrix, (rows * length,)), ops.add(starts, places), 0)
    shape, back = (*moved.shape[:-1], k), np.argsort(order).tolist()
    return [ops.transpose(ops.reshape(each, shape), back) for each in (values, places)]


def _true_places(op: Operator, source: Node, flags: Node) -> Node:
    """Flat, and in order."""
    length = flags.size
    found = ops.make("nonzero", [ops.reshape(flags, (length,))], (length + 1,), "int32")
    count = ops.reshape(ops.slice_(found, 0, length, 1), ())
    size = op.counts.size(source, count, length) if length != 0 else 0
    return ops.slice_(found, 0, 0, size)


def _coordinates(places: Node, shape: Shape) -> list[Node]:
    """Each is a column of int64."""
    columns = []
    for extent in shape[:0:-1]:
        size = ops.sizes(dims.maximum(extent, 1), "int32")
        columns.append(ops.elementwise("floor_mod", places, size))
        places = ops.divide(places, size)
    return [_column(each) for each in (places, *columns[::-1])]


def _column(x: Node) -> Node:
    return ops.reshape(ops.cast(x, "int64"), (x.size, 1))


@converts("NonZero")
def _nonzero(op: Operator) -> Node:
    x = op[0]
    ops.require(x.rank, "its input is a scalar, for which runtimes give different shapes")
    is_flags = x.dtype == "bool"
    flags = x if is_flags else ops.elementwise("logical_not", ops.elementwise("equal", x, 0))
    source = base(x)
    while source.op == "cast" and base(source.inputs[0]).dtype == "bool":
        source = base(source.inputs[0])
    columns = _coordinates(_true_places(op, source, flags), x.shape)
    return ops.transpose(ops.concat(columns, 1), (1, 0))


def _threshold(op: Operator, index: int, default: float) -> Node:
    return ops.reshape(ops.cast(op.optional(index) or ops.const(default), "float32"), (1,))


def _most_kept(op: Operator, length: Dim) -> Dim:
    (most,) = op.numbers(2, default=[0])
    is_no_limit = isinstance(most, int) and most >= dims.largest(length)
    return length if is_no_limit else dims.minimum(length, dims.quotient(most))


@converts("NonMaxSuppression")
def _non_max_suppression(op: Operator) -> Node:
    boxes, scores = (ops.cast(op[i], "float32") for i in (0, 1))
    ops.require(boxes.rank == scores.rank == 3, "its boxes and scores must have rank 3")
    images, classes, length = scores.shape
    for sizes in zip(boxes.shape, (images, length, 4), strict=True):
        ops.require_equal(sizes, f"the boxes {boxes.shape} do not fit the scores {scores.shape}")
    overlap = _threshold(op, 3, 0.0)
    ops.require(0 <= (overlap.scalar or 0) <= 1, "its iou_threshold is not from 0 to 1")
    thresholds = ops.concat([overlap, _threshold(op, 4, np.nan)], 0)
    shape = images, classes, _most_kept(op, length)
    if 0 in shape:
        return ops.const(np.zeros((0, 3), "int64"))
    centred = bool(op.attribute("center_point_box"))
    kept = ops.make("suppress", [boxes, scores, thresholds], shape, "int32", centred=centred)
    places = _true_places(op, kept, ops.elementwise("less", -1, kept))
    chosen = ops.take(ops.reshape(kept, (-1,)), places, 0)
    return ops.concat([*_coordinates(places, shape)[:2], _column(chosen)], 1)
