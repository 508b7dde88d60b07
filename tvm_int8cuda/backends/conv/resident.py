"""Configs, guards and the choice among them for conv_resident.cuh."""

import itertools
from dataclasses import dataclass

from ...problems import Conv2d, GroupedConv2d, Product
from ...support.dims import largest
from ...support.gpu import Gpu
from ..base import Config, Kernel, ceil_div
from ..gemm.shared import (
    COLUMN_BYTES,
    element_types,
    epilogue_instructions,
    part_alignment,
    parts_of,
    parts_type,
    shared_budget,
    store_layout,
)
from ..source import product_struct

MOST_TAPS = 25  # they are unrolled
# (chunk, fragments, warps, occupancy)
_SHAPES = (
    (64, 2, 8, 2), (32, 4, 8, 2), (16, 4, 8, 2), (32, 2, 8, 2), (32, 2, 8, 3), (64, 4, 8, 1),
    (32, 4, 12, 1), (64, 2, 16, 1), (64, 2, 8, 1), (32, 2, 8, 1), (64, 1, 8, 2), (32, 1, 8, 2),
    (16, 1, 8, 2),
)  # fmt: skip


@dataclass(frozen=True)
class Resident(Config):
    kind = "resident"

    tile_n: int  # filters that a block holds
    chunk: int  # of those, how many a warp multiplies at a time
    fragments: int  # of 16 output pixels, that a warp takes at a time
    warps: int
    stages: int  # tiles of pixels that a warp holds
    occupancy: int  # blocks on an SM


def _channels(conv: Conv2d) -> int:
    """The channels that one filter reads."""
    return sum(part.channels for part in parts_of(conv))


def _group_filters(conv: Conv2d) -> int:
    return conv.filters // conv.groups if isinstance(conv, GroupedConv2d) else 0


def _is_flat(conv: Conv2d) -> bool:
    return conv.window.taps == 1 and not any(conv.window.padding)


def _tile_pixels(conv: Conv2d, c: Resident) -> int:
    (rows, columns), stride = conv.window.size, conv.window.stride[0]
    return ((2 * c.fragments - 1) * stride + rows) * ceil_div(7 * stride + columns, stride) * stride


def shared_bytes(conv: Conv2d, c: Resident) -> int:
    depth = ceil_div(_channels(conv), 32) * 32
    pixels = c.warps * c.stages * _tile_pixels(conv, c) * (depth + 16)
    return pixels + c.tile_n * (conv.window.taps * depth + 16 + COLUMN_BYTES) + 8 * c.warps + 16


def _problem_refusal(conv: Product) -> str | None:
    if not isinstance(conv, Conv2d) or not conv.constant_b or conv.b_dtype != "int8":
        return "it is for convolutions with constant int8 filters"
    w, e = conv.window, conv.epilogue
    if e.gate or e.row_scales or e.group_scales or e.out_scales or e.ragged:
        return "it has no gates, and no scales for rows"
    if w.taps > MOST_TAPS or w.dilation != (1, 1):
        return f"it is for up to {MOST_TAPS} taps, with no dilation"
    if w.stride[0] != w.stride[1] or w.stride[0] > min(w.size):
        return "it is for one stride in both directions, which skips no pixel"
    return "the channels are not a multiple of 4" if part_alignment(conv) < 4 else None


def refusal(problem: Product, c: Resident, gpu: Gpu) -> str | None:
    sizes = {"chunk": (16, 32, 64), "fragments": (1, 2, 4), "warps": (4, 8, 12, 16)}
    if reason := _problem_refusal(problem) or c.outside(
        **sizes, stages=(1, 2, 3, 4), occupancy=(1, 2, 3, 4)
    ):
        return reason
    assert isinstance(problem, Conv2d)
    if c.tile_n == 0 or c.tile_n % c.chunk or _group_filters(problem) % c.tile_n:
        return "a block's filters are not whole chunks of one group"
    if ceil_div(problem.filters, c.tile_n) > gpu.sm_count:
        return "there are more tiles of filters than SMs"
    if c.fragments * c.chunk // 2 + 48 > 2048 // (c.warps * c.occupancy):
        return "the accumulators do not fit the registers"
    if shared_bytes(problem, c) > shared_budget(gpu, c.occupancy):
        return f"{shared_bytes(problem, c)} bytes of shared memory do not fit"
    return None


