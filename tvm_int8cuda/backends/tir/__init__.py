"""GEMMs that TVM generates from our own schedules. This module imports no TVM; the schedules do."""

import functools
import itertools
import threading
from abc import abstractmethod
from typing import Any, ClassVar

from ...problems import Conv2d, Gemm, GroupedConv2d, Problem, Product
from ...support.dims import largest
from ...support.gpu import Gpu
from ...support.tvm_version import is_relay_generation
from ...toolchain.tvm_loader import import_tvm
from ..base import Backend, C, Config, Kernel, ceil_div, plain_int8_refusal
from .configs import FRAGMENTS, Dot4, Wmma, padded

_GENERATING = threading.Lock()  # the tuner builds from many threads
_MOST_PADDING = 4  # times the real work
# Each fits the 16 KiB of shared memory that every Vulkan device has.
_FOR_VULKAN = Dot4(16, 8, 32), Dot4(16, 4, 32), Dot4(8, 4, 32), Dot4(8, 2, 32)


def _work(problem: Gemm, tile: tuple[int, int, int]) -> int:
    m, n, k = padded(problem, tile)
    return m * n * k


def _estimate(problem: Product, tile: tuple[int, int, int], gpu: Gpu) -> float:
    """Loads and barriers on the busiest SM."""
    (m, n, k), (rows, columns, depth) = padded(problem, tile), tile
    rounds = ceil_div(largest(problem.extents[0]) * (m // rows) * (n // columns), gpu.sm_count)
    return rounds * k * (rows + columns + rows * columns / 64 + 2000 / depth)


class TirBackend(Backend[Gemm, C]):
    takes: ClassVar[tuple[type[Problem], ...]] = (Product,)

    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if reason := plain_int8_refusal(problem):
            return reason
        if reason := self._shape_refusal(problem, gpu):
            return reason
        if problem.epilogue.range:
            return "its schedule gathers no range"
        if problem.epilogue.out_scales or (problem.epilogue.group_scales and not gpu.is_vulkan):
            return "its schedule has no scales for groups of columns"
        if problem.epilogue.ragged:
            return "its schedule needs the number of rows at compile time"
        if is_relay_generation():
            return "under TVM 0.19 it is one of relay.build's op strategies, not a fused kernel"
        return None

    def _shape_refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if not isinstance(problem, Gemm):
            return "it has no convolutions"
        return "its schedule needs fixed shapes" if problem.symbols else None

    @abstractmethod
    def prim_func(self, problem: Gemm, config: C, gpu: Gpu) -> Any:
        """Scheduled. It takes the problem's inputs, then "packed" if there is one, then "out"."""

    def kernel(self, problem: Gemm, config: C, gpu: Gpu) -> Kernel:
        return _generated(self, problem, config, gpu)


@functools.cache
def _generated(backend: TirBackend, problem: Gemm, config: Config, gpu: Gpu) -> Kernel:
    with _GENERATING:
        import_tvm()
        from .cuda_source import as_kernel

        return as_kernel(backend.prim_func(problem, config, gpu), problem, gpu)


class TensorCore(TirBackend[Wmma]):
    name = "tensorcore"
    config_kinds = (Wmma,)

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

    def configs(self, problem: Gemm, gpu: Gpu, typical: Gemm) -> list[Wmma]:
        fragment = self._fragments(problem)[0]
        layouts = (
            (1, 1, 1, 1), (2, 2, 1, 1), (2, 2, 2, 2), (2, 2, 4, 2), (2, 2, 2, 4), (2, 2, 4, 4),
            (2, 2, 4, 3), (2, 2, 3, 4), (2, 4, 4, 2), (4, 2, 2, 4), (2, 4, 4, 3), (4, 2, 4, 3),
            (2, 4, 4, 4), (4, 2, 4, 4),
        )  # fmt: skip
        pipelines = ((128, 2), (64, 3), (128, 3), (256, 2)) if gpu.arch >= 80 else ()
        depths = (32, 16) if gpu.arch >= 80 and fragment == (16, 16) else (16,)
        candidates = [
            Wmma(*fragment, *layout, tile_k, stages, depth)
            for layout in layouts
            for tile_k, stages in (*pipelines, (64, 1), (16, 1))
            for depth in depths
            if depth <= tile_k
        ]
        legal = [c for c in candidates if not self.config_refusal(problem, c, gpu, typical)]

        def estimate(c: Wmma) -> float:
            alone = 2 * c.shared_bytes > gpu.shared_bytes  # no second block hides its epilogue
            return (
                _estimate(problem, c.tile, gpu)
                * (1.4 if c.stages == 1 else 1)
                * (1.3 if alone else 1)
                * (1.2 if c.fragment_k == 16 else 1)
            )

        return sorted(legal, key=estimate)

    def config_refusal(self, problem: Gemm, config: Wmma, gpu: Gpu, typical: Gemm) -> str | None:
        fragment, k = (config.fragment_m, config.fragment_n), largest(problem.k)
        if fragment not in self._fragments(problem):
            return "another fragment needs less padding"
        if reason := config.outside(
            **dict.fromkeys(("warps_m", "warps_n"), (1, 2, 4)),
            **dict.fromkeys(("repeats_m", "repeats_n"), (1, 2, 3, 4)),
            fragment_k=(16, 32) if gpu.arch >= 80 and fragment == (16, 16) else (16,),
            tile_k=[n for n in (16, 32, 64, 128, 256) if n >= config.fragment_k],
            stages=(1, 2, 3) if gpu.arch >= 80 else (1,),
        ):
            return reason
        if config.stages > 1 and (problem.a_dtype != "int8" or k % config.tile_k):
            return "asynchronous copies cannot shift bytes, or pad a row"
        if config.stages > max(k // config.tile_k, 1):
            return "K is too short for so many stages"
        return "it does not fit shared memory" if config.shared_bytes > gpu.shared_bytes else None

    def prim_func(self, problem: Gemm, config: Wmma, gpu: Gpu) -> Any:
        from .wmma import scheduled

        return scheduled(problem, config)


class Dp4a(TirBackend[Dot4]):
    name = "dp4a"
    takes = (Product, GroupedConv2d)
    config_kinds = (Dot4,)

    def _shape_refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if not gpu.is_vulkan or type(problem) not in (Gemm, Conv2d, GroupedConv2d):
            return super()._shape_refusal(problem, gpu)
        if isinstance(problem, GroupedConv2d) and problem.epilogue.b_zero:
            return "the weights of groups cannot have zero points"
        return None

    def configs(self, problem: Gemm, gpu: Gpu, typical: Gemm) -> list[Dot4]:
        if gpu.is_vulkan:
            return sorted(_FOR_VULKAN, key=lambda c: _estimate(typical, c.tile, gpu))
        candidates = [
            Dot4(*layout, depth)
            for layout, depth in itertools.product(((16, 8), (16, 4), (8, 4), (8, 1)), (32, 16))
        ]
        return sorted(candidates, key=lambda c: _estimate(problem, c.tile, gpu))

    def kernel(self, problem: Gemm, config: Dot4, gpu: Gpu) -> Kernel:
        if gpu.is_vulkan:  # there is no CUDA to write: TVM builds shader.py's with the module
            return Kernel(problem, header="", function="")
        return super().kernel(problem, config, gpu)

    def prim_func(self, problem: Gemm, config: Dot4, gpu: Gpu) -> Any:
        from .dp4a import scheduled

        return scheduled(problem, config, gpu)
