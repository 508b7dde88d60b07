"""Times float GEMMs of BERT's shapes, and float convolutions, beside cuBLAS and cuDNN.

python -m scripts.benchmark_floats [--dtype float32]
"""

import argparse
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from scripts import peers
from tvm_int8cuda.backends import harness
from tvm_int8cuda.problems import Arrays, Conv2d, Epilogue, Gemm, Product, Window
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import choose_gpu
from tvm_int8cuda.toolchain.build import compile_units

SAME = Window((3, 3), padding=(1, 1, 1, 1))
PROBLEMS: list[Product] = [
    *(Gemm(128, n, k) for n, k in ((2304, 768), (768, 3072))),
    Gemm(1024, 3072, 768),
    *(Gemm(4096, n, k) for n, k in ((2304, 768), (768, 768), (3072, 768), (768, 3072))),
    *(Gemm(16384, n, k) for n, k in ((3072, 768), (768, 3072))),
    Gemm(384, 384, 64, batch=96),
    Conv2d(32, 56, 56, 64, 64, SAME),
    Conv2d(32, 14, 14, 256, 256, SAME),
    Conv2d(8, 1, 3000, 384, 384, Window((1, 3), (1, 2), padding=(0, 1, 0, 1))),
]


def library_call(problem: Product, operands: Arrays) -> Callable[[], torch.Tensor]:
    """With no epilogue. It gives the result in our layout."""
    a, b = (torch.from_numpy(operands[name]).cuda() for name in "ab")
    if not isinstance(problem, Conv2d):
        return (lambda: a[0] @ b[0].T) if len(a) == 1 else (lambda: a @ b.mT)
    image, filters, window = a.permute(0, 3, 1, 2), b.permute(0, 3, 1, 2), problem.window
    geometry = window.stride, window.padding[:2]
    return lambda: torch.conv2d(image, filters, None, *geometry).permute(0, 2, 3, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float16", "float32"), default="float16")
    dtype, gpu = parser.parse_args().dtype, choose_gpu(None)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    problems = [
        replace(
            p, a_dtype=dtype, b_dtype=dtype, constant_b=p.extents[0] == 1, epilogue=Epilogue(dtype)
        )
        for p in PROBLEMS
    ]
    kernels = [Strategy(gpu).choose(problem).kernels[0] for problem in problems]
    compile_units([kernel.unit(gpu) for kernel in kernels])
    print(torch.cuda.get_device_name(), "\n\n| Problem | Ours, µs | Library, µs | Ratio |")
    print("| --- " * 4 + "|")
    for problem, kernel in zip(problems, kernels, strict=True):
        operands = problem.sample(np.random.default_rng(0))
        call = library_call(problem, operands)
        outputs, seconds = harness.run(harness.build(kernel, gpu), problem, kernel, operands, True)
        scale, bias = (torch.from_numpy(operands[name]).cuda() for name in ("scale", "bias"))
        have = torch.from_numpy(outputs["out"]).cuda().float()
        torch.testing.assert_close(
            have, call().reshape(have.shape) * scale + bias, rtol=0.01, atol=0.01
        )
        ours, theirs = seconds * 1e6, peers.microseconds(peers.graphed(call, 20), 10) / 20
        print(f"| {problem} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
