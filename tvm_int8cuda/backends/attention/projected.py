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

    teams: int  # that take turns on tiles
    warpgroups: int  # in a team
    stages: int
    holds_weights: bool = False  # all of a block's stay in shared memory
    cluster: int = 1  # blocks that share a tile

    def shared_bytes(self, problem: ProjectedAttention) -> int:
        attention, size = problem.attention, problem.attention.head_size
        weights = (_k_tiles(problem) if self.holds_weights else self.stages) * 3 * size * _DEPTH
        tokens = self.stages * (MOST_TOKENS // self.cluster * _DEPTH + 16)
        has_positions = bool(attention.band or attention.bias or problem.heads)
        keys = MOST_TOKENS * (4 + 4 * bool(attention.band) + has_positions) + 32
        team = MOST_TOKENS * 4 * size + keys + 24 + 32 * self.warpgroups * attention.range
        columns = 3 * size * (12 if _has_offset(problem) else 8)
        return weights + tokens + self.teams * team + columns + 64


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
        if e.b_zero or e.group_scales or e.out_zero or e.table:
            return "the projection has zero points, a table, or a scale for each group"
        if attention.zero_points or attention.roundings or attention.rounds_masked:
            return "the attention has zero points, or rounds its scores"
        if attention.dtype == "uint8" or (attention.dtype in BYTES) != (
            attention.probability_dtype in BYTES
        ):
            return "both products must be of int8, or both of fp16"
        if attention.mask and attention.mask[1:] != (1, 1):
            return "its mask differs by head or by query"
        if attention.grid or (attention.bias and attention.bias[0] != 1):
            return "what it adds to the scores differs by entry of the batch"
        if heads := problem.heads:
            if heads.norm or heads.rotary_size != heads.head_size or heads.tables != 1:
                return "heads must turn whole, with no norm, by one table for the batch"
            if heads.head_size == 32 and not heads.interleaved:
                return "no thread holds both halves of a head of 32"
        return None

    def configs(
        self, problem: ProjectedAttention, gpu: Gpu, typical: ProjectedAttention
    ) -> list[Teams]:
        def fitted(teams: int, warpgroups: int, cluster: int = 1, may_hold: bool = True) -> Teams:
            sized = (
                Teams(teams, warpgroups, stages, holds, cluster)
                for holds in (may_hold, False)
                for stages in (6, 5, 4, 3)
            )
            return next(c for c in sized if c.shared_bytes(problem) <= gpu.shared_bytes)

        attention, batch = typical.attention, dims.largest(problem.attention.batch)
        turns, halves = fitted(2 if attention.head_size == 64 else 3, 1), fitted(1, 1, cluster=2)
        together = fitted(1, 2, may_hold=False)
        if attention.range and 2 * batch * attention.heads > RANGE_SLOTS:
            return [turns, together]
        # While the GPU holds all items at once, what counts is how soon one is done.
        per_tile = max(MOST_TOKENS // dims.largest(attention.keys), 1)
        items = ceil_div(dims.largest(attention.batch), per_tile) * attention.heads
        if 2 * items * attention.head_size <= 64 * gpu.sm_count:
            return [halves, turns, together]
        return [together, turns, halves] if items <= gpu.sm_count else [turns, together, halves]

    def kernel(self, problem: ProjectedAttention, config: Teams, gpu: Gpu) -> Kernel:
        gemm, attention = problem.gemm, problem.attention
        types = {
            "Atom": wgmma_atom(3 * attention.head_size, gemm.a_dtype, gemm.b_dtype),
            "Out": C_TYPES[attention.out_dtype],
        }
        values = {
            "HeadSize": attention.head_size,
            "Teams": config.teams,
            "Warpgroups": config.warpgroups,
            "Cluster": config.cluster,
            "Stages": config.stages,
            "HeldTiles": _k_tiles(problem) if config.holds_weights else 0,
            "Offset": _has_offset(problem),
            "RowScales": gemm.epilogue.row_scales,
            "MayOverflow": problem.may_overflow,
            "Bytes": attention.dtype in BYTES,
            "TopWeight": 127 if attention.probability_dtype == "int8" else 255,
            "KeyMask": attention.mask is not None,
            "Band": attention.band is not None,
            "ScoreBias": attention.bias is not None,
            "Rotates": problem.heads is not None,
            "Interleaved": bool(problem.heads and problem.heads.interleaved),
            "SharedAngles": problem.shared_angles,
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
