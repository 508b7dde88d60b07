"""Configs and guards for conv_direct.cuh."""

from dataclasses import dataclass

from ...problems import Conv2d, Product
from ...support.dims import largest
from ...support.gpu import Gpu
from ..base import Config, Kernel, ceil_div, workspace_bytes
from ..gemm.shared import as_convolution, element_types, store_layout
from ..source import product_struct

MOST_TAPS = 64  # a lane holds all of its pixels at once
MOST_FILTERS = 512  # each tile of filters reads the image again


@dataclass(frozen=True)
class Direct(Config):
    kind = "direct"

    tile_n: int
    fragments: int  # of 16 output pixels, that a warp takes at a time
    warps: int
    occupancy: int


def refusal(problem: Product, c: Direct, gpu: Gpu) -> str | None:
    conv = as_convolution(problem)
    if problem.is_float:
        return "it multiplies bytes only"
    if not conv or conv.channels > 4 or conv.filters > MOST_FILTERS or conv.window.taps > MOST_TAPS:
        return f"it is for up to 4 channels, {MOST_FILTERS} filters and {MOST_TAPS} taps"
    if type(conv) is not Conv2d:
        return "it reads one whole image"
    return c.outside(tile_n=(16, 32, 64), fragments=(1, 2), warps=(4, 8), occupancy=(1, 2))


def configs(problem: Product, gpu: Gpu, typical: Product) -> list[Direct]:
    filters = largest(problem.extents[2])
    tile_n = 64 if filters > 32 else 32 if filters > 16 else 16
    small, large = Direct(tile_n, 1, 8, 2), Direct(tile_n, 2, 8, 1)
    if refusal(problem, small, gpu):
        return []
    # Two fragments share their loads of the filters, but leave a small image too few blocks.
    fills_gpu = largest(typical.extents[1]) >= 16 * 2 * 8 * gpu.sm_count
    return [large, small] if fills_gpu else [small, large]


def kernel(problem: Product, c: Direct) -> Kernel:
    conv = as_convolution(problem)
    assert conv
    stages_image = conv.channels < 4 or any(conv.window.padding)
    values = {
        "StagesImage": stages_image,
        "TileN": c.tile_n,
        "Fragments": c.fragments,
        "Warps": c.warps,
        "Occupancy": c.occupancy,
        "KTiles": ceil_div(conv.window.taps, 8),
        "ConstantB": conv.constant_b,
        **store_layout(conv, c.tile_n, whole_groups=False),
    }
    return Kernel(
        problem,
        "conv/conv_direct.cuh",
        "conv_direct<Config>",
        product_struct(problem.epilogue, element_types(problem), values),
        workspace_bytes([4 * conv.padded_pixels]) if stages_image else 0,
        prepares=stages_image,
    )
