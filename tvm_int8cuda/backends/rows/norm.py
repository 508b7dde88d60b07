"""Configs and guards for norm.cuh."""

from dataclasses import dataclass

from ...problems import Norm
from ...problems.kinds.norm import ROTATIONS
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment
from ..source import C_TYPES, config_struct


@dataclass(frozen=True)
class Rows(Config):
    kind = "norm"

    warps: int  # rows that a block takes at a time


def _vector(width: int) -> int:
    """The widest load that keeps all 32 lanes busy, if it has 4 elements; else the widest."""
    return alignment(width // 32, 8) if width % 128 == 0 else alignment(width, 8)


class FusedNorm(Backend[Norm, Rows]):
    name = "cuda"
    takes = (Norm,)
    config_kinds = (Rows,)

    def refusal(self, problem: Norm, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if problem.width > 4096:
            return "rows of more than 4096 elements do not fit a warp's registers"
        if problem.rotation and (
            problem.rotation not in ROTATIONS or problem.width % problem.rotation
        ):
            return f"it cannot rotate {problem.rotation} of {problem.width} columns at a time"
        return None

    def configs(self, problem: Norm, gpu: Gpu, typical: Norm) -> list[Rows]:
        per_sm = dims.largest(typical.rows) / gpu.sm_count
        return [Rows(warps) for warps in ((4, 2, 8) if per_sm < 8 else (8, 4, 2))]

    def config_refusal(self, problem: Norm, config: Rows, gpu: Gpu, typical: Norm) -> str | None:
        return config.outside(warps=(1, 2, 4, 8))

    def kernel(self, problem: Norm, config: Rows, gpu: Gpu) -> Kernel:
        types = {"Out": C_TYPES[problem.out_dtype], "Quantized": C_TYPES[problem.quantized_dtype]}
        types["Sum"] = C_TYPES[problem.sum_dtype]
        values = {
            "Centres": problem.centres,
            "Width": problem.width,
            "Vector": _vector(problem.width),
            "Warps": config.warps,
            "Rotation": problem.rotation,
            "OutZero": problem.out_zero,
            "Range": problem.range,
            "Smoothed": problem.smoothed,
            "RowScales": problem.row_scales,
            "Ragged": problem.ragged,
            "Unpacks": problem.unpacks,
        }
        terms = ", ".join(
            f"Term<{C_TYPES[t.dtype]}, {C_TYPES[t.index_dtype]}, {int(t.period != problem.rows)}, "
            f"{int(t.placed)}>"
            for t in problem.terms
        )
        return Kernel(
            problem, "rows/norm.cuh", f"norm<Config, {terms}>", config_struct(types, values)
        )