def estimate(conv: Conv2d, c: Resident, gpu: Gpu) -> float:
    """Cycles, roughly."""
    height, width = map(largest, conv.window.output(conv.height, conv.width))
    tiles = largest(conv.images) * ceil_div(height, 2 * c.fragments) * ceil_div(width, 8)
    if _is_flat(conv):
        tiles = ceil_div(largest(conv.extents[1]), 16 * c.fragments)
    tiles_n, k_tiles = ceil_div(conv.filters, c.tile_n), ceil_div(_channels(conv), 32)
    chunks = ceil_div(conv.filters, c.chunk) / tiles_n
    # One warp's instructions for a tile. An mma occupies its tensor core for four cycles.
    products = conv.window.taps * k_tiles * c.fragments * c.chunk / 8
    fetches = (
        conv.window.taps * k_tiles * c.chunk / 16 + conv.window.size[1] * k_tiles * c.fragments
    )
    stores = c.fragments * c.chunk / 2 * (epilogue_instructions(conv) + 32 / c.chunk)
    copies = _tile_pixels(conv, c) * _channels(conv) / part_alignment(conv) / 4
    work = 100 + copies + chunks * (40 + max(4 * products, 16 * fetches) + stores)
    resident = c.warps * c.occupancy
    each_sm = ceil_div(tiles * tiles_n, gpu.sm_count)
    alone = ceil_div(each_sm, resident) * (2 * work + 1200 / c.stages)
    filters = c.tile_n * conv.window.taps * k_tiles * min(c.occupancy, ceil_div(each_sm, 4)) / 2
    return max(each_sm / 4 * work, alone) + 0.25 * alone + filters


def configs(problem: Product, gpu: Gpu, typical: Product) -> list[Resident]:
    if _problem_refusal(problem):
        return []
    assert isinstance(problem, Conv2d) and isinstance(typical, Conv2d)
    filters, legal = _group_filters(problem) or problem.filters, {}
    for (chunk, fragments, warps, occupancy), tiles_n in itertools.product(
        _SHAPES, (1, 2, 3, 4, 8, 16)
    ):
        tile_n = ceil_div(filters, chunk * tiles_n) * chunk
        for stages in (2, 1):
            c = Resident(tile_n, chunk, fragments, warps, stages, occupancy)
            if refusal(problem, c, gpu) is None:
                legal[c] = estimate(typical, c, gpu)
                break
    return sorted(legal, key=legal.__getitem__)


def is_preferred(problem: Product, gpu: Gpu) -> bool:
    """Whether it usually beats the kernels that stream the filters too."""
    if not isinstance(problem, Conv2d):
        return False
    channels, filters = _channels(problem), problem.filters
    wgmma_applies = gpu.has_wgmma and problem.pads_with_zero and not _group_filters(problem)
    if _is_flat(problem):
        fills_wgmma = wgmma_applies and channels == 128 and filters >= 256
        return (channels <= 160 and not fills_wgmma) or part_alignment(problem) < 16
    height = largest(problem.window.output(problem.height, problem.width)[0])
    if height < 4 or (wgmma_applies and channels >= 64 and filters >= 128):
        return False
    return channels <= 128 and max(part.channels for part in parts_of(problem)) <= 64


def kernel(problem: Product, c: Resident) -> Kernel:
    assert isinstance(problem, Conv2d)
    values = {
        "TileN": c.tile_n,
        "Chunk": c.chunk,
        "Fragments": c.fragments,
        "Warps": c.warps,
        "Stages": c.stages,
        "Occupancy": c.occupancy,
        "Rows": problem.window.size[0],
        "Columns": problem.window.size[1],
        "Stride": problem.window.stride[0],
        "Flat": _is_flat(problem),
        "CopyBytes": part_alignment(problem),
        "GroupFilters": _group_filters(problem),
        **store_layout(problem, c.chunk, whole_groups=False),
    }
    types = element_types(problem) | {"Parts": parts_type(problem)}
    return Kernel(
        problem,
        "conv/conv_resident.cuh",
        "conv_resident<Config, kSharedBytes>",
        product_struct(problem.epilogue, types, values),
        shared_bytes=shared_bytes(problem, c),
    )
