"""The choice of a config for gemm_norm.cuh, from the measured times of each good tile."""

from dataclasses import replace
from typing import NamedTuple

from ...problems import NormedGemm
from ...support.gpu import Gpu
from ..base import ceil_div
from . import wgmma
from .wgmma import Wgmma


class Times(NamedTuple):
    """Nanoseconds on Hopper, for a block's first tile and for each one after it."""

    first: float
    first_k_tile: float
    later: float
    later_k_tile: float


# Fitted to encoders' layers of 128 to 32768 rows. Stages are as many as fit.
MEASURED = {
    Wgmma(64, 64, 0): Times(2310, 150, 1340, 120),
    Wgmma(64, 96, 0): Times(2590, 170, 1430, 120),
    Wgmma(64, 128, 0): Times(2910, 220, 2150, 130),
    Wgmma(128, 64, 0, consumers=2): Times(2740, 200, 1780, 170),
    Wgmma(128, 96, 0, consumers=2): Times(3110, 310, 2020, 260),
    Wgmma(128, 128, 0, consumers=2): Times(4370, 320, 2380, 310),
    Wgmma(128, 192, 0, consumers=2): Times(5320, 530, 3850, 440),
    Wgmma(128, 256, 0, consumers=2): Times(6050, 680, 4290, 630),
    Wgmma(192, 96, 0, consumers=3): Times(4840, 360, 2630, 370),
    Wgmma(64, 192, 0, consumers=2, ping_pong=True): Times(3750, 250, 770, 270),
    Wgmma(64, 192, 0, consumers=3, ping_pong=True, stationary=True): Times(3830, 330, 1300, 170),
}
_CLUSTERED_SHARE = 0.91  # of the SMs, that clusters of more than two blocks are sure to reach
_EXCEEDS_L2 = 30 << 20  # bytes of A


def _measured(problem: NormedGemm, c: Wgmma, gpu: Gpu, times: Times) -> float:
    gemm, parts = problem.gemm, problem.norm.width // c.tile_n
    resident = int(gpu.sm_count * (_CLUSTERED_SHARE if c.row_cluster and parts > 2 else 1))
    blocks = wgmma.tile_count(gemm, c)
    usable = wgmma.usable_blocks(gemm, c, resident, fixed_columns=True)
    rounds, busy = ceil_div(blocks, usable), min(blocks, usable) / gpu.sm_count
    k_tiles = wgmma.k_tile_count(gemm) * (0.64 + 0.36 * busy)
    if c.tile_m == 64 and gemm.inputs["a"].largest_bytes > _EXCEEDS_L2:
        k_tiles *= 1.12  # such tiles load the most for what they multiply

    area = c.tile_m * c.tile_n / 128**2
    mixed, stores_sum = gemm.epilogue.mixed_residual, problem.norm.sum_dtype is not None
    exchange = 60 * parts - 570 * c.row_cluster
    first = times.first + k_tiles * times.first_k_tile + exchange
    first += area * (350 * mixed + 670 * stores_sum)
    first += 1000 * (c.ping_pong and rounds == 1)  # one consumer is left with all of the tail
    later = times.later + k_tiles * times.later_k_tile + (0 if c.ping_pong else exchange)
    later += area * ((1500 if c.ping_pong else 560) * mixed + 1700 * stores_sum)
    return first + (rounds - 1) * later


def rank(problem: NormedGemm, c: Wgmma, gpu: Gpu) -> tuple[bool, float]:
    """Lower is better. Tiles that were measured come first, unless groups' scales slow them."""
    times = MEASURED.get(replace(c, stages=0, row_cluster=False))
    if times and not problem.gemm.epilogue.group_scales and c.stages >= 3:
        return False, _measured(problem, c, gpu, times)
    rows = c.tile_m * (0.18 if c.tile_n in (96, 256) else 0.03)
    tail = 30 * problem.norm.width / c.tile_n + (rows + 0.05 * c.rows_per_consumer) * c.tile_n
    gemm = problem.gemm.with_epilogue(out_dtype="int8")
    is_untried = c.row_cluster or c.stationary  # with these tiles
    return True, wgmma.estimate(gemm, c, gpu, tail) * (2 if is_untried else 1)
