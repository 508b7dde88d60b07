"""Guards for quantize.cuh."""

from dataclasses import dataclass

from ...problems import FindRange
from ...problems.kinds.quantize import FlatProblem
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment
from ..source import C_TYPES


@dataclass(frozen=True)
class VectorWidth(Config):
    kind = "stream"

    vector: int  # elements that one load fetches


class FusedQuantize(Backend[FlatProblem, VectorWidth]):
    name = "cuda"
    takes = (FlatProblem,)
    config_kinds = (VectorWidth,)

    def configs(self, problem: FlatProblem, gpu: Gpu, typical: FlatProblem) -> list[VectorWidth]:
        return [VectorWidth(alignment(problem.ragged_width or problem.elements, 8))]

    def config_refusal(
        self, problem: FlatProblem, config: VectorWidth, gpu: Gpu, typical: FlatProblem
    ) -> str | None:
        widest = alignment(problem.ragged_width or problem.elements)
        return config.outside(vector=[n for n in (1, 2, 4, 8) if n <= widest])

    def kernel(self, problem: FlatProblem, config: VectorWidth, gpu: Gpu) -> Kernel:
        function = "find_range" if isinstance(problem, FindRange) else "dynamic_quantize"
        return Kernel(
            problem, "rows/quantize.cuh", f"{function}<{C_TYPES[problem.dtype]}, {config.vector}>"
        )
