"""The choices that the two TIR schedules leave open."""

from dataclasses import dataclass

from ...problems import Product
from ...support.dims import largest
from ..base import Config, ceil_div

FRAGMENTS = ((16, 16), (8, 32), (32, 8))  # M and N; K is 16 in all


@dataclass(frozen=True)
class Wmma(Config):
    kind = "wmma"

    fragment_m: int
    fragment_n: int
    warps_m: int
    warps_n: int
    repeats_m: int  # fragments in a warp
    repeats_n: int
    tile_k: int
    stages: int
    fragment_k: int = 16  # 32 is mma.sync on 16 x 16 fragments, from sm_80 on

    @property
    def tile(self) -> tuple[int, int, int]:
        rows = self.fragment_m * self.warps_m * self.repeats_m
        return rows, self.fragment_n * self.warps_n * self.repeats_n, self.tile_k

    @property
    def shared_bytes(self) -> int:
        rows, columns, depth = self.tile
        # The accumulators pass through the memory that the operands no longer need.
        return max(self.stages * (rows + columns) * (depth + 16), rows * (columns + 8) * 4)


@dataclass(frozen=True)
class Dot4(Config):
    kind = "dp4a"

    threads: int  # along each side
    repeats: int  # outputs of a thread along each side
    tile_k: int

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.threads * self.repeats, self.threads * self.repeats, self.tile_k


def padded(problem: Product, tile: tuple[int, int, int]) -> tuple[int, ...]:
    return tuple(
        ceil_div(n, side) * side
        for n, side in zip(map(largest, problem.extents[1:]), tile, strict=True)
    )
