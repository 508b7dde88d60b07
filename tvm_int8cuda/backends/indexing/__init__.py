"""Kernels whose reads or writes go where values say: a detector's last steps, and scatters."""

from dataclasses import dataclass

import numpy as np

from ...problems import NonZero, RoiAlign, SampleGrid, Scatter, Suppress, TopK
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment, ceil_div, workspace_bytes
from ..source import C_TYPES

IndexingProblem = TopK | NonZero | Scatter | Suppress | RoiAlign | SampleGrid
_MOST_SHARED_KEYS = 2048
_FLAG_TILE = 8192
_NUMBERS = {"f": "kFloat", "i": "kSigned", "u": "kUnsigned"}


@dataclass(frozen=True)
class RowBlock(Config):
    kind = "row_block"

    threads: int = 0  # that search one row; 0 if the kernel has no such choice


def _call(function: str, *arguments: object) -> str:
    words = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{function}<{', '.join(words)}>"


def _top_k(problem: TopK, threads: int) -> Kernel:
    dtype, room = np.dtype(problem.dtype), 1 << (dims.largest(problem.k) - 1).bit_length()
    in_shared, key_bytes = room <= _MOST_SHARED_KEYS, 16 if dtype.itemsize == 8 else 8
    number = f"uint{8 * dtype.itemsize}_t", f"Number::{_NUMBERS[dtype.kind]}"
    function = _call("top_k", *number, problem.smallest, threads, room, in_shared)
    workspace = 0 if in_shared else workspace_bytes([problem.rows * room * key_bytes])
    return Kernel(problem, "indexing/top_k.cuh", function, workspace=workspace)


def _nonzero(problem: NonZero) -> Kernel:
    tiles = ceil_div(dims.largest(problem.length), _FLAG_TILE)
    function, workspace = _call("nonzero", min(tiles, 2), _FLAG_TILE), workspace_bytes([4 * tiles])
    return Kernel(problem, "indexing/nonzero.cuh", function, "", workspace, prepares=tiles > 1)


class Indexing(Backend[IndexingProblem, RowBlock]):
    name = "cuda"
    takes = (TopK, NonZero, Scatter, Suppress, RoiAlign, SampleGrid)
    config_kinds = (RowBlock,)

    def refusal(self, problem: IndexingProblem, gpu: Gpu) -> str | None:
        if dims.largest(dims.product(problem.outputs["out"].shape)) >= 2**31 - 2**16:
            return "it has 2^31 or more elements"
        return super().refusal(problem, gpu)

    def configs(
        self, problem: IndexingProblem, gpu: Gpu, typical: IndexingProblem
    ) -> list[RowBlock]:
        if not isinstance(typical, TopK | Suppress):
            return [RowBlock()]
        rows = dims.product(typical.outputs["out"].largest_shape[:-1])
        # With many rows, small blocks waste less of their time at barriers.
        share = 4 if dims.largest(rows) <= 2 * gpu.sm_count else 32
        wanted = dims.largest(typical.length) / share
        choices = sorted((32, 128, 256, 1024), key=lambda n: abs(np.log(n / wanted)))
        return [RowBlock(threads) for threads in choices]

    def kernel(self, problem: IndexingProblem, config: RowBlock, gpu: Gpu) -> Kernel:
        if isinstance(problem, TopK):
            return _top_k(problem, config.threads)
        if isinstance(problem, NonZero):
            return _nonzero(problem)
        if isinstance(problem, Suppress):
            function = _call("suppress", problem.centred, config.threads)
            return Kernel(problem, "indexing/suppress.cuh", function)
        if isinstance(problem, Scatter):
            c_type = (C_TYPES | {"float64": "double"})[problem.dtype]
            function = _call("scatter", c_type, f"Combine::{problem.reduction}")
            return Kernel(problem, "indexing/scatter.cuh", function, prepares=True)
        if isinstance(problem, SampleGrid):
            vector = alignment(problem.channels, 32 // np.dtype(problem.dtype).itemsize)
            given = C_TYPES[problem.dtype], vector, problem.aligned, problem.border
            return Kernel(problem, "indexing/sample_grid.cuh", _call("sample_grid", *given))
        how = problem.samples, problem.takes_max, problem.widens
        function = _call("roi_align", alignment(problem.channels, 4), *how)
        return Kernel(problem, "indexing/roi_align.cuh", function)
