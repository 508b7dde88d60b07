"""Guards for pixels.cuh."""

from dataclasses import dataclass

from ...problems import QuantizePixels
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel
from ..source import C_TYPES

_LONGEST_LINE = 4096  # pixels: one warp takes it all


@dataclass(frozen=True)
class Pixels(Config):
    kind = "pixels"

    batch: int  # pixels that a lane loads at a time


class FusedPixels(Backend[QuantizePixels, Pixels]):
    name = "cuda"
    takes = (QuantizePixels,)
    config_kinds = (Pixels,)

    def refusal(self, problem: QuantizePixels, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if dims.largest(problem.width) > _LONGEST_LINE:
            return f"its lines are longer than {_LONGEST_LINE} pixels"
        return None

    def configs(self, problem: QuantizePixels, gpu: Gpu, typical: QuantizePixels) -> list[Pixels]:
        return [Pixels(4), Pixels(8), Pixels(2)]

    def kernel(self, problem: QuantizePixels, config: Pixels, gpu: Gpu) -> Kernel:
        arguments = f"{C_TYPES[problem.dtype]}, {problem.channels}, {config.batch}"
        return Kernel(problem, "conv/pixels.cuh", f"quantize_pixels<{arguments}>")
