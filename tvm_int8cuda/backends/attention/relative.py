"""Guards for relative.cuh."""

from dataclasses import dataclass

import numpy as np

from ...problems.kinds.relative import RelativeScores
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel
from ..source import C_TYPES, config_struct


@dataclass(frozen=True)
class Diagonals(Config):
    kind = "relative"


class FusedRelative(Backend[RelativeScores, Diagonals]):
    name = "cutlass"
    takes = (RelativeScores,)
    config_kinds = (Diagonals,)

    def refusal(self, problem: RelativeScores, gpu: Gpu) -> str | None:
        if not gpu.has_int8_tensor_cores:
            return f"{gpu.name} has no int8 tensor cores"
        counts = problem.head_size, *problem.widths, *problem.offsets
        if any(count * np.dtype(problem.dtype).itemsize % 16 for count in counts):
            return "a head of Q or K is not whole runs of 16 bytes"
        return None

    def configs(
        self, problem: RelativeScores, gpu: Gpu, typical: RelativeScores
    ) -> list[Diagonals]:
        return [Diagonals()]

    def kernel(self, problem: RelativeScores, config: Diagonals, gpu: Gpu) -> Kernel:
        values = {"HeadSize": problem.head_size, "Ragged": problem.ragged}
        definitions = config_struct({"T": C_TYPES[problem.dtype]}, values)
        return Kernel(problem, "attention/relative.cuh", "relative_scores<Config>", definitions)
