"""GEMMs that TVM generates from our own schedules. This module imports no TVM; the schedules do."""

import functools
import itertools
import threading
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from ...dims import largest
from ...generation import import_tvm, is_relay_generation
from ...gpu import Gpu
from ...problems import Gemm, Product
from ..base import Backend, Config, Kernel, ceil_div

FRAGMENTS = ((16, 16), (8, 32), (32, 8))  # M and N; K is 16 in all
_GENERATING = threading.Lock()  # the tuner builds from many threads
_MOST_PADDING = 4  # times the real work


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


def padded(problem: Gemm, tile: tuple[int, int, int]) -> tuple[int, ...]:
    return tuple(
        ceil_div(n, side) * side
        for n, side in zip(map(largest, problem.extents[1:]), tile, strict=True)
    )


def _work(problem: Gemm, tile: tuple[int, int, int]) -> int:
    m, n, k = padded(problem, tile)
    return m * n * k


def _estimate(problem: Gemm, tile: tuple[int, int, int], gpu: Gpu) -> float:
    """Loads and barriers on the busiest SM."""
    (m, n, k), (rows, columns, depth) = padded(problem, tile), tile
    rounds = ceil_div(problem.batch * (m // rows) * (n // columns), gpu.sm_count)  # type: ignore[arg-type]
    return rounds * k * (rows + columns + rows * columns / 64 + 2000 / depth)


class TirBackend(Backend):
    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if not isinstance(problem, Gemm):
            return "it has no convolutions"
        if problem.symbols:
            return "its schedule needs fixed shapes"
        if problem.epilogue.range:
            return "its schedule gathers no range"
        if is_relay_generation():
            return "under TVM 0.19 it is one of relay.build's op strategies, not a fused kernel"
        return None

    @abstractmethod
    def prim_func(self, problem: Gemm, config: Any, gpu: Gpu) -> Any:
        """Scheduled. It takes the problem's inputs, then "packed" if there is one, then "out"."""

    def kernel(self, problem: Gemm, config: Config, gpu: Gpu) -> Kernel:
        return _generated(self, problem, config, gpu)


@functools.cache
def _generated(backend: TirBackend, problem: Gemm, config: Config, gpu: Gpu) -> Kernel:
    with _GENERATING:
        import_tvm()
        from .cuda_source import as_kernel

        return as_kernel(backend.prim_func(problem, config, gpu), problem, gpu)


class TensorCore(TirBackend):
    name = "tensorcore"

    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        assert isinstance(problem, Gemm)
        if not gpu.has_int8_tensor_cores:
            return f"{gpu.name} has no int8 tensor cores"
        if problem.b_dtype != "int8" or not (problem.a_dtype == "int8" or problem.constant_b):
            return "WMMA takes signed bytes; uint8 is shifted only against constant int8 weights"
        if not self._fragments(problem):
            return f"padding it to a fragment would do over {_MOST_PADDING} times the work"
        return None

    @staticmethod
    def _fragments(problem: Gemm) -> list[tuple[int, int]]:
        """Those that need the least padding."""
        work = {shape: _work(problem, (*shape, 16)) for shape in FRAGMENTS}
        most = min(*work.values(), _MOST_PADDING * _work(problem, (1, 1, 1)))
        return [shape for shape in FRAGMENTS if work[shape] <= most]

    def configs(self, problem: Gemm, gpu: Gpu, typical: Gemm) -> list[Config]:
        fragment = self._fragments(problem)[0]
        layouts = (
            (1, 1, 1, 1), (2, 2, 1, 1), (2, 2, 2, 2), (2, 2, 4, 2), (2, 2, 2, 4), (2, 2, 4, 4),
            (2, 2, 4, 3), (2, 2, 3, 4), (2, 4, 4, 2), (4, 2, 2, 4), (2, 4, 4, 3), (4, 2, 4, 3),
            (2, 4, 4, 4), (4, 2, 4, 4),
        )  # fmt: skip
        pipelines = ((128, 2), (64, 3), (128, 3), (256, 2)) if gpu.arch >= 80 else ()
        depths = (32, 16) if gpu.arch >= 80 and fragment == (16, 16) else (16,)
        drawn = [
            Wmma(*fragment, *layout, tile_k, stages, depth)
            for layout in layouts
            for tile_k, stages in (*pipelines, (64, 1), (16, 1))
            for depth in depths
            if depth <= tile_k
        ]
        legal = [
            c
            for c in drawn
            if c.shared_bytes <= gpu.shared_bytes
            # Asynchronous copies cannot shift bytes, or pad a row's last 16.
            and (c.stages == 1 or (problem.a_dtype == "int8" and problem.k % c.tile_k == 0))  # type: ignore[operator]
            and (c.stages == 1 or problem.k // c.tile_k >= c.stages)  # type: ignore[operator]
        ]

        def estimate(c: Wmma) -> float:
            alone = 2 * c.shared_bytes > gpu.shared_bytes  # no second block hides its epilogue
            return (
                _estimate(problem, c.tile, gpu)
                * (1.4 if c.stages == 1 else 1)
                * (1.3 if alone else 1)
                * (1.2 if c.fragment_k == 16 else 1)
            )

        return [*sorted(legal, key=estimate)]

    def prim_func(self, problem: Gemm, config: Wmma, gpu: Gpu) -> Any:
        from .wmma import scheduled

        return scheduled(problem, config)


class Dp4a(TirBackend):
    name = "dp4a"

    def configs(self, problem: Gemm, gpu: Gpu, typical: Gemm) -> list[Config]:
        drawn = [
            Dot4(*layout, depth)
            for layout, depth in itertools.product(((16, 8), (16, 4), (8, 4), (8, 1)), (32, 16))
        ]
        return [*sorted(drawn, key=lambda c: _estimate(problem, c.tile, gpu))]

    def prim_func(self, problem: Gemm, config: Dot4, gpu: Gpu) -> Any:
        from .dp4a import scheduled

        return scheduled(problem, config, gpu)
