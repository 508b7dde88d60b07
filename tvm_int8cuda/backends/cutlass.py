"""Fused GEMMs and convolutions, our own kernels on CUTLASS's wgmma, TMA and mma.sync primitives."""

from ..problems import GroupedConv2d, JoinedConv2d, Product
from ..problems.epilogue import MIX_BLOCK
from ..support.gpu import Gpu
from .base import Backend, Config, Kernel
from .conv import direct, resident
from .gemm import mma, wgmma
from .gemm.shared import mix_refusal

_MODULES = {direct.Direct: direct, mma.Mma: mma, resident.Resident: resident, wgmma.Wgmma: wgmma}


class Cutlass(Backend[Product, Config]):
    name = "cutlass"
    takes = (Product, GroupedConv2d, JoinedConv2d)
    config_kinds = tuple(_MODULES)

    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if not gpu.has_int8_tensor_cores:
            return f"{gpu.name} has no int8 tensor cores"
        e = problem.epilogue
        if e.gate and e.out_scales and not wgmma.configs(problem, gpu, problem):
            return "only wgmma's tiles are wide enough for a gate and a scale for each group"
        if isinstance(problem, GroupedConv2d) and e.b_zero:
            return "the weights of groups cannot have zero points"
        if isinstance(problem, GroupedConv2d | JoinedConv2d) and not self.configs(
            problem, gpu, problem
        ):
            return "no tile fits its groups or parts"
        return mix_refusal(problem, MIX_BLOCK)

    def configs(self, problem: Product, gpu: Gpu, typical: Product) -> list[Config]:
        streaming = [*wgmma.configs(problem, gpu, typical), *mma.configs(problem, gpu, typical)]
        held = resident.configs(problem, gpu, typical)
        rest = [*held, *streaming] if resident.is_preferred(typical, gpu) else [*streaming, *held]
        return [*direct.configs(problem, gpu, typical), *rest]

    def config_refusal(
        self, problem: Product, config: Config, gpu: Gpu, typical: Product
    ) -> str | None:
        return _MODULES[type(config)].refusal(problem, config, gpu)

    def kernel(self, problem: Product, config: Config, gpu: Gpu) -> Kernel:
        return _MODULES[type(config)].kernel(problem, config)
