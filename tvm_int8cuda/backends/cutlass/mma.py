"""Configs, guards and the choice among them for gemm_mma.cuh."""

from dataclasses import dataclass

from ...problems import Product
from ...problems.rows import GROUP
from ...support import dims
from ...support.gpu import Gpu
from ..base import Config, Kernel, alignment, ceil_div, workspace_bytes
from ..source import product_struct
from .shared import as_convolution, element_types, epilogue_instructions, store_layout

DEPTH = 64  # bytes of K in a stage

# (tile_m, tile_n, warps_m, warps_n)
_TILES = (
    (128, 256, 2, 4), (256, 128, 4, 2), (128, 128, 2, 2), (128, 128, 4, 2), (256, 64, 4, 1),
    (128, 64, 4, 1), (64, 128, 2, 2), (64, 64, 2, 2), (64, 32, 4, 1), (32, 64, 2, 2), (32, 32, 2, 2),
)  # fmt: skip
_GROUP_TILES = ((128, 128, 4, 1), (64, 128, 4, 1), (32, 128, 2, 1))  # for out_scales


@dataclass(frozen=True)
class Mma(Config):
    kind = "mma"

    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    stages: int
    alignment: int  # bytes that one load fetches
    padded_channels: int = 0  # first widen a convolution's channels to this many

    @property
    def shared_bytes(self) -> int:
        return (
            self.stages * (self.tile_m + self.tile_n) * DEPTH
            + 16 * self.tile_n
            + 8 * self.tile_m
            + 64
        )


def refusal(problem: Product, c: Mma, gpu: Gpu) -> str | None:
    conv = as_convolution(problem)
    row = c.padded_channels or (conv.channels if conv else problem.extents[3])
    sides, warps = (16, 32, 64, 128, 256), (1, 2, 4)
    if reason := c.outside(tile_m=sides, tile_n=sides, warps_m=warps, warps_n=warps):
        return reason
    if c.tile_m * c.tile_n > 4096 * c.warps_m * c.warps_n or c.warps_m * c.warps_n > 8:
        return "the accumulators do not fit the registers"
    if problem.epilogue.group_scales and c.tile_m * c.tile_n > 2048 * c.warps_m * c.warps_n:
        return "two sets of accumulators do not fit the registers"
    if problem.epilogue.out_scales and c.tile_n // c.warps_n % GROUP:
        return f"a warp must hold whole groups of {GROUP} columns"
    if c.alignment not in (1, 4, 8, 16) or alignment(row) < c.alignment:
        return f"rows of {row} bytes cannot be loaded {c.alignment} at a time"
    if c.alignment == 1 and max(c.tile_m, c.tile_n) > 128:
        return "no tile side may exceed 128 at alignment 1"
    if c.padded_channels and not (
        conv and conv.channels < c.padded_channels == ceil_div(conv.channels, 4) * 4
    ):
        return "there are no channels to pad"
    if c.tile_m % (16 * c.warps_m) or c.tile_n % (16 * c.warps_n):
        return "a warp's share of the tile is not made of 16 x 16 fragments"
    if c.stages < 2:
        return "the pipeline needs two stages"
    if c.shared_bytes > gpu.shared_bytes:
        return f"{c.shared_bytes} bytes of shared memory do not fit"
    return None


def _depth(problem: Product, c: Mma) -> int:
    conv, k = as_convolution(problem), dims.largest(problem.extents[3])
    return k // conv.channels * c.padded_channels if conv and c.padded_channels else k


def estimate(problem: Product, c: Mma, gpu: Gpu) -> float:
    """Cycles, roughly."""
    batch, m, n, _ = map(dims.largest, problem.extents)
    rounds = ceil_div(batch * ceil_div(m, c.tile_m) * ceil_div(n, c.tile_n), gpu.sm_count)
    area, sides = c.tile_m * c.tile_n, c.tile_m + c.tile_n
    fragments = (c.tile_m * c.warps_n + c.tile_n * c.warps_m) * DEPTH / 128
    step = max(area * DEPTH / 2048, fragments) + sides * DEPTH / c.alignment / 8
    step *= 1 + 0.3 * (
        area // (c.warps_m * c.warps_n) > 2048 and c.alignment < 16
    )  # few warps to hide loads
    step *= 2 if c.alignment == 1 else 1
    finish = area * epilogue_instructions(problem) / 100
    return rounds * (ceil_div(_depth(problem, c), DEPTH) * step + finish + 200) + 3000 * bool(
        c.padded_channels
    )


def configs(problem: Product, gpu: Gpu, typical: Product) -> list[Mma]:
    conv = as_convolution(problem)
    natural = alignment(conv.channels if conv else problem.extents[3])
    layouts = [(1 if natural < 4 else natural, 0)]
    if conv and natural < 4:
        padded = ceil_div(conv.channels, 4) * 4
        layouts.append((alignment(padded), padded))
    # Turing has no asynchronous copies, so deeper pipelines buy nothing there.
    stages = 2 if gpu.arch < 80 else 4
    tiles = _GROUP_TILES if problem.epilogue.out_scales else _TILES
    drawn = (Mma(*tile, stages, *layout) for tile in tiles for layout in layouts)
    legal = [c for c in drawn if refusal(problem, c, gpu) is None]
    return sorted(legal, key=lambda c: estimate(typical, c, gpu))


def kernel(problem: Product, c: Mma) -> Kernel:
    conv = as_convolution(problem)
    values = {
        "TileM": c.tile_m,
        "TileN": c.tile_n,
        "WarpsM": c.warps_m,
        "WarpsN": c.warps_n,
        "Stages": c.stages,
        "Alignment": c.alignment,
        "Convolution": conv is not None,
        "PaddedChannels": c.padded_channels,
        **store_layout(problem, c.tile_n // c.warps_n, whole_groups=False),
    }
    shapes = problem.operand_shapes if c.padded_channels else ()
    workspace = workspace_bytes(dims.product(shape[:-1]) * c.padded_channels for shape in shapes)
    return Kernel(
        problem,
        "cutlass/gemm_mma.cuh",
        "gemm_mma<Config>",
        product_struct(problem.epilogue, element_types(problem), values),
        workspace,
        prepares=bool(workspace),
    )
