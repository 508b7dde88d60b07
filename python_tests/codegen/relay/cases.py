"""Small modules, and how the tests build and run them."""

import collections
import dataclasses
import re
from pathlib import Path

import numpy as np
import tvm
from tvm import autotvm, relay
from tvm.contrib.graph_executor import GraphModule

import tvm_int8cuda
from tvm_int8cuda.codegen.relay.codegen import functions_in
from tvm_int8cuda.codegen.relay.lift import lift
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.passes import canonicalize, fuse
from tvm_int8cuda.problems import Window
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu, devices

ARCH = devices()[0].gpu.name if devices() else "sm_90"
RNG = np.random.default_rng(0)


def random_bytes(shape, dtype="int8"):
    return RNG.integers(0, 256, shape).astype(dtype)


@dataclasses.dataclass
class Case:
    x: np.ndarray
    build: object
    want: np.ndarray

    @property
    def module(self):
        x = relay.var("x", shape=self.x.shape, dtype=self.x.dtype.name)
        return relay.transform.InferType()(tvm.IRModule.from_expr(self.build(x)))


def dense(dtype="int8", m=128, n=256, k=128):
    x, w = random_bytes((m, k), dtype), random_bytes((n, k))
    return Case(
        x, lambda v: relay.nn.dense(v, relay.const(w), out_dtype="int32"), x.astype(int) @ w.T
    )


def batch_matmul(transposed=True):
    x, w = random_bytes((4, 64, 128)), random_bytes((4, 128, 128))

    def build(v):
        return relay.nn.batch_matmul(v, relay.const(w), "int32", transpose_b=transposed)

    return Case(x, build, x.astype(int) @ (w.swapaxes(1, 2) if transposed else w))


def conv2d():
    x, w = random_bytes((2, 16, 9, 10)), random_bytes((32, 16, 3, 3))
    patches = Window((3, 3), padding=(1, 1, 1, 1)).patches(x.transpose(0, 2, 3, 1).astype(int), 0)

    def build(v):
        return relay.nn.conv2d(
            v, relay.const(w), padding=1, channels=32, kernel_size=3, out_dtype="int32"
        )

    return Case(x, build, np.einsum("npqrsc,ocrs->nopq", patches, w))


def exported(module, target, folder):
    path = str(folder / f"{len(list(folder.iterdir()))}.so")
    with tvm.transform.PassContext(opt_level=3):
        relay.build(module, target=target).export_library(path)
    return path


def run(path, device=None, runs=1, **inputs):
    executor = GraphModule(tvm.runtime.load_module(path)["default"](device or tvm.cuda()))
    for _ in range(runs):
        executor.run(**inputs)
    return [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]


def tasks_of(case):
    return {
        t.name: t
        for t in autotvm.task.extract_from_program(case.module, {}, tvm_int8cuda.target(ARCH))
    }


def embedded(path):
    return set(re.findall(rb"int8cuda_[0-9a-f]{16}\0", Path(path).read_bytes()))


def as_best(task, config):
    measured = autotvm.MeasureInput(task.target, task, config)
    line = autotvm.record.encode(measured, autotvm.MeasureResult((1e-6,), 0, 0, 0))
    return autotvm.apply_history_best([autotvm.record.decode(line)])


def qnn_chain(kind, weight_zero=131):
    """A product with its bias, requantization and activation, as Relay's front ends write them."""
    c, shapes = (
        relay.const,
        {
            "dense": ((8, 32), (16, 32)),
            "conv2d": ((1, 32, 6, 6), (16, 32, 3, 3)),
            "batch_matmul": ((2, 8, 32), (2, 16, 32)),
        },
    )
    x, w = (random_bytes(shape, "uint8") for shape in shapes[kind])
    more = {
        "dense": {"units": 16},
        "conv2d": {"kernel_size": (3, 3), "channels": 16, "padding": (1, 1)},
    }

    def build(v):
        sums = getattr(relay.qnn.op, kind)(
            v, c(w), c(120), c(weight_zero), c(0.02), c(0.01), **more.get(kind, {})
        )
        axis = 1 if kind == "conv2d" else -1
        biased = relay.nn.bias_add(sums, c(np.arange(16, dtype="int32") * 99), axis)
        wide = relay.qnn.op.requantize(
            biased, c(0.0002), c(0), c(0.2137), c(9), axis, out_dtype="int32"
        )
        return relay.cast(relay.clip(wide, 9, 255), "uint8")

    return Case(x, build, None)


def reference_of(module, *inputs):
    graph = lift(module["main"])
    canonicalize(graph)
    fuse(graph, Strategy(Gpu(90)))
    return interpret(graph, {str(i): x for i, x in enumerate(inputs)}, {})["result"]


def choices_in(module):
    """One for each launch of ours."""
    return [command.choice for _, each in functions_in(module) for command in each.commands]


def kinds_in(module):
    return collections.Counter(choice.problem.op for choice in choices_in(module))
