"""Times an int8 dense layer under Vulkan beside the dp4a backend under CUDA, on the same card.

`build FOLDER` compiles both and checks that they are exact. `time FOLDER` then takes seconds.
"""

import argparse
import pickle
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

import tvm_int8cuda
from tvm_int8cuda.backends import harness
from tvm_int8cuda.backends.tir import Dp4a
from tvm_int8cuda.problems import Gemm
from tvm_int8cuda.support.gpu import require_device
from tvm_int8cuda.toolchain.build import compile_units
from tvm_int8cuda.vulkan.device import require_vulkan

M, K, N = 4096, 768, 3072
PROBLEM = Gemm(M, N, K, constant_b=True)
OPERANDS = PROBLEM.sample(np.random.default_rng(0))
CUDA_CONFIGS = 3  # the default, and the next two
ROUNDS = 3


def _dense() -> Any:
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((M, K), "int8"))
    weights = relax.const(OPERANDS["b"][0].T.copy())
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(relax.op.matmul(x, weights, out_dtype="int32"))
        builder.emit_func_output(result)
    return builder.get()


def _on_vulkan(folder: Path) -> tuple[Any, Any]:
    """The machine, and its input."""
    device, module = require_vulkan(), tvm.runtime.load_module(folder / "vulkan.so")
    return relax.VirtualMachine(module, device), tvm.runtime.tensor(OPERANDS["a"][0], device)


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tvm.compile(_dense(), tvm_int8cuda.target("vulkan")).export_library(str(folder / "vulkan.so"))
    want, (machine, x) = PROBLEM.evaluate(OPERANDS)["out"], _on_vulkan(folder)
    np.testing.assert_array_equal(machine["main"](x).numpy(), want[0])

    gpu, built = require_device("Run this on a machine with one.").gpu, {}
    configs = Dp4a().configs(PROBLEM, gpu, PROBLEM)[:CUDA_CONFIGS]
    kernels = {config: Dp4a().kernel(PROBLEM, config, gpu) for config in configs}
    compile_units([kernel.unit(gpu) for kernel in kernels.values()])
    for config, kernel in kernels.items():
        built[f"CUDA, {config}"] = (library := harness.build(kernel, gpu)), kernel
        have = harness.run(library, PROBLEM, kernel, OPERANDS)[0]["out"]
        np.testing.assert_array_equal(have, want)
    (folder / "cuda.pickle").write_bytes(pickle.dumps(built))
    print("all are exact")


def time(folder: Path) -> None:
    built, (machine, x) = pickle.loads((folder / "cuda.pickle").read_bytes()), _on_vulkan(folder)
    timer = machine.time_evaluator("main", x.device, number=100, repeat=3)
    times: dict[str, list[float]] = {name: [] for name in ("Vulkan", *built)}
    for _ in range(ROUNDS):
        times["Vulkan"].append(timer(x).median)
        for name, (library, kernel) in built.items():
            times[name].append(harness.run(library, PROBLEM, kernel, OPERANDS, timed=True)[1])
    print(f"{M} x {K} x {N}; Vulkan on {x.device.device_name}, CUDA on {require_device('').name}")
    for name, each in times.items():
        seconds = statistics.median(each)
        print(f"{seconds * 1e6:7.1f} us {2e-12 * M * K * N / seconds:6.1f} TOPS  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("build", "time"))
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    (build if args.step == "build" else time)(args.folder.absolute())


if __name__ == "__main__":
    main()
