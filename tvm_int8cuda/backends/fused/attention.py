"""Configs and guards for attention_mma.cuh and attention_wgmma.cuh."""

from dataclasses import dataclass

import numpy as np

from ...problems import Attention
from ...problems.base import BYTES
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, ceil_div
from ..source import C_TYPES, config_struct, wgmma_atom


@dataclass(frozen=True)
class Tiling(Config):
    kind = "attention"

    keys: int  # whose scores one warp holds
    key_warps: int
    row_warps: int  # each takes 16 queries
    occupancy: int
    one_chunk: bool  # all keys fit at once; otherwise two passes over any number of them

    def shared_bytes(self, problem: Attention) -> int:
        pitch = problem.head_size * np.dtype(problem.dtype).itemsize + 16
        partials = self.row_warps * (self.key_warps - 1) * problem.head_size * 64
        warps = self.row_warps * self.key_warps
        return self.keys * self.key_warps * (2 * pitch + 4) + partials + 136 * warps + 16


@dataclass(frozen=True)
class Warpgroup(Config):
    kind = "attention_wgmma"

    keys: int  # the most that it takes
    occupancy: int


def _warpgroups(problem: Attention, gpu: Gpu, length: int) -> list[Warpgroup]:
    keys = 64 * ceil_div(length, 64)
    if not gpu.has_wgmma or problem.dtype not in BYTES or problem.head_size != 64 or keys > 384:
        return []
    # A thread needs a register for every other key, and about 60 more.
    return [Warpgroup(keys, occupancy) for occupancy in ((3, 4) if keys <= 128 else (2,))]


