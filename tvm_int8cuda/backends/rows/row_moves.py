"""Configs and guards for quantize_rows.cuh and pack_tokens.cuh."""

from dataclasses import dataclass

import numpy as np

from ...problems import MoveRows, PlaceTokens, QuantizeRows
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment, ceil_div
from ..source import C_TYPES, config_struct

RowProblem = QuantizeRows | PlaceTokens | MoveRows


@dataclass(frozen=True)
class RowWarps(Config):
    kind = "row_warps"

    warps: int = 4  # in a block


def _quantize_rows(problem: QuantizeRows, config: RowWarps) -> Kernel:
    vector = alignment(problem.group, 8)
    vectors = problem.group // vector
    values = {
        "Group": problem.group,
        "Vector": vector,
        "Lanes": min(32, 1 << (ceil_div(vectors, 2) - 1).bit_length()),
        "Warps": config.warps,
        "Smoothed": problem.smoothed,
    }
    definitions = config_struct({"In": C_TYPES[problem.dtype]}, values)
    return Kernel(problem, "rows/quantize_rows.cuh", "quantize_rows<Config>", definitions)


class RowMoves(Backend[RowProblem, RowWarps]):
    name = "cuda"
    takes = (QuantizeRows, PlaceTokens, MoveRows)
    config_kinds = (RowWarps,)

    def configs(self, problem: RowProblem, gpu: Gpu, typical: RowProblem) -> list[RowWarps]:
        return [RowWarps(n) for n in ((4,) if isinstance(problem, PlaceTokens) else (4, 8, 2))]

    def kernel(self, problem: RowProblem, config: RowWarps, gpu: Gpu) -> Kernel:
        if isinstance(problem, QuantizeRows):
            return _quantize_rows(problem, config)
        bits, is_float = 8 * np.dtype(problem.dtype).itemsize, problem.dtype.startswith("float")
        if isinstance(problem, PlaceTokens):
            one, most = np.array([1, problem.largest_value], problem.dtype).view(f"uint{bits}")
            rule = f"{int(is_float)}, {problem.leading}, {problem.trailing}, {one}ull, {most}ull"
            function = f"place_tokens<Sequence<uint{bits}_t, {rule}>>"
        else:
            vector_bytes = alignment(problem.sizes["row_bytes"])
            function = f"move_rows<{vector_bytes}, {config.warps}, {int(problem.unpacks)}>"
        return Kernel(problem, "rows/pack_tokens.cuh", function)
