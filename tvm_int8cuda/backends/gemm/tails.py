"""Configs and guards for gemm_norm.cuh and gemm_heads.cuh, which extend gemm_wgmma.cuh."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, TypeVar

from ...problems import Gemm, HeadedGemm, NormedGemm
from ...problems.base import BYTES
from ...problems.kinds.tailed_gemms import BOARD_LINES, TailedGemm
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Kernel
from ..source import C_TYPES, config_struct
from . import norm_cost, wgmma
from .shared import shared_budget, store_layout
from .wgmma import Wgmma

P = TypeVar("P", bound=TailedGemm)


class _Tailed(Backend[P, Wgmma]):
    name = "cutlass"
    config_kinds = (Wgmma,)
    column_bytes = 0  # of shared memory, that the tail takes for each column

    @abstractmethod
    def _as_gemm(self, problem: P) -> Gemm:
        """The GEMM with the same tiles, and the same runs of columns."""

    @abstractmethod
    def _tile_refusal(self, problem: P, config: Wgmma) -> str | None: ...

    @abstractmethod
    def _estimate(self, problem: P, config: Wgmma, gpu: Gpu) -> Any:
        """What configs are sorted by."""

    def _candidates(self, problem: P, gpu: Gpu, typical: P) -> list[Wgmma]:
        return wgmma.configs(self._as_gemm(problem), gpu, self._as_gemm(typical))

    def _shared_bytes(self, problem: P, c: Wgmma) -> int:
        return c.shared_bytes(problem.gemm) + c.consumers * c.tile_n * self.column_bytes

    def _fits(self, problem: P, c: Wgmma, gpu: Gpu) -> bool:
        return self._shared_bytes(problem, c) <= shared_budget(gpu, c.occupancy)

    def _fitted(self, problem: P, c: Wgmma, gpu: Gpu) -> Wgmma:
        while c.stages > 2 and not self._fits(problem, c, gpu):
            c = replace(c, stages=c.stages - 1)
        return c

    def refusal(self, problem: P, gpu: Gpu) -> str | None:
        return None if self.configs(problem, gpu, problem) else "no wgmma tile suits it"

    def configs(self, problem: P, gpu: Gpu, typical: P) -> list[Wgmma]:
        fitted = (self._fitted(problem, c, gpu) for c in self._candidates(problem, gpu, typical))
        legal = [c for c in fitted if not self.config_refusal(problem, c, gpu, typical)]
        return sorted(legal, key=lambda c: self._estimate(typical, c, gpu))

    def config_refusal(self, problem: P, config: Wgmma, gpu: Gpu, typical: P) -> str | None:
        if reason := wgmma.refusal(self._as_gemm(problem), config, gpu):
            return reason
        if config.rows_per_consumer * config.tile_n > 128 * 128:
            return "a tile's values do not fit the registers"
        if not self._fits(problem, config, gpu):
            return "shared memory is too small"
        return self._tile_refusal(problem, config)

    def _kernel(self, problem: P, config: Wgmma, traits: str) -> Kernel:
        definitions = wgmma.kernel(self._as_gemm(problem), config).definitions
        return Kernel(
            problem,
            f"gemm/{problem.op}.cuh",
            f"{problem.op}<Config, TailTraits, kSharedBytes>",
            f"{definitions}\n{traits}",
            shared_bytes=self._shared_bytes(problem, config),
        )


class CutlassNormed(_Tailed[NormedGemm]):
    takes = (NormedGemm,)
    column_bytes = 8

    def _as_gemm(self, problem: NormedGemm) -> Gemm:
        return problem.gemm.with_epilogue(
            out_dtype=problem.norm.sum_dtype or problem.norm.quantized_dtype
        )

    def _shared_bytes(self, problem: NormedGemm, c: Wgmma) -> int:
        slots = 16 * c.rows_per_consumer * (problem.norm.width // c.tile_n) + 64
        return super()._shared_bytes(problem, c) + c.row_cluster * c.consumers * slots

    def _tile_refusal(self, problem: NormedGemm, config: Wgmma) -> str | None:
        parts, rest = divmod(dims.largest(problem.gemm.n), config.tile_n)
        if rest or parts > BOARD_LINES:
            return f"a row must be whole tiles, and at most {BOARD_LINES} of them"
        if config.row_cluster and not 2 <= parts <= 8:
            return "a cluster has 2 to 8 blocks"
        return None

    def _candidates(self, problem: NormedGemm, gpu: Gpu, typical: NormedGemm) -> list[Wgmma]:
        usual = super()._candidates(problem, gpu, typical)
        gemms = self._as_gemm(problem), self._as_gemm(typical)
        measured = (wgmma.with_stages(shape, *gemms, gpu) for shape in norm_cost.MEASURED)
        every = list(dict.fromkeys([*measured, *usual]))
        return every + [replace(c, row_cluster=True) for c in every]

    def _estimate(self, problem: NormedGemm, config: Wgmma, gpu: Gpu) -> tuple[bool, float]:
        return norm_cost.rank(problem, config, gpu)

    def kernel(self, problem: NormedGemm, config: Wgmma, gpu: Gpu) -> Kernel:
        norm = problem.norm
        values = {
            "Parts": norm.width // config.tile_n,
            "Centres": norm.centres,
            "OutZero": norm.out_zero,
            "Clustered": config.row_cluster,
        }
        traits = config_struct(
            {"Sum": C_TYPES[norm.sum_dtype], "Quantized": C_TYPES[norm.quantized_dtype]},
            values,
            "TailTraits",
        )
        clears_first = problem.opens_board and not config.row_cluster
        return replace(self._kernel(problem, config, traits), prepares=clears_first)


class CutlassHeaded(_Tailed[HeadedGemm]):
    takes = (HeadedGemm,)

    def _as_gemm(self, problem: HeadedGemm) -> Gemm:
        epilogue = replace(problem.gemm.epilogue, out_dtype=problem.heads.out_dtype)
        return replace(problem.gemm, epilogue=epilogue)

    def _candidates(self, problem: HeadedGemm, gpu: Gpu, typical: HeadedGemm) -> list[Wgmma]:
        return [c for c in super()._candidates(problem, gpu, typical) if not c.stationary]

    def _tile_refusal(self, problem: HeadedGemm, config: Wgmma) -> str | None:
        heads, size = problem.heads, problem.heads.head_size
        run = store_layout(self._as_gemm(problem), config.tile_n // config.multicast, True)["Run"]
        if heads.rotary_size not in (0, size) or size not in (32, 64, 128, 256):
            return "a head must be 32, 64, 128 or 256 columns, and be rotated whole or not at all"
        if run < 4 or size % (4 * run):
            return "a head must be whole runs of a quad"
        if config.tile_n % size or any(count * size % config.tile_n for count in heads.heads):
            return "a tile must hold whole heads of one part"
        return None

    def _estimate(self, problem: HeadedGemm, config: Wgmma, gpu: Gpu) -> float:
        """The time that the tail adds to a tile is fitted to encoders' layers on Hopper."""
        angles = config.rows_per_consumer * max(problem.heads.rotary_size - 64, 0)
        tail = 0.02 * config.tile_m * config.tile_n + 0.3 * angles - 300 * config.multicast
        return wgmma.estimate(self._as_gemm(problem), config, gpu, tail)

    def kernel(self, problem: HeadedGemm, config: Wgmma, gpu: Gpu) -> Kernel:
        heads = problem.heads
        values = {
            "HeadSize": heads.head_size,
            "Changed": heads.changed,
            "Normed": heads.norm is not None,
            "Centred": heads.norm == "layer",
            "Rotates": heads.rotary_size > 0,
            "Interleaved": heads.interleaved,
            "OutZero": heads.out_dtype in BYTES,
        }
        return self._kernel(problem, config, config_struct({}, values, "TailTraits"))
