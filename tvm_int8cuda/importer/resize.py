"""Converters for Resize and Upsample, as lookups along each axis and weighted sums of them.

Positions and weights are computed by the graph's operators, which fold unless a size is free.
"""

import functools
import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..support import dims
from ..support.dims import Dim
from .arithmetic import clip
from .operator import Operator, converts

Taps = list[tuple[Node, Node]]  # vectors of indices, and of their weights


def _real(size: Dim) -> Node:
    return ops.sizes(size, "float32")


@dataclass(frozen=True)
class Axis:
    extent: Dim
    length: Dim  # of the result
    scale: float | None  # None if it follows from free sizes
    region: tuple[float, float] = (0, 1)
    by_sizes: bool = False  # the scale is exactly length / extent, which a float may not hold

    @property
    def ratio(self) -> Node:
        if self.scale is None:
            return ops.divide(_real(self.length), _real(self.extent))
        return ops.const(self.scale, "float32")


def _scaled_length(extent: Dim, scale: float) -> Dim:
    ops.require(0 < scale < np.inf, f"it has a scale of {scale}")
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    exact = Fraction(scale)
    ops.require_size(exact.denominator <= 1024, f"a free size cannot be scaled by {scale}")
    return dims.quotient(extent * exact.numerator, exact.denominator)


def _ratio(extent: Dim, length: Dim) -> float | None:
    top, bottom = dims.largest(length), dims.largest(extent)
    return top / bottom if length * bottom == extent * top else None


def _axes(op: Operator) -> dict[int, Axis]:
    """Those that change."""
    x, is_old = op[0], op.opset < 11 or op.proto.op_type == "Upsample"
    numbers = [ops.axis_of(x, axis) for axis in op.attribute("axes", range(x.rank))]
    extents, sizes = [x.shape[axis] for axis in numbers], op.numbers(3)
    scales = op.numbers(1 if is_old else 2, "scales") if not sizes else None
    ops.require(
        len(sizes or scales or ()) == len(numbers), "it needs a scale or size for each axis"
    )
    by_sizes = False
    if scales:
        sizes = list(map(_scaled_length, extents, scales))
    elif (policy := op.attribute("keep_aspect_ratio_policy", "stretch")) == "stretch":
        scales, by_sizes = list(map(_ratio, extents, sizes)), True
    else:
        ops.require_size(not dims.symbols([*extents, *sizes]), f"{policy} needs fixed sizes")
        pick = min if policy == "not_larger" else max
        scale = pick(s / dims.largest(e) for s, e in zip(sizes, extents, strict=True))
        scales = [scale] * len(sizes)
        sizes = [int(scales[0] * dims.largest(extent) + 0.5) for extent in extents]
    crops = op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi = op.numbers(1) if crops else [0] * len(numbers) + [1] * len(numbers)
    ops.require(len(roi or ()) == 2 * len(numbers), "its roi does not fit its axes")
    regions = zip(roi[: len(numbers)], roi[len(numbers) :], strict=True)
    axes = map(functools.partial(Axis, by_sizes=by_sizes), extents, sizes, scales, regions)
    every = zip(numbers, axes, strict=True)
    return {n: x for n, x in every if (x.length, x.scale, x.region) != (x.extent, 1, (0, 1))}


