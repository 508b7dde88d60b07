"""Converters for GridSample and RoiAlign, which read images between their pixels."""

import functools
import itertools
from typing import NamedTuple

from ...graph import ops
from ...graph.ir import Node
from ...graph.kernels import base
from ...graph.ops import add, elementwise, multiply, subtract
from ...support import dims
from ...support.dims import Dim
from ..operator import Operator, converts
from .scatter import checked

_CUBIC = -0.75  # the kernel's slope at 1, which ONNX fixes


class _Tap(NamedTuple):
    pixel: Node  # always inside the image
    weight: Node


def _clamped(at: Node, last: Node) -> Node:
    """NaN becomes 0, so that it is an index too."""
    return elementwise("where", elementwise("less", 0, at), elementwise("minimum", at, last), 0)


def _reflected(at: Node, last: Node, margin: float) -> Node:
    """Folded into the range from -margin to last + margin."""
    period = elementwise("maximum", multiply(add(last, 2 * margin), 2), 1)
    at = add(at, margin)
    at = subtract(at, multiply(elementwise("floor", ops.divide(at, period)), period))
    return subtract(elementwise("minimum", at, subtract(period, at)), margin)


def _cubic_weights(t: Node) -> list[Node]:
    def near(x: Node) -> Node:
        return add(multiply(subtract(multiply(x, _CUBIC + 2), _CUBIC + 3), multiply(x, x)), 1)

    def far(x: Node) -> Node:
        return multiply(multiply(x, _CUBIC), multiply(subtract(x, 1), subtract(x, 1)))

    rest = subtract(1, t)
    return [far(t), near(t), near(rest), far(rest)]


def _taps(op: Operator, position: Node, extent: Dim) -> list[_Tap]:
    """Along one axis, for positions that go from -1 to 1 over the image."""
    mode = op.attribute("mode", "linear").removeprefix("bi")
    padding, aligned = op.attribute("padding_mode", "zeros"), op.attribute("align_corners")
    ops.require(mode in ("nearest", "linear", "cubic"), f"mode={mode!r} is not supported")
    ops.require(padding in ("zeros", "border", "reflection"), f"{padding!r} is no padding_mode")
    last, size = (ops.sizes(each, position.dtype) for each in (extent - 1, extent))
    at = multiply(add(position, 1), multiply(last if aligned else size, 0.5))
    at = at if aligned else subtract(at, 0.5)
    low = elementwise("round" if mode == "nearest" else "floor", at)
    part = subtract(at, low)
    weights = {0: ops.const(1, position.dtype)}
    if mode == "linear":
        weights = {0: subtract(1, part), 1: part}
    elif mode == "cubic":
        weights = dict(enumerate(_cubic_weights(part), -1))
    taps = []
    for step, weight in weights.items():
        pixel = add(low, step)
        if padding == "reflection":
            pixel = _reflected(pixel, last, 0 if aligned else 0.5)
        inside = _clamped(pixel, last)
        if padding == "zeros":
            weight = multiply(weight, ops.cast(elementwise("equal", inside, pixel), weight.dtype))
        taps.append(_Tap(ops.cast(inside, "int32"), weight))
    return taps


def _in_pyramid(x: Node) -> tuple[Node, Dim]:
    """Images as [batch, pixels, heads, channels], and the pixel at which they start.

    Deformable attention cuts a level out of such a tensor, and makes an image of each head.
    """
    maps, channels, height, width = x.shape
    turned = base(x)
    if turned.op == "transpose" and turned.attrs["axes"] == (0, 2, 1):
        images, pixels, depth = turned.inputs[0].shape
        level, heads = base(turned.inputs[0]), dims.divide(depth, channels)
        if pixels == height * width and heads is not None:
            is_cut = level.op == "slice" and (level.attrs["axis"], level.attrs["step"]) == (1, 1)
            if is_cut and level.shape[:2] == (images, pixels):
                whole = ops.reshape(level.inputs[0], (images, -1, heads, channels))
                return whole, level.attrs["start"]
            return ops.reshape(level, (images, pixels, heads, channels)), 0
    return ops.reshape(ops.to_nhwc(x), (maps, height * width, 1, channels)), 0


