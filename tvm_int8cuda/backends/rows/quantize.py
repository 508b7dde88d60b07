"""Guards for quantize.cuh."""

from dataclasses import dataclass

from ...problems import FindRange
from ...problems.quantize import FlatProblem
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment
from ..source import C_TYPES


@dataclass(frozen=True)
class Stream(Config):
    kind = "stream"

    vector: int  # elements that one load fetches


class FusedQuantize(Backend[FlatProblem, Stream]):
    name = "cuda"
    takes = (FlatProblem,)
    config_kinds = (Stream,)

    def refusal(self, problem: FlatProblem, gpu: Gpu) -> str | None:
        if not gpu.has_int8_tensor_cores:
            return f"the fused quantization needs sm_75 or later, not {gpu.name}"
        return None

    def configs(self, problem: FlatProblem, gpu: Gpu, typical: FlatProblem) -> list[Stream]:
        return [Stream(alignment(problem.ragged_width or problem.elements, 8))]

    def config_refusal(
        self, problem: FlatProblem, config: Stream, gpu: Gpu, typical: FlatProblem
    ) -> str | None:
        widest = alignment(problem.ragged_width or problem.elements)
        return config.outside(vector=[n for n in (1, 2, 4, 8) if n <= widest])

    def kernel(self, problem: FlatProblem, config: Stream, gpu: Gpu) -> Kernel:
        function = "find_range" if isinstance(problem, FindRange) else "dynamic_quantize"
        return Kernel(
            problem, "rows/quantize.cuh", f"{function}<{C_TYPES[problem.dtype]}, {config.vector}>"
        )