def _positions(mode: str, axis: Axis) -> Node:
    """Where in the input each output lies."""
    at, last = ops.cast(ops.arange(axis.length), "float32"), _real(axis.extent - 1)
    if mode == "asymmetric":
        return ops.divide(at, axis.ratio)
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = axis.region
        if mode == "tf_crop_and_resize" and axis.length == 1:
            return ops.add(at, ops.multiply(last, (start + end) / 2))
        travelled = ops.multiply(ops.multiply(at, end - start), last)
        gaps = _real(dims.maximum(axis.length - 1, 1))
        return ops.add(ops.divide(travelled, gaps), ops.multiply(last, start))
    centres = ops.divide(ops.add(at, 0.5), axis.ratio)
    if mode == "tf_half_pixel_for_nn":
        return centres
    centres = ops.subtract(centres, 0.5)
    if mode == "pytorch_half_pixel":
        return ops.multiply(centres, _real(dims.minimum(axis.length - 1, 1)))
    if mode == "half_pixel_symmetric":
        spare = ops.subtract(_real(axis.extent), ops.divide(_real(axis.length), axis.ratio))
        return ops.add(centres, ops.multiply(spare, 0.5))
    ops.require(mode == "half_pixel", f"coordinate_transformation_mode={mode!r} is not supported")
    return centres


def _index(position: Node, axis: Axis) -> Node:
    return ops.cast(clip(position, 0, _real(axis.extent - 1)), "int32")


def _exact_positions(mode: str, axis: Axis) -> tuple[Dim, Dim, Dim] | None:
    """(step, start, parts), if output i lies at exactly (i * step + start) / parts."""
    extent, length = axis.extent, axis.length
    if mode == "align_corners":
        return extent - 1, 0, dims.maximum(length - 1, 1)
    if not axis.by_sizes or mode == "tf_crop_and_resize":
        return None
    starts = {"asymmetric": 0, "tf_half_pixel_for_nn": extent}
    starts["pytorch_half_pixel"] = (extent - length) * dims.minimum(length - 1, 1)
    return 2 * extent, starts.get(mode, extent - length), 2 * length


def _nearest(rounding: str, mode: str, axis: Axis) -> Node:
    """In integers where it can be: a rounded scale would move a tie to one side."""
    ways = {
        "floor": ("floor", 0),
        "ceil": ("ceil", 0),
        "round_prefer_floor": ("ceil", -1),
        "round_prefer_ceil": ("floor", 1),
    }
    ops.require(rounding in ways, f"nearest_mode={rounding!r} is not supported")
    name, halves = ways[rounding]
    if not (exact := _exact_positions(mode, axis)):
        return _index(ops.elementwise(name, ops.add(_positions(mode, axis), halves / 2)), axis)
    step, start, parts = exact
    first = 2 * start + halves * parts + (2 * parts - 1 if name == "ceil" else 0)
    tops = ops.add(ops.multiply(ops.arange(axis.length), ops.sizes(2 * step)), ops.sizes(first))
    return ops.cast(
        clip(ops.divide(tops, ops.sizes(2 * parts)), 0, ops.sizes(axis.extent - 1)), "int32"
    )