def _bilinear(op: Operator) -> Node | None:
    """The usual kind, which has a kernel of its own."""
    x, grid, padding = op[0], op[1], op.attribute("padding_mode", "zeros")
    is_usual = op.attribute("mode", "linear") in ("linear", "bilinear") and x.rank == 4
    if not is_usual or padding not in ("zeros", "border") or x.dtype == "float64":
        return None
    table, start = _in_pyramid(x)
    if op.counts.among([start, *x.shape[1:], *grid.shape[1:], *table.shape[1:]]):
        return None
    (images, _, heads, channels), points = table.shape, grid.shape[1] * grid.shape[2]
    operands = table, ops.reshape(grid, (images, heads, points, 2))
    sampled = ops.make(
        "sample_grid",
        [ops.cast(each, "float32") for each in operands],
        (images, heads, channels, points),
        "float32",
        start=start,
        height=x.shape[2],
        width=x.shape[3],
        aligned=bool(op.attribute("align_corners")),
        border=padding == "border",
    )
    return ops.cast(ops.reshape(sampled, (*x.shape[:2], *grid.shape[1:3])), x.dtype)


@converts("GridSample")
def _grid_sample(op: Operator) -> Node:
    """The rarer kinds are a weighted sum of lookups, which generated kernels then fuse."""
    x, grid = op[0], op[1]
    ops.require("float" in x.dtype, f"it cannot interpolate {x.dtype}")
    misfit = f"the grid {grid.shape} does not fit the images {x.shape}"
    ops.require(x.rank == grid.rank > 2 and grid.shape[-1] == x.rank - 2, misfit)
    ops.require_equal((x.shape[0], grid.shape[0]), misfit)
    if sampled := _bilinear(op):
        return sampled
    wide = "float64" if x.dtype == "float64" else "float32"
    images, channels, *extents = x.shape
    points = dims.product(grid.shape[1:-1])
    grid = ops.cast(ops.reshape(grid, (images, points, len(extents))), wide)
    table = ops.reshape(ops.transpose(x, (0, *range(2, x.rank), 1)), (-1, channels))
    by_axis = [
        _taps(op, ops.slice_(grid, 2, len(extents) - 1 - axis, 1), extent)
        for axis, extent in enumerate(extents)
    ]
    terms = []
    for taps in itertools.product(*by_axis):
        row = ops.reshape(ops.cast(ops.arange(images), "int32"), (images, 1, 1))
        for tap, extent in zip(taps, extents, strict=True):
            row = add(multiply(row, ops.sizes(extent, "int32")), tap.pixel)
        weight = functools.reduce(multiply, (tap.weight for tap in taps))
        read = ops.cast(ops.take(table, ops.reshape(row, (images, points)), 0), wide)
        # A pixel that only stands in for the padding must not show, even if it is infinite.
        read = elementwise("where", elementwise("equal", weight, 0), 0, read)
        terms.append(multiply(read, weight))
    total = ops.cast(functools.reduce(add, terms), x.dtype)
    return ops.reshape(ops.swap_last(total), (images, channels, *op[1].shape[1:-1]))


@converts("RoiAlign")
def _roi_align(op: Operator) -> Node:
    x, regions, owners = op[0], op[1], op[2]
    ops.require(x.rank == 4 and x.dtype in ("float16", "float32"), f"it cannot pool {x}")
    misfit = f"the regions {regions.shape} do not fit their indices {owners.shape}"
    ops.require(regions.shape[1:] == (4,) and owners.rank == 1, misfit)
    ops.require_equal((regions.shape[0], owners.size), misfit)
    mode, samples = op.attribute("mode", "avg"), op.attribute("sampling_ratio", 0)
    ops.require(mode in ("avg", "max"), f"mode={mode!r} is not supported")
    bins = op.attribute("output_height", 1), op.attribute("output_width", 1)
    ops.require(min(bins) > 0 and 0 <= samples <= 1024, "its sizes or sampling_ratio make no sense")
    usual = "half_pixel" if op.opset >= 16 else "output_half_pixel"
    shifts = op.attribute("coordinate_transformation_mode", usual) == "half_pixel"
    regions = multiply(ops.cast(regions, "float32"), op.attribute("spatial_scale", 1.0))
    pooled = ops.make(
        "roi_align",
        [
            ops.cast(ops.to_nhwc(x), "float32"),
            subtract(regions, 0.5) if shifts else regions,
            checked(owners, x.shape[0]),
        ],
        (owners.size, *bins, x.shape[1]),
        "float32",
        samples=samples,
        takes_max=mode == "max",
        widens=not shifts,
    )
    return ops.to_nchw(ops.cast(pooled, x.dtype))
