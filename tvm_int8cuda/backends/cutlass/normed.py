"""Configs and guards for gemm_norm.cuh, which takes those of gemm_wgmma.cuh."""

from dataclasses import replace

import numpy as np

from ...problems import Gemm, NormedGemm
from ...problems.normed_gemm import BOARD_LINES
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Kernel
from ..source import C_TYPES, config_struct
from . import wgmma
from .shared import shared_budget
from .wgmma import Wgmma

WEIGHT_BYTES = 12  # for each column of NormTail::Shared


def _as_gemm(problem: NormedGemm) -> Gemm:
    """The GEMM with the same tiles, whose runs of columns suit the widest tensor."""
    norm, e = problem.norm, problem.gemm.epilogue
    dtypes = filter(None, (norm.out_dtype, norm.quantized_dtype, norm.sum_dtype, e.residual_dtype))
    widest = max(dtypes, key=lambda dtype: np.dtype(dtype).itemsize)
    return replace(problem.gemm, epilogue=replace(e, out_dtype=widest, range=norm.range))


def _spare_bytes(problem: NormedGemm, c: Wgmma, gpu: Gpu) -> int:
    needed = c.shared_bytes(problem.gemm) + c.consumers * c.tile_n * WEIGHT_BYTES
    return shared_budget(gpu, c.occupancy) - needed


def _estimate(problem: NormedGemm, c: Wgmma, gpu: Gpu) -> float:
    exchanges = 1 + problem.norm.row_scales
    return wgmma.estimate(_as_gemm(problem), c, gpu, 500 * exchanges + 0.03 * c.tile_m * c.tile_n)


class CutlassNormed(Backend[NormedGemm, Wgmma]):
    name = "cutlass"
    takes = (NormedGemm,)
    config_kinds = (Wgmma,)

    def refusal(self, problem: NormedGemm, gpu: Gpu) -> str | None:
        return None if self.configs(problem, gpu, problem) else "no wgmma tile suits it"

    def configs(self, problem: NormedGemm, gpu: Gpu, typical: NormedGemm) -> list[Wgmma]:
        plain = wgmma.configs(_as_gemm(problem), gpu, _as_gemm(typical))
        fitted = (replace(c, stages=c.stages - (_spare_bytes(problem, c, gpu) < 0)) for c in plain)
        legal = [c for c in fitted if not self.config_refusal(problem, c, gpu, typical)]
        return sorted(legal, key=lambda c: _estimate(typical, c, gpu))

    def config_refusal(
        self, problem: NormedGemm, config: Wgmma, gpu: Gpu, typical: NormedGemm
    ) -> str | None:
        if reason := wgmma.refusal(_as_gemm(problem), config, gpu):
            return reason
        parts, rest = divmod(dims.largest(problem.gemm.n), config.tile_n)
        if rest or parts * (1 + problem.norm.row_scales) > BOARD_LINES:
            return "a row must be whole tiles, and no more than the board has lines"
        if config.rows_per_consumer * config.tile_n > 128 * 128:
            return "the norm does not fit the registers beside the accumulators"
        return "shared memory is too small" if _spare_bytes(problem, config, gpu) < 0 else None

    def kernel(self, problem: NormedGemm, config: Wgmma, gpu: Gpu) -> Kernel:
        norm = problem.norm
        stored = {"Out": norm.out_dtype, "Quantized": norm.quantized_dtype, "Sum": norm.sum_dtype}
        values = {
            "Parts": norm.width // config.tile_n,
            "Centres": norm.centres,
            "OutZero": norm.out_zero,
            "Smoothed": norm.smoothed,
            "RowScales": norm.row_scales,
        }
        traits = config_struct({k: C_TYPES[v] for k, v in stored.items()}, values, "NormTraits")
        return Kernel(
            problem,
            "cutlass/gemm_norm.cuh",
            "gemm_norm<Config, NormTraits>",
            f"{wgmma.kernel(_as_gemm(problem), config).definitions}\n{traits}",
            prepares=problem.opens_board,
        )
