"""Configs and guards for projected_attention.cuh."""

from dataclasses import dataclass

from ...problems import ProjectedAttention
from ...problems.base import BYTES, RANGE_SLOTS
from ...problems.kinds.projected_attention import MOST_TOKENS
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment, ceil_div
from ..source import C_TYPES, config_struct, wgmma_atom

_DEPTH = 128  # bytes of a k-tile


def _k_tiles(problem: ProjectedAttention) -> int:
    return ceil_div(dims.largest(problem.gemm.k), _DEPTH)


def _has_offset(problem: ProjectedAttention) -> bool:
    return problem.gemm.epilogue.offset or problem.gemm.epilogue.a_params


@dataclass(frozen=True)
class Teams(Config):
    kind = "projected_attention"

    columns: int  # of each of Q, K and V, for one block
    teams: int  # that take turns on tiles
    warpgroups: int  # in a team
    stages: int
    holds_weights: bool = False  # all of a block's stay in shared memory
    cluster: int = 1  # blocks that share a tile
    looks_ahead: bool = False

    def shared_bytes(self, problem: ProjectedAttention) -> int:
        weights = (
            (_k_tiles(problem) if self.holds_weights else self.stages) * 3 * self.columns * _DEPTH
        )
        team = MOST_TOKENS * (4 * self.columns + 4) + 56 + 32 * self.warpgroups
        columns = 3 * self.columns * (12 if _has_offset(problem) else 8)
        return (
            weights
            + self.stages * (MOST_TOKENS // self.cluster * _DEPTH + 16)
            + self.teams * team
            + columns
            + 80
        )


class FusedProjections(Backend[ProjectedAttention, Teams]):
    name = "cutlass"
    takes = (ProjectedAttention,)
    config_kinds = (Teams,)

    def refusal(self, problem: ProjectedAttention, gpu: Gpu) -> str | None:
        gemm, attention, e = problem.gemm, problem.attention, problem.gemm.epilogue
        if not gpu.has_wgmma:
            return "wgmma needs sm_90"
        if dims.bounds(attention.keys)[0] > MOST_TOKENS:
            return f"a sequence has more than {MOST_TOKENS} tokens"
        if attention.head_size not in (32, 64):
            return "heads must be 32 or 64 columns"
        if gemm.is_float or not gemm.constant_b or alignment(gemm.k) < 16:
            return "the weights must be constant bytes, in rows that are multiples of 16"
        if e.b_zero or e.group_scales or e.out_zero:
            return "the projection has zero points, or a scale for each group"
        if attention.zero_points or attention.roundings or attention.rounds_masked:
            return "the attention has zero points, or rounds its scores"
        if attention.dtype == "uint8" or (attention.dtype in BYTES) != (
            attention.probability_dtype in BYTES
        ):
            return "both products must be of int8, or both of fp16"
        if attention.band or attention.bias or (attention.mask and attention.mask[1:] != (1, 1)):
            return "it takes only a mask of the keys"
        return None

    def configs(
        self, problem: ProjectedAttention, gpu: Gpu, typical: ProjectedAttention
    ) -> list[Teams]:
        size, attention = problem.attention.head_size, typical.attention
        fitting = []
        for teams, cluster in (2 if size == 64 else 3, 1), (1, 2):
            sized = (
                Teams(size, teams, 1, stages, held, cluster)
                for held in (True, False)
                for stages in (6, 5, 4, 3)
            )
            fitting.append(next(c for c in sized if c.shared_bytes(problem) <= gpu.shared_bytes))
        persistent, halves = fitting
        if (
            attention.range
            and 2 * dims.largest(problem.attention.batch) * attention.heads > RANGE_SLOTS
        ):
            return [persistent]
        # Halves finish sooner while the GPU holds them all at once.
        tiles = ceil_div(
            dims.largest(attention.batch),
            MOST_TOKENS // min(dims.largest(attention.keys), MOST_TOKENS),
        )
        is_small = 2 * tiles * attention.heads * size <= 64 * gpu.sm_count
        return [halves, persistent] if is_small else [persistent, halves]

    def kernel(self, problem: ProjectedAttention, config: Teams, gpu: Gpu) -> Kernel:
        gemm, attention = problem.gemm, problem.attention
        types = {
            "Atom": wgmma_atom(3 * config.columns, gemm.a_dtype, gemm.b_dtype),
            "Out": C_TYPES[attention.out_dtype],
        }
        values = {
            "HeadSize": attention.head_size,
            "Columns": config.columns,
            "Teams": config.teams,
            "Warpgroups": config.warpgroups,
            "Cluster": config.cluster,
            "LooksAhead": config.looks_ahead,
            "Stages": config.stages,
            "HeldTiles": _k_tiles(problem) if config.holds_weights else 0,
            "Offset": _has_offset(problem),
            "RowScales": gemm.epilogue.row_scales,
            "MayOverflow": problem.may_overflow,
            "Bytes": attention.dtype in BYTES,
            "TopWeight": 127 if attention.probability_dtype == "int8" else 255,
            "KeyMask": attention.mask is not None,
            "Ragged": attention.ragged,
            "EmptyRowsZero": attention.empty_rows_zero,
            "OutZero": attention.out_zero,
            "Range": attention.range,
        }
        return Kernel(
            problem,
            "attention/projected_attention.cuh",
            "projected_attention<Config, kSharedBytes>",
            config_struct(types, values),
            shared_bytes=config.shared_bytes(problem),
        )
