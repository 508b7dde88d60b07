"""Guards for quantize.cuh."""

from dataclasses import dataclass

from ...gpu import Gpu
from ...problems import FindRange
from ...problems.quantize import FlatProblem
from ..base import C_TYPES, Backend, Config, Kernel, alignment


@dataclass(frozen=True)
class Stream(Config):
    kind = "stream"

    vector: int  # elements that one load fetches


class FusedQuantize(Backend):
    name = "cuda"

    def refusal(self, problem: FlatProblem, gpu: Gpu) -> str | None:
        if not gpu.has_int8_tensor_cores:
            return f"the fused quantization needs sm_75 or later, not {gpu.name}"
        return None

    def configs(self, problem: FlatProblem, gpu: Gpu, typical: FlatProblem) -> list[Config]:
        return [Stream(alignment(problem.elements, 8))]

    def kernel(self, problem: FlatProblem, config: Stream, gpu: Gpu) -> Kernel:
        function = "find_range" if isinstance(problem, FindRange) else "dynamic_quantize"
        return Kernel(
            "fused/quantize.cuh", f"{function}<{C_TYPES[problem.dtype]}, {config.vector}>"
        )
