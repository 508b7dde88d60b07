"""Times cuDNN's int8x32 layout beside the other backends, on ResNet-50's layers at batch 32.

Each time includes the scale, the bias and ReLU, and any copies between layouts.
"""

import numpy as np

from tvm_int8cuda.backends import harness
from tvm_int8cuda.problems import Conv2d, Epilogue, Window
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import require_device
from tvm_int8cuda.toolchain.build import compile_units

BACKENDS = "cutlass", "cudnn", "cudnn_int8x32"
PROBLEMS = [
    Conv2d(
        *(32, side, side, channels, filters),
        Window((size, size), padding=(size // 2,) * 4),
        constant_b=True,
        epilogue=Epilogue("int8", steps=("relu",)),
        per_tensor=True,
    )
    for side, channels, filters, size in ((56, 64, 64, 3), (14, 256, 256, 3), (14, 1024, 256, 1))
]


def main() -> None:
    device = require_device("Run this on a machine with one.")
    kernels = {
        (problem, name): Strategy(device.gpu, name).choose(problem).kernels[0]
        for problem in PROBLEMS
        for name in BACKENDS
    }
    compile_units([kernel.unit(device.gpu) for kernel in kernels.values()])
    print(f"{device.name}, in us\n\n| Layer | {' | '.join(BACKENDS)} |\n{'| --- ' * 4}|")
    for problem in PROBLEMS:
        operands, cells = problem.sample(np.random.default_rng(0)), [str(problem)]
        for name in BACKENDS:
            kernel = kernels[problem, name]
            library = harness.build(kernel, device.gpu)
            cells.append(
                f"{harness.run(library, problem, kernel, operands, timed=True)[1] * 1e6:.1f}"
            )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
