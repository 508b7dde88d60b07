"""Configs, guards and the choice among them for gemm_mma.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean

from ...problems import JoinedConv2d, Product
from ...problems.rows import GROUP
from ...support import dims
from ...support.gpu import Gpu
from ..base import Config, Kernel, alignment, ceil_div, workspace_bytes
from ..source import product_struct
from .shared import (
    as_convolution,
    element_types,
    epilogue_instructions,
    groups_of,
    mix_refusal,
    row_bytes,
    shared_budget,
    store_layout,
)

# (tile_m, tile_n, warps_m, warps_n)
_TILES = (
    (128, 256, 2, 4), (256, 128, 4, 2), (128, 192, 2, 4), (128, 128, 2, 2), (128, 128, 4, 2),
    (128, 96, 2, 2), (256, 64, 4, 1), (128, 64, 4, 1), (64, 128, 2, 2), (64, 64, 2, 2),
    (64, 32, 4, 1), (32, 64, 2, 2), (32, 32, 2, 2),
)  # fmt: skip
_GROUP_TILES = ((128, 128, 4, 1), (64, 128, 4, 1), (32, 128, 2, 1))  # for out_scales
_NARROW_TILES = ((128, 48, 4, 1), (128, 32, 4, 1), (128, 16, 4, 1))  # for grouped convolutions
_MIX_TILES = ((192, 128, 4, 2), (128, 192, 4, 2), (128, 96, 4, 1))  # warps hold whole blocks
_SIDES, _WARPS = (16, 32, 48, 64, 96, 128, 192, 256), (1, 2, 4)
_REGISTERS = 65536  # of an SM
_BOOKKEEPING = 48  # a thread's registers for addresses and counters, roughly


@dataclass(frozen=True)
class Mma(Config):
    kind = "mma"

    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    stages: int
    alignment: int  # bytes that one load fetches
    padded_channels: int = 0  # first widen a convolution's pixels to this many bytes
    depth: int = 64  # bytes of K in a stage
    occupancy: int = 1  # blocks that an SM's registers must hold

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def slice_registers(self) -> int:
        return (self.tile_m // self.warps_m + self.tile_n // self.warps_n) // 4

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.depth

    def shared_bytes(self, problem: Product) -> int:
        patches = 12 * self.tile_m if as_convolution(problem) else 0
        return self.stages * self.stage_bytes + patches + 16

    def accumulators(self, problem: Product) -> int:
        return self.tile_m * self.tile_n // self.threads * (1 + problem.epilogue.group_scales)

    def spare_registers(self, problem: Product) -> int:
        limit = min(_REGISTERS // (self.threads * self.occupancy), 255)
        return limit - self.accumulators(problem) - self.slice_registers - _BOOKKEEPING


def refusal(problem: Product, c: Mma, gpu: Gpu) -> str | None:
    conv, row = as_convolution(problem), row_bytes(problem)
    if reason := c.outside(tile_m=_SIDES, tile_n=_SIDES, warps_m=_WARPS, warps_n=_WARPS):
        return reason
    if reason := c.outside(depth=(64, 128), occupancy=(1, 2, 3, 4)):
        return reason
    if c.accumulators(problem) > 128 or c.threads > 256 or c.spare_registers(problem) < 0:
        return "the accumulators do not fit the registers"
    if problem.epilogue.out_scales and c.tile_n // c.warps_n % (
        GROUP * problem.epilogue.columns_per_output
    ):
        return f"a warp must hold whole groups of {GROUP} columns"
    if reason := mix_refusal(problem, c.tile_n // c.warps_n):
        return reason
    if isinstance(problem, JoinedConv2d):
        return "it reads one whole image"
    if (
        conv
        and (groups := groups_of(conv)) > 1
        and (c.padded_channels or conv.filters // groups % c.tile_n)
    ):
        return "a tile's filters are not all of one group, or its channels would be padded"
    if c.alignment not in (1, 4, 8, 16) or alignment(c.padded_channels or row) < c.alignment:
        return f"rows of {c.padded_channels or row} bytes cannot be loaded {c.alignment} at a time"
    if c.alignment == 1 and max(c.tile_m, c.tile_n) > 128:
        return "no tile side may exceed 128 at alignment 1"
    if c.padded_channels and not (conv and row != c.padded_channels == _padded(problem)):
        return "there are no channels to pad"
    if c.tile_m % (16 * c.warps_m) or c.tile_n % (16 * c.warps_n):
        return "a warp's share of the tile is not made of 16 x 16 fragments"
    if c.stages < 2:
        return "the pipeline needs two stages"
    if c.shared_bytes(problem) > shared_budget(gpu, c.occupancy):
        return f"{c.shared_bytes(problem)} bytes of shared memory do not fit"
    return None


def _padded(problem: Product) -> int:
    return ceil_div(dims.largest(row_bytes(problem)), 4) * 4


def _k_tiles(problem: Product, c: Mma) -> int:
    conv, row = as_convolution(problem), c.padded_channels or dims.largest(row_bytes(problem))
    return ceil_div(row * (conv.window.taps if conv else 1), c.depth)


def _reads_ahead(problem: Product, c: Mma) -> bool:
    """Whether a warp holds two slices. Narrow loads need the registers for their addresses."""
    has_room = c.spare_registers(problem) >= c.slice_registers
    return has_room and c.alignment == 16 and problem.a_dtype != "float32"


def _cycles(problem: Product, c: Mma, sm_count: int) -> float:
    """The factors are fitted to encoders' GEMMs, timed on Hopper."""
    batch, m, n, _ = map(dims.largest, problem.extents)
    rounds = ceil_div(batch * ceil_div(m, c.tile_m) * ceil_div(n, c.tile_n), sm_count)
    area, k_tiles = c.tile_m * c.tile_n, _k_tiles(problem, c)
    fragments = (c.tile_m * c.warps_n + c.tile_n * c.warps_m) * c.depth / 790
    multiply = area * c.depth / (450 if problem.a_dtype == "float32" else 4370)
    k_tile = multiply + fragments + c.stage_bytes / c.alignment / 5.4
    if area // c.threads > 64 and c.alignment < 16:  # few warps to hide loads
        k_tile *= 1.3
    k_tile *= (2 if c.alignment == 1 else 1) * (1.08 if c.stages == 2 else 1)
    vector = store_layout(problem, c.tile_n // c.warps_n, whole_groups=False)["Vector"]
    finish = area * (7 + 0.8 * epilogue_instructions(problem) + 36 / vector) / 100
    if problem.epilogue.mixed_residual and c.occupancy == 1:  # no other block hides its loads
        finish *= 1.3
    waiting = ceil_div(rounds, c.occupancy) * (72 * k_tiles + 625)  # an SM's blocks wait together
    return rounds * (k_tiles * k_tile + finish) + waiting + 3300 * (1 + bool(c.padded_channels))


def estimate(problem: Product, c: Mma, gpu: Gpu) -> float:
    """Cycles, roughly. One compiled file serves all GPUs of an architecture, large and small."""
    return geometric_mean(_cycles(problem, c, count) for count in gpu.sm_counts)


def _pipelines(problem: Product, shape: Mma, gpu: Gpu) -> Iterator[Mma]:
    """For each depth: two blocks on an SM if they fit, and the stages that this leaves room for."""
    for depth in (64, 128) if shape.alignment == 16 else (64,):
        for occupancy in (2, 1):
            c = replace(shape, depth=depth, occupancy=occupancy)
            fit = (shared_budget(gpu, occupancy) - c.shared_bytes(problem)) // c.stage_bytes
            # Turing has no asynchronous copies, so deeper pipelines buy nothing there.
            useful = 2 if gpu.arch < 80 else min(4, _k_tiles(problem, c) + 1)
            c = replace(c, stages=min(fit, useful))
            is_deep = c.stages == useful or (c.stages - 1) * depth >= 128
            if is_deep and refusal(problem, c, gpu) is None:
                yield c
                break


def configs(problem: Product, gpu: Gpu, typical: Product) -> list[Mma]:
    natural = alignment(row_bytes(problem))
    layouts = [(1 if natural < 4 else natural, 0)]
    if as_convolution(problem) and natural < 4:
        layouts.append((alignment(_padded(problem)), _padded(problem)))
    tiles = list(_GROUP_TILES if problem.epilogue.out_scales else _TILES)
    if groups_of(problem) > 1:
        tiles += _NARROW_TILES
    if problem.epilogue.mixed_residual:
        tiles += _MIX_TILES
    shapes = (Mma(*tile, 0, *layout) for tile in tiles for layout in layouts)
    legal = [c for shape in shapes for c in _pipelines(problem, shape, gpu)]
    return sorted(legal, key=lambda c: estimate(typical, c, gpu))


def kernel(problem: Product, c: Mma) -> Kernel:
    values = {
        "TileM": c.tile_m,
        "TileN": c.tile_n,
        "WarpsM": c.warps_m,
        "WarpsN": c.warps_n,
        "Stages": c.stages,
        "Depth": c.depth,
        "Occupancy": c.occupancy,
        "ReadAhead": _reads_ahead(problem, c),
        "Alignment": c.alignment,
        "Convolution": as_convolution(problem) is not None,
        "Groups": groups_of(problem),
        "PaddedChannels": c.padded_channels,
        **store_layout(problem, c.tile_n // c.warps_n, whole_groups=False),
    }
    shapes = problem.operand_shapes if c.padded_channels else ()
    workspace = workspace_bytes(dims.product(shape[:-1]) * c.padded_channels for shape in shapes)
    return Kernel(
        problem,
        "gemm/gemm_mma.cuh",
        "gemm_mma<Config, kSharedBytes>",
        product_struct(problem.epilogue, element_types(problem), values, problem.is_float),
        workspace,
        shared_bytes=c.shared_bytes(problem),
        prepares=bool(workspace),
    )
