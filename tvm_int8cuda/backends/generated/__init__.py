"""Kernels that are written for each Program: elementwise work, moves of data and reductions."""

from ...problems import Program
from ...support.gpu import Gpu
from ..base import Backend, Kernel
from .layout import Layout, Tiling
from .writer import Writer


class Generated(Backend[Program, Tiling]):
    name = "cuda"
    takes = (Program,)
    config_kinds = (Tiling,)

    def refusal(self, problem: Program, gpu: Gpu) -> str | None:
        if not gpu.has_int8_tensor_cores:
            return f"generated kernels need sm_75 or later, not {gpu.name}"
        return None

    def configs(self, problem: Program, gpu: Gpu, typical: Program) -> list[Tiling]:
        return [Layout(problem).tiling(gpu)]

    def kernel(self, problem: Program, config: Tiling, gpu: Gpu) -> Kernel:
        source = Writer(Layout(problem), config).source()
        return Kernel(problem, "generated/team.cuh", "generated<Program>", source)
