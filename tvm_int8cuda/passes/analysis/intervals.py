"""The least and the greatest value that a tensor can have, or that some of its elements can."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...graph.ir import Node
from ...graph.reference import compute
from ...problems.elementwise import ELEMENTWISE, Interval, extremes
from ...support import dims
from ...support.dims import Dim, Shape

_DEEPEST = 64  # operators; beyond that only the type tells
_MONOTONIC = ("less", "less_equal", "logical_and", "logical_or", "logical_not", "dequantize")
_PICKING = ("slice", "take", "max", "min", "mean", "max_pool")


class Digit(NamedTuple):
    """Of the elements in question: their place in memory // stride % extent is the index `name`."""

    name: str
    extent: Dim
    stride: Dim

    def within(self, shape: Shape) -> tuple[int, Dim] | None:
        """The axis that holds all of it, and its stride along that."""
        for axis, extent in enumerate(shape):
            step = dims.divide(self.stride, dims.product(shape[axis + 1 :]))
            if step is not None and dims.divide(extent, step * self.extent) is not None:
                return axis, step
        return None


Digits = tuple[Digit, ...]


def source_axis(node: Node, x: Node, axis: int) -> int | None:
    """The axis of the operand x that is read at the same index as this axis of the node."""
    if node.op == "transpose":
        return node.attrs["axes"][axis]
    if node.op in (*ELEMENTWISE, "broadcast"):
        axis -= node.rank - x.rank
        return axis if axis >= 0 and x.shape[axis] != 1 else None
    if node.op == "take" and axis >= node.attrs["axis"]:
        axis -= node.rank - x.rank
        return axis if axis > node.attrs["axis"] else None
    changed = node.attrs.get("axes") or [node.attrs.get("axis", axis)]
    return None if axis in changed else axis


def _in_operand(node: Node, x: Node, digits: Digits) -> Digits:
    if node.op == "reshape":
        return digits
    kept = []
    for digit in digits:
        found = digit.within(node.shape)
        if found and (axis := source_axis(node, x, found[0])) is not None:
            kept.append(digit._replace(stride=found[1] * dims.product(x.shape[axis + 1 :])))
    return tuple(kept)


def _hull(parts: Sequence[Interval | None]) -> Interval | None:
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    return min(low for low, _ in known), max(high for _, high in known)


def _of_values(values: np.ndarray) -> Interval | None:
    if values.dtype == object:
        return _hull([dims.bounds(dim) for dim in values.flat])
    if not values.size or np.isnan(values).any():
        return None
    return values.min().item(), values.max().item()


def _fitting(interval: Interval | None, dtype: str) -> Interval | None:
    """None if an integer may wrap around."""
    least, greatest = extremes(dtype)
    return interval if interval and least <= interval[0] and interval[1] <= greatest else None


def _arithmetic(node: Node, x: list[Interval]) -> Interval | None:
    """From the corners, in the node's own type: rounding keeps the order of values."""
    turns = (0,) if node.op == "cast" else ELEMENTWISE[node.op].turns
    if node.op in _MONOTONIC or (node.op == "quantize" and x[1][0] > 0):
        turns = ()
    if any(low != high for low, high in x):
        if node.op == "equal":
            return (False, False) if x[0][1] < x[1][0] or x[1][1] < x[0][0] else None
        # Between the corners may lie 0 times infinity, or a division by 0.
        has_pole = node.op == "divide" and x[1][0] <= 0 <= x[1][1]
        is_endless = (
            node.op in ("multiply", "dequantize") and not np.isfinite(np.array(x, "d")).all()
        )
        if turns is None or has_pole or is_endless:
            return None
    points = [
        np.array([low, high, *(at for at in turns or () if low < at < high)], each.dtype)
        for each, (low, high) in zip(node.inputs, x, strict=True)
    ]
    corners = np.meshgrid(*points)
    if "int" in node.dtype and node.op != "quantize":
        with np.errstate(all="ignore"):
            unwrapped = ELEMENTWISE[node.op].numpy(*(each.astype("float64") for each in corners))
        if not _fitting(_of_values(unwrapped), node.dtype):
            return None
    return _of_values(compute(node, corners, size=lambda _: 1))


def _of_type(node: Node) -> Interval | None:
    return None if "float" in node.dtype or not node.dtype else extremes(node.dtype)


class Intervals:
    """An answer of None means any value, NaN too.

    `given` tells what is known of an input's elements with some digits.
    """

    def __init__(self, given: Callable[[Node, Digits], Interval | None] | None = None) -> None:
        self._given, self._depth = given, 0
        self._found: dict[tuple[Node, Digits], Interval | None] = {}

    def of(self, node: Node, digits: Digits = ()) -> Interval | None:
        if (node, digits) not in self._found:
            self._depth += 1
            found = self._derived(node, digits) if self._depth < _DEEPEST else None
            self._depth -= 1
            self._found[node, digits] = found or _of_type(node)
        return self._found[node, digits]

    def of_operand(self, node: Node, x: Node, digits: Digits) -> Interval | None:
        """Of what those elements of the node read in x."""
        return self.of(x, _in_operand(node, x, digits))

    def peak(self, node: Node) -> float:
        """The largest magnitude."""
        return max(abs(float(end)) for end in self.of(node) or [np.inf])

    def _derived(self, node: Node, digits: Digits) -> Interval | None:
        def operand(x: Node) -> Interval | None:
            return self.of_operand(node, x, digits)

        if node.op == "const":
            return _of_values(node.value)
        if node.op == "input":
            return self._given and self._given(node, digits)
        if node.op == "arange":
            return 0, dims.largest(node.size)
        if node.op in ("reshape", "transpose", "broadcast", *_PICKING):
            is_empty = node.op in _PICKING and dims.may_be_zero(node.inputs[0].size)
            return None if is_empty else operand(node.inputs[0])
        if node.op == "concat":
            return _hull([operand(x) for x in node.inputs])
        if node.op == "pad":
            return _hull([self.of(node.inputs[0]), (node.attrs["value"],) * 2])
        if node.op in ("sum", "cumsum") and (each := operand(node.inputs[0])):
            axes = node.attrs["axes"] if node.op == "sum" else [node.attrs["axis"]]
            count = dims.largest(dims.product(node.inputs[0].shape[axis] for axis in axes))
            return _fitting((min(each[0], 0) * count, max(each[1], 0) * count), node.dtype)
        if node.op == "where":
            low, high = operand(node.inputs[0]) or (False, True)
            taken = [
                x for x, is_taken in zip(node.inputs[1:], (high, not low), strict=True) if is_taken
            ]
            return _hull([operand(x) for x in taken])
        if node.op not in ELEMENTWISE:
            return None
        x = [interval for each in node.inputs if (interval := operand(each))]
        if len(x) < len(node.inputs):
            return None
        is_wave = node.op in ("sin", "cos") and np.isfinite(x[0]).all()
        return ELEMENTWISE[node.op].limits if is_wave else _arithmetic(node, x)
