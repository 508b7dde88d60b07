"""Converters for operators that make, measure or rearrange tensors."""

import itertools
from typing import Any

import numpy as np

from ..graph import ops
from ..graph.ir import Node, in_order
from ..graph.kernels import base
from ..graph.sizes import decide_less
from ..support import dims
from ..support.dims import Dim
from .operator import Operator, array_of, converts


@converts("Constant")
def _constant(op: Operator) -> Node:
    if tensor := op.attribute("value"):
        return ops.const(array_of(tensor))
    name = op.proto.attribute[0].name
    ops.require(name.startswith(("value_float", "value_int")), f"{name} is not supported")
    return ops.const(op.attribute(name), "float32" if "float" in name else "int64")


@converts("ConstantOfShape")
def _constant_of_shape(op: Operator) -> Node:
    fill = array_of(op.attribute("value")) if op.attribute("value") else np.float32(0)
    return ops.broadcast(ops.const(fill.reshape(())), op.numbers(0))


@converts("Shape")
def _shape(op: Operator) -> Node:
    return ops.sizes(op[0].shape[op.attribute("start") : op.attribute("end")])


@converts("Size")
def _size(op: Operator) -> Node:
    return ops.sizes(op[0].size)


@converts("Reshape")
def _reshape(op: Operator) -> Node:
    copies = not op.attribute("allowzero")
    shape = [op[0].shape[i] if dim == 0 and copies else dim for i, dim in enumerate(op.numbers(1))]
    return ops.reshape(op[0], shape)


def flatten(x: Node, axis: int) -> Node:
    return ops.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@converts("Flatten")
def _flatten(op: Operator) -> Node:
    return flatten(op[0], op.attribute("axis", 1))


