"""Times each backend on BERT's four GEMMs at M = 4096, into int32, beside torch._int_mm."""

import numpy as np
import torch

from scripts import peers
from tvm_int8cuda.backends import harness
from tvm_int8cuda.backends.registry import BACKENDS
from tvm_int8cuda.problems import Gemm
from tvm_int8cuda.support.gpu import choose_gpu
from tvm_int8cuda.toolchain.build import compile_units

PROBLEMS = [
    Gemm(4096, n, k, constant_b=True)
    for n, k in ((2304, 768), (768, 768), (3072, 768), (768, 3072))
]
GUESSES = {
    "cutlass": 3,
    "cublas": 1,
    "tensorcore": 4,
    "dp4a": 1,
}  # each one's time is the best of these


def main() -> None:
    gpu = choose_gpu(None)
    kernels = {
        (p, name): [
            BACKENDS[name].kernel(p, c, gpu) for c in BACKENDS[name].configs(p, gpu, p)[:count]
        ]
        for p in PROBLEMS
        for name, count in GUESSES.items()
    }
    compile_units([kernel.unit(gpu) for group in kernels.values() for kernel in group])
    print(
        torch.cuda.get_device_name(),
        f"\n\n| M x N x K | torch._int_mm | {' | '.join(GUESSES)} |\n{'| --- ' * 6}|",
    )
    for problem in PROBLEMS:
        operands = problem.sample(np.random.default_rng(0))
        a, b = (torch.from_numpy(operands[name][0]).cuda() for name in "ab")
        expected = torch._int_mm(a, b.t()).cpu().numpy()
        times = [
            peers.microseconds(peers.graphed(lambda a=a, b=b: torch._int_mm(a, b.t()), 20), 10) / 20
        ]
        for name in GUESSES:
            runs = [
                harness.run(harness.build(k, gpu), problem, k, operands, timed=True)
                for k in kernels[problem, name]
            ]
            assert all(np.array_equal(outputs["out"][0], expected) for outputs, _ in runs), name
            times.append(min(seconds for _, seconds in runs) * 1e6)
        print(
            f"| {problem.m} x {problem.n} x {problem.k} | {' | '.join(f'{t:.1f}' for t in times)} |"
        )


if __name__ == "__main__":
    main()
