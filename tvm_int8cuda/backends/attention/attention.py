"""Configs and guards for attention_mma.cuh, attention_wgmma.cuh and attention_wgmma_fp16.cuh."""

from dataclasses import dataclass, replace

import numpy as np

from ...problems import Attention
from ...problems.base import BYTES
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment, ceil_div
from ..source import C_TYPES, config_struct, wgmma_atom


def _columns(problem: Attention) -> int:
    """A head, filled up to a multiple of 32 bytes."""
    multiple = 32 // np.dtype(problem.dtype).itemsize
    return ceil_div(problem.head_size, multiple) * multiple


def _alignment(problem: Attention) -> int:
    """Of every head of Q, K and V, in bytes."""
    counts = problem.head_size, *problem.widths, *problem.offsets
    return min(alignment(count * np.dtype(problem.dtype).itemsize) for count in counts)


def _reads_matrices(problem: Attention) -> bool:
    return bool(problem.bias or (problem.mask and problem.mask[2] != 1))


def _grid_bytes(problem: Attention, warps: int) -> int:
    """As in grid_terms.cuh."""
    return 16 + warps * 64 * (ceil_div(sum(problem.grid) - 8, 16) * 16 + 8) if problem.grid else 0


def _key_metadata_bytes(problem: Attention, keys: int) -> int:
    return 4 * keys * (1 + bool(problem.band) + problem.needs_places) + 32


@dataclass(frozen=True)
class MmaTiling(Config):
    kind = "attention"

    keys: int  # that one warp scores at a time
    key_warps: int
    row_warps: int  # each takes 16 queries
    occupancy: int
    one_chunk: bool  # all keys fit at once; otherwise any number of them streams past

    def shared_bytes(self, problem: Attention) -> int:
        pitch = _columns(problem) * np.dtype(problem.dtype).itemsize + 16
        partials = self.row_warps * (self.key_warps - 1) * _columns(problem) * 64
        warps = self.row_warps * self.key_warps
        chunk = self.keys * self.key_warps
        metadata = _key_metadata_bytes(problem, chunk) * (1 if self.one_chunk else 2)
        return (
            2 * chunk * pitch + metadata + partials + 136 * warps + 16 + _grid_bytes(problem, warps)
        )


@dataclass(frozen=True)
class WgmmaTiling(Config):
    kind = "attention_wgmma"

    keys: int  # at most
    occupancy: int

    def shared_bytes(self, problem: Attention) -> int:
        key_terms = 4 * self.keys if problem.zero_points else 16
        return 256 * self.keys + 2 * _key_metadata_bytes(problem, self.keys) + key_terms + 32