class FusedAttention(Backend[Attention, Tiling | Warpgroup]):
    name = "cutlass"
    takes = (Attention,)
    config_kinds = (Tiling, Warpgroup)

    def refusal(self, problem: Attention, gpu: Gpu) -> str | None:
        size = np.dtype(problem.dtype).itemsize
        if not gpu.has_int8_tensor_cores:
            return f"{gpu.name} has no int8 tensor cores"
        if problem.head_size * size % 32 or problem.head_size > 128:
            return f"the head size {problem.head_size} is not a multiple of {32 // size} up to 128"
        if any(columns * size % 16 for columns in problem.widths + problem.offsets):
            return "Q, K or V is not aligned to 16 bytes"
        return None

    def configs(self, problem: Attention, gpu: Gpu, typical: Attention) -> list[Tiling | Warpgroup]:
        length = dims.largest(typical.keys)
        drawn = [
            self._tiling(problem, gpu, keys, key_warps, row_warps, one_chunk=True)
            for key_warps in (1, 2, 3, 4)
            for row_warps in (1, 2, 4, 8)
            if (keys := 32 * ceil_div(length, 32 * key_warps)) <= 128
            and keys * (key_warps - 1) < length
            and 4 <= key_warps * row_warps <= 12
        ]
        drawn += [self._tiling(problem, gpu, keys, 1, 4, one_chunk=False) for keys in (128, 64)]
        legal = [c for c in drawn if c.shared_bytes(problem) <= gpu.shared_bytes]
        by_warps = sorted(legal, key=lambda c: self._estimate(typical, c, gpu))
        by_warpgroups = _warpgroups(problem, gpu, length)
        # With few rows, latency counts, and warps that split the keys among them finish sooner.
        rows = dims.largest(typical.batch * typical.heads * typical.queries)
        if rows >= 32 * gpu.sm_count:
            return [*by_warpgroups, *by_warps]
        return [*by_warps[:2], *by_warpgroups, *by_warps[2:]]

    @staticmethod
    def _tiling(
        problem: Attention, gpu: Gpu, keys: int, key_warps: int, row_warps: int, one_chunk: bool
    ) -> Tiling:
        registers = 44 + keys // 2 + problem.head_size * (2 - one_chunk) * 5 // 16
        registers += problem.head_size // 8 * (problem.dtype == "float16")
        registers += 6 * problem.zero_points + 3 * (problem.roundings + problem.rounds_masked)
        # Each of an SM's four register files holds 512 for every lane.
        by_registers = 4 * min(512 // registers, 8) // (key_warps * row_warps)
        shared = Tiling(keys, key_warps, row_warps, 1, one_chunk).shared_bytes(problem)
        occupancy = max(1, min(by_registers, gpu.shared_bytes // (shared + 1024), 4))
        return Tiling(keys, key_warps, row_warps, occupancy, one_chunk)

    @staticmethod
    def _estimate(problem: Attention, c: Tiling, gpu: Gpu) -> float:
        """Cycles, roughly: the busiest SM's work, and the latency of one block."""
        batch, queries, keys = map(dims.largest, (problem.batch, problem.queries, problem.keys))
        blocks = batch * problem.heads * ceil_div(queries, 16 * c.row_warps)
        passes = 1 if c.one_chunk else 2 * ceil_div(keys, c.keys)
        warp = passes * 6 * c.keys + 300 + 100 * (c.key_warps - 1)
        rounds, warps = ceil_div(blocks, gpu.sm_count), c.row_warps * c.key_warps
        loading = 2 * keys  # each block fetches all of K and V
        return rounds * (warps / 4 * warp + loading / c.occupancy) + warp + 8 * keys / warps

    def config_refusal(
        self, problem: Attention, config: Tiling | Warpgroup, gpu: Gpu, typical: Attention
    ) -> str | None:
        length = dims.largest(typical.keys)
        if isinstance(config, Warpgroup):
            if not _warpgroups(problem, gpu, length):
                return "the wgmma kernel does not take this problem"
            return config.outside(
                keys=range(64 * ceil_div(length, 64), 385, 64), occupancy=range(1, 5)
            )
        if reason := config.outside(
            keys=(32, 64, 96, 128),
            key_warps=(1, 2, 3, 4) if config.one_chunk else (1,),
            row_warps=(1, 2, 4, 8),
            occupancy=range(1, 5),
        ):
            return reason
        if not 4 <= config.key_warps * config.row_warps <= 12:
            return "a block has 4 to 12 warps"
        if config.one_chunk and config.keys * config.key_warps < length:
            return f"{length} keys do not fit in one chunk"
        return (
            "it does not fit shared memory"
            if config.shared_bytes(problem) > gpu.shared_bytes
            else None
        )

    def kernel(self, problem: Attention, config: Tiling | Warpgroup, gpu: Gpu) -> Kernel:
        types = {
            "T": C_TYPES[problem.dtype],
            "P": C_TYPES[problem.probability_dtype],
            "Out": C_TYPES[problem.out_dtype],
        }
        values = {
            "HeadSize": problem.head_size,
            "Keys": config.keys,
            "Occupancy": config.occupancy,
            "KeyMask": problem.mask is not None and problem.mask[2] == 1,
            "FullMask": problem.mask is not None and problem.mask[2] != 1,
            "EmptyRowsZero": problem.empty_rows_zero,
            "ZeroPoints": problem.zero_points,
            "Roundings": problem.roundings,
            "RoundsMasked": problem.rounds_masked,
            "OutZero": problem.out_zero,
            "Range": problem.range,
        }
        if isinstance(config, Warpgroup):
            name = "attention_wgmma"
            types["ScoreAtom"] = wgmma_atom(64, problem.dtype, problem.dtype, True)
            types["ValueAtom"] = wgmma_atom(64, problem.probability_dtype, problem.dtype, True)
        else:
            name = "attention_mma"
            values |= {
                "KeyWarps": config.key_warps,
                "RowWarps": config.row_warps,
                "OneChunk": config.one_chunk,
            }
        return Kernel(problem, f"fused/{name}.cuh", f"{name}<Config>", config_struct(types, values))
