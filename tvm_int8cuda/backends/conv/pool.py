"""Guards for pool.cuh."""

from dataclasses import dataclass

from ...problems import MaxPool
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, alignment
from ..source import C_TYPES

MOST_TAPS = 64  # the window is unrolled


@dataclass(frozen=True)
class Pooling(Config):
    kind = "pool"

    vector: int  # channels that a thread takes


class FusedPool(Backend[MaxPool, Pooling]):
    name = "cuda"
    takes = (MaxPool,)
    config_kinds = (Pooling,)

    def refusal(self, problem: MaxPool, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if problem.channels % 4:
            return "the channels are not a multiple of 4"
        if problem.window.taps > MOST_TAPS:
            return f"the window has more than {MOST_TAPS} pixels"
        if problem.inputs["x"].largest_bytes + problem.outputs["out"].largest_bytes >= 2**31:
            return "it has 2^31 or more bytes"
        return None

    def configs(self, problem: MaxPool, gpu: Gpu, typical: MaxPool) -> list[Pooling]:
        return [Pooling(alignment(problem.channels))]

    def config_refusal(
        self, problem: MaxPool, config: Pooling, gpu: Gpu, typical: MaxPool
    ) -> str | None:
        return config.outside(vector=[n for n in (4, 8, 16) if n <= alignment(problem.channels)])

    def kernel(self, problem: MaxPool, config: Pooling, gpu: Gpu) -> Kernel:
        arguments = C_TYPES[problem.dtype], config.vector, *problem.window.size
        return Kernel(problem, "conv/pool.cuh", f"max_pool<{', '.join(map(str, arguments))}>")