@dataclass(frozen=True)
class WgmmaFp16Tiling(Config):
    kind = "attention_halves"

    keys: int  # in a chunk
    warpgroups: int  # each takes 64 queries
    occupancy: int
    one_chunk: bool

    def shared_bytes(self, problem: Attention) -> int:
        queries = 64 * self.warpgroups * (2 * problem.head_size + 16)
        stage = 4 * self.keys * problem.head_size + _key_metadata_bytes(problem, self.keys)
        return queries + 2 * stage + 32 * self.warpgroups

    def registers(self, problem: Attention) -> int:
        """A thread's, roughly. With one chunk, the queries and the outputs are never both live."""
        size = problem.head_size
        if self.one_chunk:
            return 44 + max(self.keys // 2 + size // 4, self.keys // 4 + size // 2)
        return 32 + self.keys // 2 + 3 * size // 4 + 12 * _reads_matrices(problem)


@dataclass(frozen=True)
class TmaTiling(Config):
    kind = "attention_tma"

    keys: int  # in a chunk
    warpgroups: int
    stages: int

    def shared_bytes(self, problem: Attention) -> int:
        stage = self.keys * (4 * problem.head_size + 4) + 20
        own = self.warpgroups * (128 * problem.head_size + 48)
        return self.stages * stage + own + 16 + _grid_bytes(problem, 4 * self.warpgroups)


AnyConfig = MmaTiling | WgmmaTiling | WgmmaFp16Tiling | TmaTiling


def _tma_configs(problem: Attention, gpu: Gpu, queries: int) -> list[TmaTiling]:
    if not gpu.has_wgmma or problem.probability_dtype in BYTES or problem.head_size not in (32, 64):
        return []
    if problem.band or _reads_matrices(problem):
        return []
    if problem.grid:  # its terms take the place of some stages
        every = (TmaTiling(128, 3, stages) for stages in (6, 5, 4, 3))
        return [c for c in every if c.shared_bytes(problem) <= gpu.shared_bytes][:1]
    if problem.head_size == 32:
        return [TmaTiling(128, 3, 8), TmaTiling(96, 4, 12)]
    three, four = TmaTiling(128, 3, 6), TmaTiling(64, 4, 11)
    # Just past three fragments, a warpgroup for each was measured to be faster.
    return [four, three] if 192 < queries <= 224 and not problem.ragged else [three, four]


def _wgmma_fp16_configs(problem: Attention, gpu: Gpu, typical: Attention) -> list[WgmmaFp16Tiling]:
    if not gpu.has_wgmma or problem.probability_dtype in BYTES or problem.head_size % 32:
        return []
    if problem.grid:
        return []
    queries, length = dims.largest(typical.queries), dims.largest(typical.keys)
    chunks = [(32 * ceil_div(length, 32), True)] if length <= 128 else []
    chunks += [(keys, False) for keys in (128, 96, 64)]
    found = []
    for keys, one_chunk in chunks:
        for warpgroups in (2, 1, 3):
            config = WgmmaFp16Tiling(keys, warpgroups, 1, one_chunk)
            by_registers = 512 // config.registers(problem) // warpgroups
            by_memory = (gpu.shared_bytes + 1024) // (config.shared_bytes(problem) + 1024)
            if config.registers(problem) < 256 and min(by_registers, by_memory):
                found.append(replace(config, occupancy=min(by_registers, by_memory, 6)))

    def cost(c: WgmmaFp16Tiling) -> float:
        """The scores computed, plus overhead for each chunk, of which more warps hide more."""
        rows = 64 * c.warpgroups
        seen = min(length, sum(problem.band) + rows + c.keys // 2) if problem.band else length
        work = ceil_div(queries, rows) * ceil_div(seen, c.keys) * (rows + 32) * (c.keys + 24)
        blocks = max(dims.largest(typical.batch) * problem.heads * ceil_div(queries, rows), 1)
        slots = gpu.sm_count * c.occupancy
        idle = ceil_div(blocks, slots) * slots / blocks
        latency = 1 + 1 / (c.occupancy * c.warpgroups) + 0.3 / c.occupancy - 0.1 * c.one_chunk
        return idle * work * latency

    return sorted(found, key=cost)


def _wgmma_configs(problem: Attention, gpu: Gpu, length: int) -> list[WgmmaTiling]:
    keys = 64 * ceil_div(length, 64)
    if not gpu.has_wgmma or problem.dtype not in BYTES or problem.head_size != 64 or keys > 384:
        return []
    if _alignment(problem) < 16:
        return []
    # A thread needs a register for every other key, and about 60 more.
    return [WgmmaTiling(keys, occupancy) for occupancy in ((3, 4) if keys <= 128 else (2,))]


class FusedAttention(Backend[Attention, AnyConfig]):
    name = "cutlass"
    takes = (Attention,)
    config_kinds = (MmaTiling, WgmmaTiling, WgmmaFp16Tiling, TmaTiling)

    def refusal(self, problem: Attention, gpu: Gpu) -> str | None:
        if not gpu.has_int8_tensor_cores:
            return f"{gpu.name} has no int8 tensor cores"
        if problem.head_size % 8 or problem.head_size > 256:
            return f"the head size {problem.head_size} is not a multiple of 8 up to 256"
        if _alignment(problem) < 8 * np.dtype(problem.dtype).itemsize:
            return "Q, K or V does not start at a multiple of 8 columns"
        if problem.ragged and problem.queries != problem.keys:
            return "a ragged batch needs as many queries as keys"
        if problem.grid and (problem.dtype in BYTES or not self.configs(problem, gpu, problem)):
            return "a grid's terms need fp16, and room in shared memory"
        return None

    def configs(self, problem: Attention, gpu: Gpu, typical: Attention) -> list[AnyConfig]:
        length = dims.largest(typical.keys)
        # Wide heads leave fewer registers for scores.
        most = 128 if problem.head_size <= 128 else 64
        streamed = [keys for keys in (128, 64, 32) if keys <= most]
        candidates = [
            self._tiling(problem, gpu, keys, key_warps, row_warps, one_chunk=True)
            for key_warps in (1, 2, 3, 4)
            for row_warps in (1, 2, 4, 8)
            if (keys := 32 * ceil_div(length, 32 * key_warps)) <= most
            and keys * (key_warps - 1) < length
            and 4 <= key_warps * row_warps <= 12
        ]
        candidates += [self._tiling(problem, gpu, keys, 1, 4, one_chunk=False) for keys in streamed]
        legal = [c for c in candidates if c.shared_bytes(problem) <= gpu.shared_bytes]
        by_warps = sorted(legal, key=lambda c: self._estimate(typical, c, gpu))
        by_warpgroups: list[AnyConfig] = [
            *_wgmma_configs(problem, gpu, length),
            *_wgmma_fp16_configs(problem, gpu, typical),
        ]
        if streaming := _tma_configs(problem, gpu, dims.largest(typical.queries)):
            if length > 128:
                return [*streaming, *by_warpgroups, *by_warps]
            by_warpgroups[1:1] = streaming
        # With few rows, latency counts, and warps that split the keys among them finish sooner.
        rows = dims.largest(typical.batch * typical.heads * typical.queries)
        # mma.sync also wins where it pads the keys less, and where fp16 scores get a dense mask.
        wastes = length <= 96 and 0 < length % 64 <= 32
        adds = problem.dtype not in BYTES and _reads_matrices(problem)
        if rows >= 48 * gpu.sm_count and not (wastes or adds):
            return [*by_warpgroups, *by_warps]
        return [*by_warps[:2], *by_warpgroups, *by_warps[2:]]

    @staticmethod
    def _tiling(
        problem: Attention, gpu: Gpu, keys: int, key_warps: int, row_warps: int, one_chunk: bool
    ) -> MmaTiling:
        registers = 44 + keys // 2 + _columns(problem) * (1 if one_chunk else 2) * 5 // 16
        registers += problem.head_size // 8 if problem.dtype == "float16" else 0
        registers += 6 * problem.zero_points + 3 * (problem.roundings + problem.rounds_masked)
        registers += 8 * (bool(problem.band) + bool(problem.bias) + problem.ragged)
        registers += 16 * bool(problem.grid)
        # Each of an SM's four register files holds 512 for every lane.
        by_registers = 4 * min(512 // registers, 8) // (key_warps * row_warps)
        shared = MmaTiling(keys, key_warps, row_warps, 1, one_chunk).shared_bytes(problem)
        occupancy = max(1, min(by_registers, gpu.shared_bytes // (shared + 1024), 4))
        return MmaTiling(keys, key_warps, row_warps, occupancy, one_chunk)

    @staticmethod
    def _estimate(problem: Attention, c: MmaTiling, gpu: Gpu) -> float:
        """Cycles, roughly: the busiest SM's work, and the latency of one block."""
        batch, queries, keys = map(dims.largest, (problem.batch, problem.queries, problem.keys))
        blocks = batch * problem.heads * ceil_div(queries, 16 * c.row_warps)
        if problem.band and not c.one_chunk:
            keys = min(keys, sum(problem.band) + 16 * c.row_warps + c.keys)
        passes = (
            1
            if c.one_chunk
            else (1 + (problem.probability_dtype in BYTES)) * ceil_div(keys, c.keys)
        )
        warp = passes * (6 * c.keys + 100 * (not c.one_chunk)) + 300 + 100 * (c.key_warps - 1)
        rounds, warps = ceil_div(blocks, gpu.sm_count), c.row_warps * c.key_warps
        loading = 2 * keys  # each block fetches all of K and V
        waiting = 1000 * (rounds - 1) * (c.occupancy == 1)  # no other block works meanwhile
        first = warp + 8 * keys / warps
        return rounds * (warps / 4 * warp + loading / c.occupancy) + waiting + first

    def config_refusal(
        self, problem: Attention, config: AnyConfig, gpu: Gpu, typical: Attention
    ) -> str | None:
        length = dims.largest(typical.keys)
        if isinstance(config, WgmmaFp16Tiling | TmaTiling):
            return super().config_refusal(problem, config, gpu, typical)
        if isinstance(config, WgmmaTiling):
            if not _wgmma_configs(problem, gpu, length):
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
        fits = config.shared_bytes(problem) <= gpu.shared_bytes
        return None if fits else "it does not fit shared memory"

    def kernel(self, problem: Attention, config: AnyConfig, gpu: Gpu) -> Kernel:
        types = {
            "T": C_TYPES[problem.dtype],
            "P": C_TYPES[problem.probability_dtype],
            "Out": C_TYPES[problem.out_dtype],
        }
        values = {
            "HeadSize": problem.head_size,
            "Keys": config.keys,
            "KeyMask": problem.mask is not None and problem.mask[2] == 1,
            "FullMask": problem.mask is not None and problem.mask[2] != 1,
            "Band": problem.band is not None,
            "Bias": problem.bias is not None,
            "EvenKeys": _reads_matrices(problem) and alignment(problem.keys) > 1,
            "Grouped": problem.group > 1,
            "Ragged": problem.ragged,
            "EmptyRowsZero": problem.empty_rows_zero,
            "ZeroPoints": problem.zero_points,
            "Roundings": problem.roundings,
            "RoundsMasked": problem.rounds_masked,
            "OutZero": problem.out_zero,
            "Range": problem.range,
            **dict(zip(("GridHeight", "GridWidth"), problem.grid or (0, 0), strict=True)),
        }
        if not isinstance(config, TmaTiling):
            values["Occupancy"] = config.occupancy
        if isinstance(config, TmaTiling):
            name = "attention_tma"
            values |= {"Warpgroups": config.warpgroups, "Stages": config.stages}
        elif isinstance(config, WgmmaTiling):
            name = "attention_wgmma"
            types["ScoreAtom"] = wgmma_atom(64, problem.dtype, problem.dtype, True)
            types["ValueAtom"] = wgmma_atom(64, problem.probability_dtype, problem.dtype, True)
        elif isinstance(config, WgmmaFp16Tiling):
            name = "attention_wgmma_fp16"
            values |= {"Warpgroups": config.warpgroups, "OneChunk": config.one_chunk}
        else:
            name = "attention_mma"
            values |= {
                "Alignment": _alignment(problem),
                "KeyWarps": config.key_warps,
                "RowWarps": config.row_warps,
                "OneChunk": config.one_chunk,
            }
        return Kernel(
            problem,
            f"attention/{name}.cuh",
            f"{name}<Config, kSharedBytes>",
            config_struct(types, values),
            shared_bytes=config.shared_bytes(problem),
        )
