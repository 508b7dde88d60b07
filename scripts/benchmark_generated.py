"""Times generated kernels, each beside a copy that moves as many bytes.

python -m scripts.benchmark_generated
"""

from collections.abc import Callable

import numpy as np

from tvm_int8cuda.backends import harness
from tvm_int8cuda.backends.joining import units_of
from tvm_int8cuda.graph import ops
from tvm_int8cuda.graph.ir import Graph, Node
from tvm_int8cuda.passes.fallback.generate_kernels import generate_kernels
from tvm_int8cuda.problems import Problem
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support import dims
from tvm_int8cuda.support.gpu import choose_gpu
from tvm_int8cuda.toolchain.build import compile_units, link_library

BATCHES = (1, 8, 64)
SCALE, ZERO = ops.const(0.05, "float32"), ops.const(0, "int8")


def floats(*shape: int) -> Node:
    return ops.placeholder(shape, "float32")


def halves(*shape: int) -> Node:
    return ops.cast(ops.placeholder(shape, "float16"), "float32")


def from_bytes(*shape: int) -> Node:
    return ops.dequantize(ops.placeholder(shape, "int8"), SCALE, ZERO)


def to_bytes(x: Node) -> Node:
    return ops.quantize(x, ops.const(0.03, "float32"), ZERO)


def normalized(x: Node, axes: list[int]) -> Node:
    centred = ops.subtract(x, ops.reduce("mean", x, axes))
    variance = ops.reduce("mean", ops.multiply(centred, centred), axes)
    return ops.multiply(centred, ops.divide(1, ops.elementwise("sqrt", ops.add(variance, 1e-5))))


def upsampled_and_joined(n: int) -> Node:
    wide = ops.broadcast(from_bytes(n, 40, 1, 40, 1, 128), (n, 40, 2, 40, 2, 128))
    return to_bytes(ops.concat([ops.reshape(wide, (n, 80, 80, 128)), from_bytes(n, 80, 80, 64)], 3))


WORK: dict[str, Callable[[int], Node]] = {
    "Add, fp32": lambda n: ops.add(floats(n, 512, 768), floats(n, 512, 768)),
    "GELU gate, fp16 to int8": lambda n: to_bytes(
        ops.multiply(ops.elementwise("gelu", halves(n, 512, 768)), halves(n, 512, 768))
    ),
    "Channel gate, int8": lambda n: to_bytes(
        ops.multiply(from_bytes(n, 56, 56, 240), floats(n, 1, 1, 240))
    ),
    "Upsample and join, int8": upsampled_and_joined,
    "Image to NHWC and int8": lambda n: to_bytes(ops.to_nhwc(floats(n, 3, 448, 448))),
    "Transpose, fp32": lambda n: ops.swap_last(floats(n, 512, 768)),
    "Transpose, int8": lambda n: ops.swap_last(ops.placeholder((n, 256, 3136), "int8")),
    "Transpose, odd sizes": lambda n: ops.swap_last(floats(n, 511, 769)),
    "Split heads, fp16": lambda n: ops.transpose(
        ops.placeholder((n, 512, 12, 64), "float16"), (0, 2, 1, 3)
    ),
    "Softmax, rows of 197": lambda n: ops.scan("softmax", floats(n, 12, 197, 197), 3),
    "Softmax, rows of 512, fp16": lambda n: ops.cast(
        ops.scan("softmax", halves(n, 4, 512, 512), 3), "float16"
    ),
    "Softmax, rows of 50257": lambda n: ops.scan("softmax", floats(n, 8, 50257), 2),
    "Softmax, columns of 16": lambda n: ops.scan("softmax", floats(n, 16, 33600), 1),
    "Mean over tokens": lambda n: ops.reduce("mean", halves(n, 512, 768), [1]),
    "Mean over pixels, int8": lambda n: ops.reduce("mean", from_bytes(n, 56, 56, 144), [1, 2]),
    "Mean over few pixels, int8": lambda n: ops.reduce("mean", from_bytes(n, 14, 14, 672), [1, 2]),
    "Sum of rows of 64": lambda n: ops.reduce("sum", floats(n, 8192, 64), [2]),
    "Maximum of all": lambda n: ops.reduce("max", floats(n, 512, 768), [0, 1, 2]),
    "Group norm, fp16 to int8": lambda n: to_bytes(normalized(halves(n, 4096, 32, 8), [1, 3])),
    "Instance norm, NCHW": lambda n: normalized(floats(n, 32, 128, 128), [2, 3]),
}


def programs_for(result: Node, strategy: Strategy) -> list[Problem]:
    graph = Graph({}, {"result": result})
    generate_kernels(graph, strategy)
    return [kernel.attrs["problem"] for kernel in graph.find("kernel")]


def least_bytes(result: Node) -> int:
    """Each input read once, and the result written once."""
    tensors = [result, *Graph({}, {"result": result}).find("input")]
    return sum(dims.largest(x.size) * np.dtype(x.dtype).itemsize for x in tensors)


def copy_microseconds(traffic: int) -> float:
    import torch

    from scripts import peers

    source, target = torch.zeros((2, traffic // 32 * 4), device="cuda")
    return peers.microseconds(peers.graphed(lambda: target.copy_(source), 20), 10) / 20


def main() -> None:
    gpu = choose_gpu(None)
    strategy, rng = Strategy(gpu), np.random.default_rng(0)
    results = {(name, n): build(n) for name, build in WORK.items() for n in BATCHES}
    traffic = {key: least_bytes(result) for key, result in results.items()}
    programs = {key: programs_for(result, strategy) for key, result in results.items()}
    kernels = {p: strategy.choose(p).kernels[0] for each in programs.values() for p in each}
    units = [*units_of(kernels.values(), gpu).values(), harness.harness_unit(gpu)]
    library = link_library(compile_units(units))
    print("| Work | MB moved | Launches | Ours, µs | Copy, µs | Ratio |\n" + "| --- " * 6 + "|")
    for key, each in programs.items():
        ours = 1e6 * sum(harness.run(library, p, kernels[p], p.sample(rng), True)[1] for p in each)
        copy = copy_microseconds(traffic[key])
        figures = f"{traffic[key] / 1e6:.1f} | {len(each)} | {ours:.1f} | {copy:.1f}"
        print(f"| {key[0]} | {figures} | {ours / copy:.2f} |", flush=True)


if __name__ == "__main__":
    main()
