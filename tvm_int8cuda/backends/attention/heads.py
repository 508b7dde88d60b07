"""Guards for heads.cuh."""

from dataclasses import dataclass

from ...problems import PrepareHeads
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment
from ..source import C_TYPES, config_struct


@dataclass(frozen=True)
class HeadVectors(Config):
    kind = "heads"

    vector: int  # columns that a thread takes


def _vector(problem: PrepareHeads) -> int:
    turned = problem.rotary_size if problem.interleaved else problem.rotary_size // 2
    counts = problem.head_size, turned, *problem.widths, *problem.offsets
    return min(alignment(count, 8) for count in counts)


class FusedHeads(Backend[PrepareHeads, HeadVectors]):
    name = "cuda"
    takes = (PrepareHeads,)
    config_kinds = (HeadVectors,)

    def refusal(self, problem: PrepareHeads, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if _vector(problem) < 2 or problem.head_size > 32 * _vector(problem):
            return f"a head of {problem.head_size} columns does not split evenly over a warp"
        if dims.largest(problem.batch * problem.length) * sum(problem.heads) >= 2**31:
            return "it has 2^31 or more heads in all"
        return None

    def configs(self, problem: PrepareHeads, gpu: Gpu, typical: PrepareHeads) -> list[HeadVectors]:
        return [HeadVectors(_vector(problem))]

    def kernel(self, problem: PrepareHeads, config: HeadVectors, gpu: Gpu) -> Kernel:
        types = {"T": C_TYPES[problem.dtype], "Out": C_TYPES[problem.out_dtype]}
        values = {
            "HeadSize": problem.head_size,
            "Vector": config.vector,
            "Lanes": 1 << (problem.head_size // config.vector - 1).bit_length(),
            "Changed": problem.changed,
            "Normed": problem.norm is not None,
            "Centred": problem.norm == "layer",
            "RotarySize": problem.rotary_size,
            "Interleaved": problem.interleaved,
            "Ragged": problem.ragged,
        }
        definitions = config_struct(types, values)
        return Kernel(problem, "attention/heads.cuh", "prepare_heads<Config>", definitions)