def _pick(x: Node, number: int, axis: Axis, rounding: str, mode: str) -> Node:
    """Whole repeats are a broadcast, which needs no indices."""
    if axis.scale and axis.scale % 1 == 0 and axis.region == (0, 1):
        times = int(axis.scale)
        top = replace(axis, extent=dims.largest(axis.extent), length=dims.largest(axis.length))
        picked = _nearest(rounding, mode, top).value
        periodic = top == axis or mode not in ("align_corners", "tf_crop_and_resize")
        if periodic and np.array_equal(picked, np.arange(len(picked)) // times):
            spread = ops.reshape(x, ops.resized(x.shape, number, axis.extent, 1))
            copies = ops.broadcast(spread, ops.resized(x.shape, number, axis.extent, times))
            return ops.reshape(copies, ops.resized(x.shape, number, axis.length))
    return ops.take(x, _nearest(rounding, mode, axis), number)


def _polynomial(x: Node, *coefficients: float) -> Node:
    total = ops.const(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = ops.add(ops.multiply(total, x), coefficient)
    return total


def _weight(op: Operator, distance: Node) -> Node:
    if op.attribute("mode") != "cubic":
        return clip(ops.subtract(1, distance), 0, None)
    a = op.attribute("cubic_coeff_a", -0.75)
    near = _polynomial(distance, a + 2, -(a + 3), 0, 1)
    far = _polynomial(clip(distance, None, 2), a, -5 * a, 8 * a, -4 * a)
    return ops.elementwise("where", ops.elementwise("less_equal", distance, 1), near, far)


def _taps(op: Operator, position: Node, axis: Axis) -> Taps:
    squeeze = 1.0
    if op.attribute("antialias"):
        ops.require_size(axis.scale, "antialias needs a fixed scale")
        squeeze = min(axis.scale or 1, 1)
    reach = math.ceil((2 if op.attribute("mode") == "cubic" else 1) / squeeze)
    taps = []
    for offset in range(1 - reach, reach + 1):
        at = ops.add(ops.elementwise("floor", position), offset)
        index = _index(at, axis)
        distance = ops.elementwise("abs", ops.subtract(at, position))
        weight = _weight(op, ops.multiply(distance, squeeze))
        if op.attribute("exclude_outside"):
            inside = ops.elementwise("equal", at, ops.cast(index, "float32"))
            weight = ops.elementwise("where", inside, weight, 0)
        taps.append((index, weight))
    if squeeze == 1 and not op.attribute("exclude_outside"):
        return taps
    total = functools.reduce(ops.add, (weight for _, weight in taps))
    return [(index, ops.divide(weight, total)) for index, weight in taps]


def _blend(x: Node, taps: list[tuple[int, Taps]]) -> Node:
    """Every lookup reads x itself, so no half-resized tensor need be stored."""
    if not taps:
        return ops.cast(x, x.dtype if x.dtype == "float64" else "float32")
    (number, here), *rest = taps
    terms = []
    for index, weight in here:
        picked = _blend(ops.take(x, index, number), rest)
        terms.append(ops.multiply(picked, ops.along(ops.cast(weight, picked.dtype), number, x)))
    return functools.reduce(ops.add, terms)


def _resized(op: Operator, x: Node, axes: dict[int, Axis]) -> Node:
    is_old, kind = op.opset < 11 or op.proto.op_type == "Upsample", op.attribute("mode", "nearest")
    mode = "asymmetric" if is_old else op.attribute("coordinate_transformation_mode", "half_pixel")
    positions = {number: _positions(mode, axis) for number, axis in axes.items()}
    if kind == "nearest":
        for number, axis in axes.items():
            old_way = "floor" if (axis.scale or 1) >= 1 else "ceil"
            rounding = old_way if is_old else op.attribute("nearest_mode", "round_prefer_floor")
            x = _pick(x, number, axis, rounding, mode)
    else:
        ops.require(kind in ("linear", "bilinear", "cubic"), f"mode={kind!r} is not supported")
        ops.require("float" in x.dtype, f"{kind} resizing of {x.dtype} is not supported")
        taps = [(number, _taps(op, positions[number], axis)) for number, axis in axes.items()]
        at_once = math.prod(len(each) for _, each in taps) <= 4
        stages = [taps] if at_once else [[each] for each in taps]
        x = ops.cast(functools.reduce(_blend, stages, x), x.dtype)
    for number, axis in axes.items() if mode == "tf_crop_and_resize" else ():
        position = positions[number]
        inside = ops.elementwise("equal", position, clip(position, 0, _real(axis.extent - 1)))
        outside = op.attribute("extrapolation_value", 0.0)
        x = ops.elementwise("where", ops.along(inside, number, x), x, outside)
    return x


@converts("Resize", "Upsample")
def _resize(op: Operator) -> Node:
    x, axes = op[0], _axes(op)
    if (known := ops.known_value(x)) is not None:  # such as a table of positions
        return _resized(op, ops.const(known), axes)
    if x.rank != 4 or 1 in axes:
        return _resized(op, x, axes)
    moved = {max(number - 1, 0): axis for number, axis in axes.items()}
    return ops.to_nchw(_resized(op, ops.to_nhwc(x), moved))
