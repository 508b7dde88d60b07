"""Converters for ScatterElements and ScatterND. Both become a scatter of rows."""

from collections.abc import Sequence

from ...graph import ops
from ...graph.ir import Node
from ...problems.kinds.selection import COMBINERS
from ...support import dims
from ...support.dims import Dim
from ..operator import Operator, converts

_ATOMIC = ("float32", "float64", "int32", "int64")


def checked(index: Node, extent: Dim) -> Node:
    """Counted from the start, as int32. One that is outside the axis is the call's fault."""
    return ops.cast(ops.take(ops.arange(extent), index, 0), "int32")


def _combined(x: Node, targets: Node, updates: Node, reduction: str) -> Node:
    wide = x.dtype if x.dtype in _ATOMIC else "float32" if x.dtype == "float16" else "int32"
    operands = ops.cast(x, wide), targets, ops.cast(updates, wide)
    return ops.cast(ops.make("scatter", operands, x.shape, wide, reduction=reduction), x.dtype)


def _averaged(x: Node, targets: Node, updates: Node) -> Node:
    """A row's own value is one of the terms. Integers round down."""
    ops.require(x.dtype not in ("bool", "int64"), f"it cannot average {x.dtype}")
    wide = "int64" if "int" in x.dtype else "float64" if x.dtype == "float64" else "float32"
    total = _combined(ops.cast(x, wide), targets, ops.cast(updates, wide), "add")
    own, given = (ops.broadcast(ops.const(1, "int32"), (y.shape[0], 1)) for y in (x, updates))
    terms = ops.cast(_combined(own, targets, given, "add"), wide)
    if wide == "int64":
        total = ops.subtract(total, ops.elementwise("floor_mod", total, terms))
    return ops.cast(ops.divide(total, terms), x.dtype)


def _scattered(op: Operator, indices: Sequence[Node]) -> Node:
    """x[indices[0], indices[1], ...] = updates, with the indices broadcast together."""
    x, updates, reduction = op[0], op[2], op.attribute("reduction", "none")
    ops.require(
        reduction in ("none", "mean", *COMBINERS), f"reduction={reduction!r} is not supported"
    )
    ops.require(x.dtype == updates.dtype, f"the data is {x.dtype}, and the updates {updates.dtype}")
    if updates.size == 0:
        return x
    flat = ops.const(0, "int32")
    for index, extent in zip(indices, x.shape, strict=False):
        flat = ops.add(ops.multiply(flat, ops.sizes(extent, "int32")), index)
    rows, width = dims.product(x.shape[: len(indices)]), dims.product(x.shape[len(indices) :])
    table, targets = ops.reshape(x, (rows, width)), ops.reshape(flat, (flat.size,))
    updates = ops.reshape(updates, (flat.size, width))
    if reduction == "mean":
        return ops.reshape(_averaged(table, targets, updates), x.shape)
    if reduction != "none":
        return ops.reshape(_combined(table, targets, updates, reduction), x.shape)
    # Each row is read from the last update that names it, or else from x. Constant indices fold.
    own, given = (ops.reshape(ops.cast(ops.arange(n), "int32"), (n, 1)) for n in (rows, flat.size))
    sources = _combined(own, targets, ops.add(given, ops.sizes(rows, "int32")), "max")
    both = ops.concat([table, updates], 0)
    return ops.reshape(ops.take(both, ops.reshape(sources, (rows,)), 0), x.shape)


@converts("ScatterElements", "Scatter")
def _scatter_elements(op: Operator) -> Node:
    x, index, axis = op[0], op[1], ops.axis_of(op[0], op.attribute("axis", 0))
    ops.require(x.rank == index.rank == op[2].rank, "its operands differ in rank")
    indices = []
    for i, (dim, extent) in enumerate(zip(index.shape, x.shape, strict=True)):
        ops.require_equal((dim, op[2].shape[i]), "its indices and updates differ in shape")
        if i == axis:
            indices.append(checked(index, extent))
        else:
            places = ops.reshape(ops.arange(dim), ops.resized((1,) * x.rank, i, dim))
            indices.append(ops.cast(places, "int32") if dim == extent else checked(places, extent))
    return _scattered(op, indices)


@converts("ScatterND")
def _scatter_nd(op: Operator) -> Node:
    x, index, updates = op[0], op[1], op[2]
    *outer, count = index.shape
    ops.require(count in range(1, x.rank + 1), f"the indices {index.shape} do not fit {x.shape}")
    wanted = (*outer, *x.shape[dims.largest(count) :])
    misfit = f"the updates are {updates.shape}, not {wanted}"
    ops.require(updates.rank == len(wanted), misfit)
    for sizes in zip(updates.shape, wanted, strict=True):
        ops.require_equal(sizes, misfit)
    columns = (ops.slice_(index, index.rank - 1, i, 1) for i in range(dims.largest(count)))
    return _scattered(op, [checked(c, extent) for c, extent in zip(columns, x.shape, strict=False)])
