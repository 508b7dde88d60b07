"""Converters for operators that make, measure or rearrange tensors."""

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..graph.sizes import decide_less, larger, smaller
from ..support import dims
from ..support.dims import Dim
from .operator import Operator, array_of, converts


def _sizes(entries: object) -> Node:
    return ops.const(np.array(entries, object))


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
    return _sizes(op[0].shape[op.attribute("start") : op.attribute("end")])


@converts("Size")
def _size(op: Operator) -> Node:
    return _sizes(op[0].size)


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
    axes = op.numbers(1, "axes") or [axis for axis, dim in enumerate(x.shape) if dim == 1]
    dropped = {ops.axis_of(x, axis) for axis in axes}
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
        extent = x.shape[axis]
        share = -(-extent // count) if isinstance(extent, int) else dims.divide(extent, count)
        lengths = [share] * (count - 1) + [extent - share * (count - 1)]  # type: ignore[operator]
    ops.require(
        sum(lengths) == x.shape[axis], f"the parts {lengths} do not add up to {x.shape[axis]}"
    )
    return [ops.slice_(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


def _clamped(index: Dim, extent: Dim) -> Dim:
    if decide_less(index, 0):
        inside = larger(index + extent, 0)
    else:
        inside = smaller(index, extent)
    if inside is None:
        raise ops.GraphError(
            f"it may slice up to {dims.largest(index)} of {dims.largest(extent)} entries"
        )
    return inside


@converts("Slice")
def _slice(op: Operator) -> Node:
    x, starts, ends = op[0], op.numbers(1), op.numbers(2)
    axes, steps = (
        op.numbers(3, default=range(len(starts))),
        op.numbers(4, default=[1] * len(starts)),
    )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = ops.axis_of(x, axis)
        extent = x.shape[axis]
        if dims.symbols([start, end, extent]):
            ops.require(step == 1, "a slice whose length is free must have a step of 1")
            start = _clamped(start, extent)
            x = ops.slice_(x, axis, start, _clamped(end, extent) - start)
        else:
            picked = range(dims.largest(extent))[start:end:step]
            x = ops.slice_(x, axis, picked.start, len(picked), step)
    return x


@converts("Gather")
def _gather(op: Operator) -> Node:
    return ops.take(op[0], op[1], op.attribute("axis", 0))


def _positions(length: Dim, axis: int, rank: int) -> Node:
    return ops.reshape(ops.arange(length), ops.resized((1,) * rank, axis, length))


def _gather_flat(x: Node, indices: list[Node]) -> Node:
    """x[indices[0], indices[1], ...], with the indices broadcast together."""
    flat = ops.const(0, "int64")
    for index, extent in zip(indices, x.shape, strict=False):
        wrapped = ops.elementwise("floor_mod", ops.cast(index, "int64"), _sizes(extent))
        flat = ops.add(ops.multiply(flat, _sizes(extent)), wrapped)
    return ops.take(ops.reshape(x, (-1, *x.shape[len(indices) :])), flat, 0)


@converts("GatherElements")
def _gather_elements(op: Operator) -> Node:
    indices = [_positions(dim, axis, op[0].rank) for axis, dim in enumerate(op[1].shape)]
    indices[op.attribute("axis", 0)] = op[1]
    return _gather_flat(op[0], indices)


@converts("GatherND")
def _gather_nd(op: Operator) -> Node:
    x, index = op[0], op[1]
    batches = [
        _positions(x.shape[i], i, index.rank - 1) for i in range(op.attribute("batch_dims", 0))
    ]
    columns = (
        ops.slice_(index, index.rank - 1, i, 1) for i in range(dims.largest(index.shape[-1]))
    )
    return _gather_flat(x, [*batches, *(ops.reshape(c, index.shape[:-1]) for c in columns)])


@converts("Trilu")
def _triangle(op: Operator) -> Node:
    rows, columns = (_positions(dim, axis, 2) for axis, dim in enumerate(op[0].shape[-2:]))
    diagonal = ops.add(rows, op.numbers(1, default=[0])[0])
    ordered = (diagonal, columns) if op.attribute("upper", 1) else (columns, diagonal)
    return ops.elementwise("where", ops.elementwise("less_equal", *ordered), op[0], 0)


@converts("Pad")
def _pad(op: Operator) -> Node:
    op.refuse(mode="constant")
    x, pads = op[0], op.numbers(1, "pads")
    ops.require(not dims.symbols(pads) and min(pads) >= 0, "pads must be fixed, and not negative")
    widths = [(0, 0)] * x.rank
    for i, axis in enumerate(op.numbers(3, default=range(x.rank))):
        widths[axis] = pads[i], pads[i + len(pads) // 2]
    value = op.numbers(2, default=[op.attribute("value", 0)])[0]
    return ops.pad(x, widths, value) if any(pads) else x
