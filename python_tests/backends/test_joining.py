from tvm_int8cuda.backends.joining import units_of
from tvm_int8cuda.problems import Gemm
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu


def test_kernels_with_the_same_headers_share_files_whatever_their_order():
    gpu, problem = Gpu(90), Gemm(4096, 768, 768)
    (backend,) = Strategy(gpu, "cutlass").candidates(problem)
    configs = [c for c in backend.configs(problem, gpu, problem) if c.to_json()["kind"] == "wgmma"]
    kernels = [backend.kernel(problem, config, gpu) for config in configs[:10]]
    lone = Strategy(gpu, "dp4a").choose(problem).kernels[0]
    units = units_of([lone, *kernels, *kernels], gpu)
    assert units == units_of([*reversed(kernels), lone], gpu)
    assert [unit.source.count("INT8CUDA_LAUNCHER") for unit in dict.fromkeys(units.values())] == [
        5,
        5,
        1,
    ]
    assert all(name in unit.source for name, unit in units.items())
    assert units[lone.name] == lone.unit(gpu)  # as the tuner builds it
