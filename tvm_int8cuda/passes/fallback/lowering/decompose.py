"""Writes composite operators out in those that a Program has, and splits long reductions."""

from collections.abc import Callable

import numpy as np

from ....backends.generated.layout import LINE_BYTES
from ....graph import ops
from ....graph.ir import VIEWS, Node
from ....graph.reference import reduced_in
from ....problems.elementwise import ELEMENTWISE, extremes
from ....problems.kinds.program import GATHERING
from ....support import dims

MOST_PARTS = 5  # of a concatenation: each may bring a tensor, a scale and a zero point
MOST_TAPS = 49  # a pool's window is unrolled
MOST_DEPTH = 4  # of a matrix product that is no work for tensor cores
_LONG = 2**17  # bytes that one block takes longer for than a second launch does


def _widened(x: Node) -> Node:
    return ops.cast(x, reduced_in(x.dtype))


def _mean(node: Node) -> Node:
    x, axes = _widened(node.inputs[0]), node.attrs["axes"]
    x = x if x.dtype == "float32" else ops.cast(x, "int64")
    count = ops.sizes(dims.product(x.shape[axis] for axis in axes), x.dtype)
    return ops.divide(ops.reduce("sum", x, axes), count)


def _softmax(node: Node) -> Node:
    x, axes = _widened(node.inputs[0]), [node.attrs["axis"]]
    weights = ops.elementwise("exp", ops.subtract(x, ops.reduce("max", x, axes)))
    return ops.multiply(weights, ops.divide(1, ops.reduce("sum", weights, axes)))


def _layer_norm(node: Node) -> Node:
    x, gamma, beta = map(_widened, node.inputs)
    centred = ops.subtract(x, ops.reduce("mean", x, [-1]))
    variance = ops.reduce("mean", ops.multiply(centred, centred), [-1])
    deviation = ops.elementwise("sqrt", ops.add(variance, node.attrs["epsilon"]))
    return ops.add(ops.multiply(ops.multiply(centred, ops.divide(1, deviation)), gamma), beta)


def _argmax(node: Node) -> Node:
    (x,), axis = node.inputs, node.attrs["axis"]
    is_best = ops.elementwise("equal", x, ops.reduce("max", x, [axis]))
    if x.dtype.startswith("float"):
        is_best = ops.elementwise("logical_or", is_best, ops.elementwise("isnan", x))
    places = ops.along(ops.cast(ops.arange(x.shape[axis]), "int32"), axis, x)
    return ops.reduce("min", ops.elementwise("where", is_best, places, 2**31 - 1), [axis])


def _dynamic_params(node: Node) -> Node:
    (x,) = node.inputs
    low, high = (
        ops.elementwise(bound, ops.reshape(ops.reduce(op, x, range(x.rank)), (1,)), 0)
        for op, bound in (("min", "minimum"), ("max", "maximum"))
    )
    spread = ops.divide(ops.subtract(high, low), 255)
    scale = ops.elementwise("where", ops.elementwise("equal", low, high), 1, spread)
    zero = ops.elementwise("round", ops.divide(ops.elementwise("negative", low), scale))
    return ops.concat([scale, ops.elementwise("minimum", zero, 255)], 0)


def _shallow_product(node: Node) -> Node | None:
    a, b = map(_widened, node.inputs)
    if not isinstance(depth := a.shape[-1], int) or depth > MOST_DEPTH:
        return None
    terms = [
        ops.multiply(ops.slice_(a, a.rank - 1, k, 1), ops.slice_(b, b.rank - 2, k, 1))
        for k in range(depth)
    ]
    while len(terms) > 1:
        terms.append(ops.add(terms.pop(0), terms.pop(0)))
    return terms[0]


def _long_concat(node: Node) -> Node | None:
    parts, axis = node.inputs, node.attrs["axis"]
    if len(parts) <= MOST_PARTS:
        return None
    groups = (parts[first : first + MOST_PARTS] for first in range(0, len(parts), MOST_PARTS))
    return ops.concat([ops.concat(group, axis) for group in groups], axis)