@converts("Squeeze")
def _squeeze(op: Operator) -> Node:
    x = op[0]
    if not (axes := op.numbers(1, "axes")):
        sure = all(dim == 1 or decide_less(1, dim) for dim in x.shape if dims.symbols([dim]))
        ops.require_size(sure, "it names no axes, so the rank of its result depends on a free size")
        axes = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    dropped = {ops.axis_of(x, axis) for axis in axes}
    for axis in dropped:
        ops.require_equal((x.shape[axis], 1), f"axis {axis} of {x.shape} is not always 1")
    return ops.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(op: Operator) -> Node:
    shape, axes = list(op[0].shape), op.numbers(1, "axes")
    for axis in sorted(axis % (op[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return ops.reshape(op[0], shape)


@converts("Transpose")
def _transpose(op: Operator) -> Node:
    return ops.transpose(op[0], op.attribute("perm", range(op[0].rank)[::-1]))


@converts("Expand")
def _expand(op: Operator) -> Node:
    return ops.broadcast(op[0], op.numbers(1))


@converts("Tile")
def _tile(op: Operator) -> Node:
    pairs = list(zip(op.numbers(1), op[0].shape, strict=True))
    spread = ops.reshape(op[0], [extent for _, dim in pairs for extent in (1, dim)])
    tiled = ops.broadcast(spread, [extent for pair in pairs for extent in pair])
    return ops.reshape(tiled, [repeats * dim for repeats, dim in pairs])


@converts("Concat")
def _concat(op: Operator) -> Node:
    return ops.concat(op.inputs, op.attribute("axis"))


@converts("Split")
def _split(op: Operator) -> list[Node]:
    x, count = op[0], len(op.proto.output)
    axis, lengths = ops.axis_of(x, op.attribute("axis", 0)), op.numbers(1, "split")
    if not lengths:
        share = dims.quotient(x.shape[axis] + count - 1, count)
        ends = [dims.minimum(x.shape[axis], share * i) for i in range(count + 1)]
        lengths = [end - start for start, end in itertools.pairwise(ends)]
    ops.require_equal(
        (sum(lengths), x.shape[axis]), f"the parts {lengths} do not add up to {x.shape[axis]}"
    )
    are_sizes = all(dims.bounds(length)[0] >= 0 for length in lengths)
    ops.require_size(are_sizes, f"a part of {lengths} may be negative")
    return [ops.slice_(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


def flip(x: Node, axis: int) -> Node:
    return x if x.shape[axis] == 1 else ops.slice_(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _from_start(index: Dim, extent: Dim) -> Dim:
    """A negative index counts from the end."""
    negative = decide_less(index, 0)
    ops.require_size(negative is not None, f"its index {index} may count from either end")
    return index + extent if negative else index


def _sliced(x: Node, axis: int, start: Dim, end: Dim, step: int) -> Node:
    extent = x.shape[axis]
    # A table of positions that is too short is reported here, not later where it is added.
    overruns = dims.symbols([end]) and isinstance(extent, int) and dims.largest(end) > extent
    ops.require_size(not overruns, f"it may slice up to {dims.largest(end)} of {extent} entries")
    if step > 0:
        start = dims.quotient(_from_start(start, extent))
        span = dims.minimum(extent, _from_start(end, extent)) - start
    else:
        start = dims.minimum(extent - 1, dims.quotient(_from_start(start, extent)))
        # As onnxruntime has it, the largest integer also means "to the very end".
        last = 0 if end in (2**31 - 1, 2**63 - 1) else dims.quotient(_from_start(end, extent) + 1)
        span = start + 1 - last
    stride = min(abs(step), max(dims.largest(span), 1))
    length = dims.quotient(span + stride - 1, stride)
    return ops.slice_(x, axis, start if length != 0 else 0, length, stride if step > 0 else -stride)


@converts("Slice")
def _slice(op: Operator) -> Node:
    x, starts, ends = op[0], op.numbers(1), op.numbers(2)
    axes = op.numbers(3, default=range(len(starts)))
    steps = op.numbers(4, default=[1] * len(starts))
    ops.require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    ops.require(0 not in steps and not dims.symbols(steps), "its steps must be fixed, and not 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _sliced(x, ops.axis_of(x, axis), start, end, step)
    return x


_NOWHERE = 2**31  # past the end of any tensor


@converts("Gather")
def _gather(op: Operator) -> Node:
    return ops.take(op[0], op[1], op.attribute("axis", 0))


def _positions(length: Dim, axis: int, rank: int) -> Node:
    return ops.reshape(ops.arange(length), ops.resized((1,) * rank, axis, length))


def _checked(index: Node, extent: Dim) -> Node:
    """Counted from the start. One that is outside the axis must not land in another row."""
    if any(node.op == "input" for node in in_order([index])):
        return ops.take(ops.arange(extent), index, 0)
    # Elementwise, so that passes can follow it. The lookup that it goes into refuses _NOWHERE.
    size = ops.sizes(extent)
    inside = ops.elementwise("floor_mod", index, size)
    turned = ops.elementwise(
        "where", ops.elementwise("less", index, 0), ops.add(index, size), index
    )
    is_inside = ops.elementwise("equal", inside, turned)
    return ops.elementwise("where", is_inside, inside, ops.const(_NOWHERE, "int64"))


def _gather_flat(x: Node, indices: list[Node], shared: int = 0) -> Node:
    """x[indices[0], indices[1], ...] past its `shared` axes, with the indices broadcast together."""
    flat = ops.const(0, "int64")
    for index, extent in zip(indices, x.shape[shared:], strict=False):
        if base(index).op != "arange" or index.size != extent:
            index = _checked(ops.cast(index, "int64"), extent)
        flat = ops.add(ops.multiply(flat, ops.sizes(extent)), index)
    rows = ops.reshape(x, (*x.shape[:shared], -1, *x.shape[shared + len(indices) :]))
    return ops.take(rows, flat, shared)


def _unrepeated(index: Node, leading: int) -> Node | None:
    """Its part along the other axes, if that is only repeated along the `leading` ones."""
    if index.is_constant and index.size != 0:
        first = index.value[(0,) * leading]
        return ops.const(first) if (index.value == first).all() else None
    small = ops.with_rank(index.inputs[0] if index.op == "broadcast" else index, index.rank)
    if small.shape[:leading] != (1,) * leading:
        return None
    return ops.broadcast(ops.reshape(small, small.shape[leading:]), index.shape[leading:])


@converts("GatherElements")
def _gather_elements(op: Operator) -> Node:
    x, index, axis = op[0], op[1], ops.axis_of(op[0], op.attribute("axis", 0))
    shared = max(min(axis, x.rank - 2), 0)
    # One matrix of indices for all heads stays one.
    if x.shape[:shared] != index.shape[:shared] or not (matrix := _unrepeated(index, shared)):
        shared, matrix = 0, index
    indices = [_positions(dim, i, matrix.rank) for i, dim in enumerate(matrix.shape)]
    indices[axis - shared] = matrix
    return _gather_flat(x, indices, shared)


@converts("GatherND")
def _gather_nd(op: Operator) -> Node:
    x, index = op[0], op[1]
    shared, count = op.attribute("batch_dims", 0), dims.largest(index.shape[-1])
    batches = [_positions(x.shape[i], i, index.rank - 1) for i in range(shared)]
    columns = (ops.slice_(index, index.rank - 1, i, 1) for i in range(count))
    return _gather_flat(x, [*batches, *(ops.reshape(c, index.shape[:-1]) for c in columns)])


@converts("Trilu")
def _triangle(op: Operator) -> Node:
    rows, columns = (_positions(dim, axis, 2) for axis, dim in enumerate(op[0].shape[-2:]))
    diagonal = ops.add(rows, op.numbers(1, default=[0])[0])
    ordered = (diagonal, columns) if op.attribute("upper", 1) else (columns, diagonal)
    return ops.elementwise("where", ops.elementwise("less_equal", *ordered), op[0], 0)


def _margin(x: Node, axis: int, width: Dim, value: Node) -> Node:
    return ops.broadcast(value, ops.resized(x.shape, axis, width))


def _copied_from(mode: str, extent: Dim, before: Dim, after: Dim) -> Node:
    """For each place along a padded axis, the index of the element that it repeats."""
    at = ops.subtract(ops.arange(before + extent + after), ops.sizes(before))
    if mode == "edge":
        return ops.elementwise("minimum", ops.elementwise("maximum", at, 0), ops.sizes(extent - 1))
    if mode == "wrap":
        return ops.elementwise("floor_mod", at, ops.sizes(extent))
    ops.require(mode == "reflect", f"mode={mode!r} is not supported")
    period = ops.sizes(dims.maximum(2 * extent - 2, 1))
    at = ops.elementwise("floor_mod", at, period)
    return ops.elementwise("minimum", at, ops.subtract(period, at))


@converts("Pad")
def _pad(op: Operator) -> Node:
    """A negative width crops."""
    x, pads = op[0], op.numbers(1, "pads")
    value = ops.reshape(op.optional(2) or ops.const(op.attribute("value", 0), x.dtype), ())
    axes = [ops.axis_of(x, axis) for axis in op.numbers(3, default=range(x.rank))]
    ops.require(len(pads) == 2 * len(axes), f"it has {len(pads)} pads for {len(axes)} axes")
    widths: list[Any] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if not dims.symbols([x.shape[axis], before, after]):  # a crop may reach the other margin
            extent = x.shape[axis]
            before, after = before + min(extent + after, 0), after + min(extent + before, 0)
        first = dims.quotient(-before)
        x = ops.slice_(x, axis, first, dims.quotient(x.shape[axis] - first - dims.quotient(-after)))
        widths[axis] = dims.quotient(before), dims.quotient(after)
    if (mode := op.attribute("mode", "constant")) != "constant":
        last = (0, *range(2, x.rank), 1) if x.rank > 2 and not any(widths[1]) else range(x.rank)
        x = ops.transpose(x, last)  # an image keeps its channels last
        for axis, source in enumerate(last):
            if any(widths[source]):
                x = ops.take(x, _copied_from(mode, x.shape[axis], *widths[source]), axis)
        return ops.transpose(x, np.argsort(last).tolist())
    if (fill := ops.known_value(value)) is not None and not dims.symbols(pads):
        return ops.pad(x, widths, fill.item()) if any(map(any, widths)) else x
    for axis, (before, after) in enumerate(widths):
        x = ops.concat([_margin(x, axis, before, value), x, _margin(x, axis, after, value)], axis)
    return x
