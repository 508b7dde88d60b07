"""Gives attention's values a bound at run time, where the graph gives none, so that it can fuse.

A softmax's weights sum to 1, so P·V = P·((V - c) / s) · s + c for any c and s of each column. c is
the point of the column's range that is nearest to 0: it takes an offset off, and enlarges no value.
"""

import contextlib
import functools

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.magnitude import Magnitude
from ...graph.pattern import Op, rule
from ...support.dims import Shape
from ..match import shrink
from ..precision.magnitudes import magnitude
from .scores import Added, Filled, UnfusableError, find_scores

_LARGEST = float(np.finfo("float32").max)
_HIDDEN = 1000.0  # a key that its masks put this far below the others gets no weight
_NORMALIZED = Magnitude(spread=0.3, least=0.3, peak=1)


def _as_added(mask: Added | Filled, shape: Shape) -> Node:
    if isinstance(mask, Filled):
        sides = [ops.const(x, "float32") for x in (mask.value, 0)]
        added = ops.elementwise(
            "where", mask.condition, *(sides if mask.where_true else sides[::-1])
        )
    else:
        added = ops.cast(mask.mask, "float32")
    if mask.frame != shape:
        added = ops.reshape(ops.broadcast(added, mask.frame), shape)
    return ops.with_rank(shrink(added), len(shape))


def _seen_keys(masks: tuple[Added | Filled, ...], shape: Shape) -> Node:
    """As a column. Padding may hold anything, so it must not set c or s."""
    total = functools.reduce(ops.add, (_as_added(mask, shape) for mask in masks))
    best = ops.swap_last(ops.reduce("max", total, [-2]))
    bar = ops.subtract(ops.reduce("max", best, [-2]), _HIDDEN)
    return ops.elementwise("less_equal", bar, best)


def normalize_values(graph: Graph) -> None:
    @rule(Op("matmul", Op("softmax", "x", named="weights"), "v"))
    def normalized(product: Node, x: Node, weights: Node, v: Node) -> Node | None:
        is_average = weights.attrs["axis"] == weights.rank - 1 and v.rank == weights.rank
        if not is_average or v.dtype != "float32" or 0 in v.shape:
            return None
        # With unbounded queries or keys it stays in fp32 anyway.
        if magnitude(x).unrounded or not magnitude(v).unrounded or magnitude(v).filtered:
            return None
        if not (scores := find_scores(graph, x)) or v.shape[:-2] != weights.shape[:-2]:
            return None
        seen = _seen_keys(scores.masks, weights.shape) if scores.masks else None

        def extreme(op: str, neutral: float) -> Node:
            return ops.reduce(op, ops.elementwise("where", seen, v, neutral) if seen else v, [-2])

        larger = functools.partial(ops.elementwise, "maximum")
        low, high = extreme("min", _LARGEST), extreme("max", -_LARGEST)
        centre = ops.elementwise("minimum", larger(low, 0.0), high)
        size = larger(ops.subtract(high, centre), ops.subtract(centre, low))
        size = ops.elementwise("where", ops.elementwise("less", 0.0, size), size, 1.0)
        unit = ops.divide(ops.subtract(v, centre), size)
        unit.magnitude = _NORMALIZED
        return ops.add(ops.multiply(ops.matmul(weights, unit), size), centre)

    for product in graph.find("matmul"):
        with contextlib.suppress(UnfusableError):
            if replacement := normalized(product):
                graph.replace(product, replacement)