def _wide_pool(node: Node) -> Node | None:
    """Along the rows, then along the columns."""
    x, w = node.inputs[0], node.attrs["window"]
    if w.taps <= MOST_TAPS:
        return None
    return ops.pool(node.op, ops.pool(node.op, x, w.along(1)), w.along(0))


DECOMPOSITIONS: dict[str, Callable[[Node], Node | None]] = {
    "mean": _mean,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "argmax": _argmax,
    "dynamic_params": _dynamic_params,
    "matmul": _shallow_product,
    "concat": _long_concat,
    "max_pool": _wide_pool,
    "sum_pool": _wide_pool,
}


def decompose(node: Node) -> Node | None:
    parts = DECOMPOSITIONS[node.op](node) if node.op in DECOMPOSITIONS else None
    return parts and ops.cast(parts, node.dtype)


def _neutral(node: Node) -> float:
    """The value that adds nothing to this reduction."""
    return dict(zip(("max", "min"), extremes(node.dtype), strict=True)).get(node.op, 0)


def _stored_itemsize(x: Node) -> int:
    """Of the tensor that the values are likely to be computed from."""
    while x.op in (*ELEMENTWISE, *VIEWS) and (source := _largest_input(x)).size == x.size:
        x = source
    is_narrowed_later = x.op == "output" and x.dtype == "float32"
    return 2 if is_narrowed_later else np.dtype(x.dtype).itemsize


def _largest_input(node: Node) -> Node:
    return max(node.inputs, key=lambda x: x.elements)


def _results_per_block(x: Node, wide: list[int], reduced: list[int], itemsize: int) -> int:
    """A block takes one row, or the neighbours that share a line of the cache."""
    kept = [axis for axis in wide if axis not in reduced]
    if not kept or min(reduced, default=x.rank) > kept[-1]:
        return 1
    run = dims.largest(dims.product(x.shape[kept[-1] + 1 :]))
    return max(min(LINE_BYTES // (run * itemsize), dims.largest(x.shape[kept[-1]])), 1)


def split_reduction(node: Node, sm_count: int) -> Node | None:
    """In two stages, if it has too few results to keep the GPU busy."""
    if node.op not in GATHERING:
        return None
    x = ops.cast(node.inputs[0], "float32") if node.dtype == "float16" else node.inputs[0]
    wide = [axis for axis, extent in enumerate(x.shape) if extent != 1]
    axes = [axis for axis in wide if axis in node.attrs["axes"]]
    itemsize = _stored_itemsize(node.inputs[0])
    blocks = max(node.elements // _results_per_block(x, wide, axes, itemsize), 1)
    share = x.elements * itemsize // blocks
    if 3 * blocks >= 2 * sm_count or share < _LONG:
        return None
    wanted = min(4 * sm_count // blocks, share // 2**14)
    first = axes[0]
    # Neighbouring axes of fixed sizes are one long axis.
    while axes[1:2] == [first + 1] and not dims.symbols(x.shape[first : first + 2]):
        x = ops.reshape(x, (*x.shape[:first], -1, *x.shape[first + 2 :]))
        axes = [first, *(axis - 1 for axis in axes[2:])]
    extent = x.shape[first]
    if len(axes) > 1 and (not isinstance(extent, int) or extent <= 4 * wanted):
        parts, rest = ops.reduce(node.op, x, axes[1:]), axes[:1]
    elif isinstance(extent, int):
        near = [n for n in range(max(wanted // 4, 2), 4 * wanted) if extent % n == 0 and n < extent]
        if near:
            # Parts that are whole vectors matter more than the number of parts.
            count = min(near, key=lambda n: (extent // n % 8 != 0, abs(np.log(n / wanted))))
        else:
            count = wanted
            widths = [(0, -extent % (8 * count) if axis == first else 0) for axis in range(x.rank)]
            x = ops.pad(x, widths, _neutral(node))
        x = ops.reshape(x, ops.resized(x.shape, first, count, -1))
        parts, rest = ops.reduce(node.op, x, [axis + 1 for axis in axes]), [first]
    else:
        return None
    return ops.cast(ops.reshape(ops.reduce(node.op, parts, rest), node.shape), node.dtype)
