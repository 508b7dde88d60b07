"""Configs, guards and the choice among them for gemm_wgmma.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...problems import Conv2d, Gemm, JoinedConv2d, Product
from ...problems.base import RANGE_SLOTS
from ...problems.epilogue import MIX_BLOCK
from ...problems.rows import GROUP
from ...support import dims
from ...support.gpu import Gpu
from ..base import Config, Kernel, alignment, ceil_div
from ..source import product_struct, wgmma_atom
from .shared import (
    COLUMN_BYTES,
    as_convolution,
    element_bytes,
    epilogue_instructions,
    groups_of,
    mix_refusal,
    part_alignment,
    parts_type,
    row_bytes,
    shared_budget,
    store_layout,
)

_WIDTHS = (16, 32, 64, 96, 128, 192, 256)
_EXCEEDS_L2 = 10 << 20  # bytes; L2 loses part of such a tensor within two layers


@dataclass(frozen=True)
class Wgmma(Config):
    kind = "wgmma"

    tile_m: int
    tile_n: int
    stages: int
    consumers: int = 1  # warpgroups that multiply
    ping_pong: bool = False  # they take turns on tiles, so one's epilogue hides behind the other
    multicast: int = 1  # blocks of a cluster, along M, that share their loads of B
    split: int = 1  # blocks of a cluster that share one tile's K
    occupancy: int = 1  # blocks on an SM
    stationary: bool = False  # a block keeps its columns of B in shared memory, for all its tiles
    row_cluster: bool = False  # under a norm: the blocks that share rows are a cluster

    @property
    def rows_per_consumer(self) -> int:
        return self.tile_m // (1 if self.ping_pong else self.consumers)

    def stage_bytes(self, problem: Product) -> int:
        return (self.tile_m + (0 if self.stationary else self.tile_n)) * _depth(problem) + 16

    def shared_bytes(self, problem: Product) -> int:
        ring = self.stages * self.stage_bytes(problem)
        ring += self.stationary * k_tile_count(problem) * self.tile_n * _depth(problem)
        partials = (self.split - 1) * self.tile_m * self.tile_n * 4
        mix = problem.epilogue.mixed_residual * (self.tile_n * MIX_BLOCK * 2 + 32)
        return (
            ring
            + partials
            + mix
            + self.consumers * self.tile_n * COLUMN_BYTES
            + max(128, 64 * self.consumers)
        )


def _runs(problem: Product) -> list[int]:
    """The bytes of K that each tensor holds, for one tap."""
    if isinstance(problem, JoinedConv2d):
        return [part.channels for part in problem.parts]
    return [dims.largest(row_bytes(problem))]


def _depth(problem: Product) -> int:
    """Bytes of K in a stage."""
    return 64 if 2 * sum(run <= 64 for run in _runs(problem)) > len(_runs(problem)) else 128


def k_tile_count(problem: Product) -> int:
    conv = as_convolution(problem)
    per_tap = sum(ceil_div(run, _depth(problem)) for run in _runs(problem))
    return per_tap * (conv.window.taps if conv else 1)


def tile_count(problem: Product, c: Wgmma) -> int:
    batch, m, n, _ = map(dims.largest, problem.extents)
    return batch * ceil_div(m, c.tile_m * c.multicast) * c.multicast * ceil_div(n, c.tile_n)


def _window_refusal(conv: Conv2d) -> str | None:
    w = conv.window
    if not conv.pads_with_zero:
        return "TMA pads with 0, not with the zero point"
    if max(w.stride) > 8 or max(*w.padding, w.reach(0), w.reach(1)) > 127:
        return "the filter's stride, padding or reach is beyond TMA's"
    return None


def refusal(problem: Product, c: Wgmma, gpu: Gpu) -> str | None:
    conv, k = as_convolution(problem), problem.extents[3]
    if reason := c.outside(tile_m=(64, 128, 192, 256), consumers=(1, 2, 3), occupancy=(1, 2)):
        return reason
    accumulators = c.rows_per_consumer * c.tile_n // 128 * (1 + problem.epilogue.group_scales)
    if not gpu.has_wgmma:
        return "wgmma needs sm_90"
    if problem.a_dtype == "float32":
        return "wgmma does not multiply fp32"
    if alignment(row_bytes(problem)) < 16:
        return "TMA needs rows that are multiples of 16 bytes"
    if groups_of(problem) > 1:
        return "it has no groups"
    if isinstance(problem, JoinedConv2d) and (part_alignment(problem) < 16 or c.split > 1):
        return "parts must be multiples of 16 bytes, and leave K unsplit"
    if conv and (reason := _window_refusal(conv)):
        return reason
    if c.ping_pong and c.consumers == 1:
        return "ping-pong needs several consumers"
    if c.consumers == 3 and (c.occupancy > 1 or accumulators > (96 if c.ping_pong else 64)):
        return "the accumulators do not fit the registers of three consumers"
    if c.consumers == 3 and not c.ping_pong and c.tile_m != 192:
        return "three consumers share 192 rows"
    if (c.stationary or c.row_cluster) and c.multicast * c.split > 1:
        return "a tile must belong to one block"
    if c.stationary and (conv or problem.batches[1] != 1 or not isinstance(k, int)):
        return "only one matrix B, of a fixed depth, can be stationary"
    if c.stationary and problem.epilogue.range:
        return "a range limits the blocks, but each column of tiles needs one"
    if c.rows_per_consumer not in (64, 128) or c.tile_n not in _WIDTHS:
        return "wgmma has no such tile"
    if problem.epilogue.out_scales and c.tile_n % (GROUP * problem.epilogue.columns_per_output):
        return f"a tile must hold whole groups of {GROUP} columns"
    if accumulators > (192 if c.occupancy == 1 else 128 if c.consumers == 1 else 32):
        return "the accumulators do not fit the registers"
    if c.stages < 2:
        return "the pipeline needs two stages"
    if c.shared_bytes(problem) > shared_budget(gpu, c.occupancy):
        return f"{c.shared_bytes(problem)} bytes of shared memory do not fit"
    if c.multicast not in (1, 2) or c.split not in (1, 2, 3, 4) or min(c.multicast, c.split) > 1:
        return "no such cluster shape"
    if reason := mix_refusal(problem, c.tile_n // c.multicast):
        return reason
    if c.multicast > 1 and c.tile_n % 64:
        return "multicast needs a tile_n that is a multiple of 64"
    if c.split > 1 and (
        c.consumers > 1 or not isinstance(k, int) or k_tile_count(problem) % c.split
    ):
        return "split-K needs one consumer and equal shares of K"
    if c.split > 1 and problem.epilogue.range and tile_count(problem, c) > RANGE_SLOTS:
        return "split-K has more blocks than the range has slots"
    return None


def _shapes(problem: Product) -> Iterator[Wgmma]:
    if isinstance(problem, Gemm) and not (problem.is_float or problem.epilogue.out_scales):
        for n, consumers in ((128, 2), (96, 2), (96, 3)):
            yield Wgmma(128, n, 0, consumers, ping_pong=True, stationary=True)
    for m, n in ((128, 128), (64, 256), (64, 192), (128, 96), (64, 128), (128, 64), (64, 64)):
        for multicast in (1, 2):
            yield Wgmma(m, n, 0, consumers=2, ping_pong=True, multicast=multicast)
    for m, n in ((128, 256), (128, 192), (128, 128), (128, 96), (128, 64), (256, 96)):
        for multicast in (1, 2):
            yield Wgmma(m, n, 0, consumers=2, multicast=multicast)
    yield Wgmma(128, 64, 0, consumers=2, occupancy=2)
    yield Wgmma(64, 64, 0, consumers=2, ping_pong=True, occupancy=2)
    for m, n in ((64, 192), (64, 128), (64, 96), (128, 64)):
        yield Wgmma(m, n, 0, occupancy=2)
    for n in (64, 32, 16):
        for split in (1, 2, 3, 4):
            yield Wgmma(64, n, 0, split=split, occupancy=2)


def with_stages(c: Wgmma, problem: Product, typical: Product, gpu: Gpu) -> Wgmma:
    spare = shared_budget(gpu, c.occupancy) - c.shared_bytes(problem)
    fit = spare // c.stage_bytes(problem)
    # Stages that would stay empty leave room for the next kernel to start early.
    rounds = ceil_div(tile_count(typical, c), gpu.sm_count * c.occupancy)
    useful = k_tile_count(typical) // c.split * rounds
    return replace(c, stages=min(fit, 3 if useful <= 3 else 6 if useful <= 6 else 10))


def usable_blocks(problem: Product, c: Wgmma, resident: int, fixed_columns: bool = False) -> int:
    """Blocks that keep their columns come in whole rows of tiles: kFixedColumns in the kernel."""
    if not (fixed_columns or c.stationary or problem.epilogue.mixed_residual) or c.split > 1:
        return resident
    row = ceil_div(dims.largest(problem.extents[2]), c.tile_n) * c.multicast
    return resident // row * row or resident // 2


def estimate(problem: Product, c: Wgmma, gpu: Gpu, tail: float = 0) -> float:
    """Nanoseconds, less a constant. The factors are fitted to BERT's GEMMs on Hopper.

    `tail` is the time that a tile takes after its epilogue.
    """
    blocks, k_tiles = tile_count(problem, c) * c.split, k_tile_count(problem) / c.split
    rounds = ceil_div(blocks, usable_blocks(problem, c, gpu.sm_count))
    multiply = 0.53 * c.tile_m / 64 * max(2 * c.tile_n, 64 + c.tile_n)
    load = (c.tile_m + c.tile_n) * (0.6 + 0.4 * min(blocks / gpu.sm_count, 1))
    if problem.epilogue.group_scales:  # while one consumer scales its sums, the other multiplies
        scaling = 60 + 0.9 * c.rows_per_consumer / 64 * c.tile_n
        shares = c.consumers == 2 and not c.ping_pong
        multiply = max(multiply, multiply / 2 + scaling) if shares else multiply + scaling
    narrow = 14 * (c.rows_per_consumer == 64) + 34 * (c.tile_n == 16)
    main = k_tiles * (max(multiply, load) + narrow) + 190 * max(k_tiles / c.stages - 1, 0)
    vector = store_layout(problem, c.tile_n // c.multicast, whole_groups=True)["Vector"]
    finish = (
        165 + c.tile_m * c.tile_n * (30 + 4 * epilogue_instructions(problem) + 55 / vector) / 1000
    )
    finish += tail
    if c.ping_pong or c.occupancy > 1:
        total = main + finish + (rounds - 1) * max(main, finish)
    else:
        total = rounds * (main + 1.25 * finish)
    reduce = (200 + 4 * (c.split - 1) * c.tile_n) * rounds if c.split > 1 else 0
    saving = 0.06 if c.ping_pong and k_tiles >= 6 and not tail else 0.02
    if c.stationary:
        # It saves loads. With a long epilogue, a third consumer also keeps the tensor cores busy.
        has_third = c.consumers == 3
        saving = 0.28 if has_third and epilogue_instructions(problem) > 10 and k_tiles > 4 else 0.12
        total += 500 + 100 * has_third - saving * total if c.stages >= 5 else total
        if finish > main:  # then a consumer that is idle in the last round is missed
            total += 0.5 * finish * (-rounds % c.consumers) / c.consumers
    if problem.epilogue.mixed_residual and c.ping_pong:  # its products wait for the other's
        total += 0.12 * c.tile_m * c.tile_n * (rounds - 1)
    spills = problem.epilogue.group_scales and c.rows_per_consumer * c.tile_n > 64 * 128
    if problem.epilogue.mixed_residual and spills and not tail:
        total *= 1.5
    return total + reduce + (190 - saving * total if c.multicast > 1 else 0)


def configs(problem: Product, gpu: Gpu, typical: Product) -> list[Wgmma]:
    sized = (with_stages(shape, problem, typical, gpu) for shape in _shapes(problem))
    usual = (c for c in sized if c.multicast == 1 or not as_convolution(problem))
    legal = [c for c in usual if refusal(problem, c, gpu) is None]
    return sorted(legal, key=lambda c: estimate(typical, c, gpu))


def _runs_backwards(problem: Product) -> bool:
    """Whether to start at the last tile: L2 holds only the end of a large residual."""
    residual = problem.inputs.get("residual") if isinstance(problem, Conv2d) else None
    return residual is not None and residual.largest_bytes >= _EXCEEDS_L2


def kernel(problem: Product, c: Wgmma) -> Kernel:
    conv = as_convolution(problem)
    types = {"Atom": wgmma_atom(c.tile_n, problem.a_dtype, problem.b_dtype)}
    parts = problem.parts if isinstance(problem, JoinedConv2d) else ()
    if conv and parts:
        types["Parts"] = parts_type(conv)
    values = {
        "Parts": len(parts),
        "TileM": c.tile_m,
        "TileN": c.tile_n,
        "Stages": c.stages,
        "Consumers": c.consumers,
        "PingPong": c.ping_pong,
        "Multicast": c.multicast,
        "Split": c.split,
        "Occupancy": c.occupancy,
        "HeldKTiles": c.stationary * k_tile_count(problem),
        "WholeTiles": dims.divide(problem.extents[2], c.tile_n) is not None,
        "Convolution": conv is not None,
        "Backwards": _runs_backwards(problem),
        "ConstantB": problem.constant_b,
        "Depth": _depth(problem),
        "ElementBytes": element_bytes(problem),
        **store_layout(problem, c.tile_n // c.multicast, whole_groups=True),
    }
    return Kernel(
        problem,
        "gemm/gemm_wgmma.cuh",
        "gemm_wgmma<Config, kSharedBytes>",
        product_struct(problem.epilogue, types, values, problem.is_float),
        shared_bytes=c.shared_bytes(problem),
    )
