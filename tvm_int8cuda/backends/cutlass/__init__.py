"""Fused GEMMs and convolutions, our own kernels on CUTLASS's wgmma, TMA and mma.sync primitives."""

from ...problems import Product
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel
from . import direct, mma, wgmma


class Cutlass(Backend[Product, Config]):
    name = "cutlass"
    takes = (Product,)
    config_kinds = (direct.Direct, mma.Mma, wgmma.Wgmma)

    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if not gpu.has_int8_tensor_cores:
            return f"{gpu.name} has no int8 tensor cores"
        e = problem.epilogue
        if e.gate and e.out_scales and not wgmma.configs(problem, gpu, problem):
            return "only wgmma's tiles are wide enough for a gate and a scale for each group"
        return None

    def configs(self, problem: Product, gpu: Gpu, typical: Product) -> list[Config]:
        return [
            *direct.configs(problem, gpu, typical),
            *wgmma.configs(problem, gpu, typical),
            *mma.configs(problem, gpu, typical),
        ]

    def config_refusal(
        self, problem: Product, config: Config, gpu: Gpu, typical: Product
    ) -> str | None:
        if isinstance(config, wgmma.Wgmma):
            return wgmma.refusal(problem, config, gpu)
        if isinstance(config, direct.Direct):
            return direct.refusal(problem, config)
        assert isinstance(config, mma.Mma)
        return mma.refusal(problem, config, gpu)

    def kernel(self, problem: Product, config: Config, gpu: Gpu) -> Kernel:
        if isinstance(config, wgmma.Wgmma):
            return wgmma.kernel(problem, config)
        if isinstance(config, direct.Direct):
            return direct.kernel(problem, config)
        assert isinstance(config, mma.Mma)
        return mma.kernel(problem, config)
