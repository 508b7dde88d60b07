"""Graphs that no pattern matches: one of each kind that matters, and seeded random ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_int8cuda.graph import ops
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.graph.ir import Graph
from tvm_int8cuda.passes.fallback.generate_kernels import generate_kernels
from tvm_int8cuda.problems import Spec, Window
from tvm_int8cuda.problems.base import random_tensor
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support import dims
from tvm_int8cuda.support.gpu import Gpu

BATCH, LENGTH = dims.variable(dims.Symbol(0, 5)), dims.variable(dims.Symbol(1, 150))


def floats(*shape, dtype="float32"):
    return ops.placeholder(shape, dtype)


def from_bytes(*shape, dtype="int8"):
    return ops.dequantize(
        ops.placeholder(shape, dtype), ops.const(0.03, "float32"), ops.const(3, dtype)
    )


def to_bytes(x, dtype="int8"):
    return ops.quantize(x, ops.const(0.047, "float32"), ops.const(5, dtype))


def vector(*shape):
    return ops.const(np.random.default_rng(0).uniform(0.5, 2, shape), "float32")


def pooled(batch, length, width):
    x, mask = floats(batch, length, width), ops.placeholder((batch, length, 1), "int64")
    mask = ops.broadcast(ops.cast(mask, "float32"), x.shape)
    count = ops.elementwise("maximum", ops.reduce("sum", mask, [1]), 1e-9)
    mean = ops.divide(ops.reduce("sum", ops.multiply(x, mask), [1]), count)
    squares = ops.reduce("sum", ops.multiply(mean, mean), [2])
    return ops.divide(mean, ops.elementwise("maximum", ops.elementwise("sqrt", squares), 1e-12))


def group_norm(x, groups):
    n, h, w, c = x.shape
    grouped = ops.reshape(x, (n, h * w, groups, c // groups))
    centred = ops.subtract(grouped, ops.reduce("mean", grouped, [1, 3]))
    variance = ops.reduce("mean", ops.multiply(centred, centred), [1, 3])
    normal = ops.divide(centred, ops.elementwise("sqrt", ops.add(variance, 1e-5)))
    return ops.multiply(ops.reshape(normal, x.shape), vector(c))


def positions(batch, length):
    mask = ops.placeholder((batch, length), "int64")
    return ops.take(vector(200, 8), ops.multiply(ops.scan("cumsum", mask, 1), mask), 0)


def doubled(x):
    n, h, w, c = x.shape
    wide = ops.broadcast(ops.reshape(x, (n, h, 1, w, 1, c)), (n, h, 2, w, 2, c))
    return ops.reshape(wide, (n, 2 * h, 2 * w, c))


def gated(x):
    half = x.shape[-1] // 2
    left, right = (ops.slice_(x, x.rank - 1, start, half) for start in (0, half))
    return to_bytes(ops.multiply(ops.elementwise("gelu", left), right))


# Each with the launches that it may take.
KINDS = {
    "chain": (
        1,
        lambda: to_bytes(ops.elementwise("sigmoid", ops.add(from_bytes(700, 384), vector(384)))),
    ),
    "gate": (1, lambda: gated(floats(BATCH, LENGTH, 256))),
    "image": (1, lambda: to_bytes(ops.to_nhwc(floats(BATCH, 3, 30, 28)))),
    "patches": (
        1,
        lambda: to_bytes(ops.transpose(floats(BATCH, 3, 7, 4, 9, 4), (0, 2, 4, 3, 5, 1))),
    ),
    "transpose": (1, lambda: ops.swap_last(floats(3, 200, 328, dtype="float16"))),
    "odd transpose": (1, lambda: ops.swap_last(ops.placeholder((BATCH, LENGTH, 77), "int8"))),
    "odd floats": (1, lambda: ops.swap_last(floats(2, 49, 197))),
    "channel means": (2, lambda: ops.reduce("mean", from_bytes(2, 56, 56, 144), [1, 2])),
    "large group norm": (5, lambda: group_norm(from_bytes(2, 40, 40, 128), 16)),
    "heads": (1, lambda: ops.transpose(floats(BATCH, LENGTH, 3, 64), (0, 2, 1, 3))),
    "softmax": (1, lambda: ops.scan("softmax", floats(300, 1000), 1)),
    "free softmax": (1, lambda: ops.scan("softmax", floats(BATCH, 3, LENGTH, LENGTH), 3)),
    "long softmax": (1, lambda: ops.scan("softmax", floats(3, 25013), 1)),
    "split softmax": (5, lambda: ops.scan("softmax", floats(3, 50257), 1)),
    "column softmax": (1, lambda: ops.scan("softmax", floats(3, 16, 840), 1)),
    "total": (2, lambda: ops.reduce("sum", ops.elementwise("abs", floats(1_000_003)), [0])),
    "columns": (2, lambda: ops.reduce("max", floats(30000, 24), [0])),
    "average pool": (1, lambda: to_bytes(ops.reduce("mean", from_bytes(BATCH, 7, 7, 96), [1, 2]))),
    "argmax": (1, lambda: ops.make("argmax", [floats(9, 1000)], (9, 1), "int64", axis=1)),
    "range": (4, lambda: ops.dynamic_quantize(floats(40, 5000))[1]),
    "pooling": (2, lambda: pooled(BATCH, LENGTH, 384)),
    "group norm": (1, lambda: group_norm(from_bytes(2, 12, 12, 64), 8)),
    "wide norm": (1, lambda: ops.layer_norm(floats(5, 5000), vector(5000), vector(5000), 1e-5)),
    "positions": (2, lambda: positions(BATCH, LENGTH)),
    "upsample and join": (
        1,
        lambda: to_bytes(
            ops.concat([doubled(from_bytes(2, 5, 6, 32)), from_bytes(2, 10, 12, 48)], 3)
        ),
    ),
    "wide window": (
        2,
        lambda: ops.pool(
            "sum_pool", floats(2, 30, 33, 8), Window((9, 13), (2, 1), (2, 1), (4, 6, 3, 5))
        ),
    ),
    "window to NCHW": (
        1,
        lambda: ops.transpose(
            ops.pool("sum_pool", floats(2, 16, 16, 32), Window((4, 4), (2, 2))), (0, 3, 1, 2)
        ),
    ),
    "window": (
        1,
        lambda: ops.pool(
            "max_pool", floats(2, 9, 11, 6), Window((3, 3), (2, 2), (1, 1), (1, 1, 1, 1))
        ),
    ),
}


def _step(rng, x, earlier):
    """One more operator on a float tensor."""

    def pick(*options):
        return options[rng.integers(len(options))]

    axis = int(rng.integers(x.rank))
    extent, fixed = x.shape[axis], isinstance(x.shape[axis], int)
    axes = [a for a in range(x.rank) if a == axis or rng.random() < 0.3]
    alike = pick(*(each for each in earlier if each.shape == x.shape))

    def sliced():
        start, step = int(rng.integers(extent)), pick(1, 1, 2, -1)
        return ops.slice_(x, axis, start, len(range(extent)[start::step]), step)

    def split():
        inner = pick(*(n for n in range(1, 9) if extent % n == 0))
        return ops.reshape(x, ops.resized(x.shape, axis, extent // inner, inner))

    ways = [
        lambda: ops.elementwise(pick("tanh", "relu", "abs", "sigmoid", "gelu", "negative"), x),
        lambda: ops.elementwise(pick("add", "multiply", "maximum"), x, alike),
        lambda: ops.add(x, from_bytes(*(pick(1, n) for n in x.shape), dtype=pick("int8", "uint8"))),
        lambda: ops.elementwise("where", ops.placeholder(x.shape[axis:], "bool"), x, 0.25),
        lambda: ops.transpose(x, rng.permutation(x.rank)),
        lambda: ops.transpose(x, rng.permutation(x.rank)),
        lambda: ops.reshape(
            x, (*x.shape[:axis], dims.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        ),
        lambda: ops.reduce(pick("mean", "max", "min", "sum"), x, axes),
        lambda: ops.subtract(x, ops.reduce(pick("mean", "max"), x, axes)),
        lambda: ops.scan(pick("softmax", "softmax", "cumsum"), x, axis),
        lambda: ops.concat([x, pick(alike, floats(*ops.resized(x.shape, axis, pick(1, 8))))], axis),
        lambda: ops.pad(
            x, [(pick(0, 1, 4), pick(0, 2)) if a in axes else (0, 0) for a in range(x.rank)], 0.5
        ),
    ]
    if fixed:
        ids = ops.const(rng.integers(-extent, extent, pick(3, 8)))
        ways += [sliced, split, lambda: ops.take(x, ids, axis)]
    return pick(*ways)()


def drawn(seed):
    rng, extents = np.random.default_rng(seed), [1, 2, 3, 7, 8, 16, 24, 33, 64, 100, 256, 1000]
    shape = (2**30,)
    while dims.largest(dims.product(shape)) > 300_000:
        shape = [int(n) for n in rng.choice(extents, rng.integers(1, 4))]
        shape = [*[(), (), (BATCH,), (BATCH, LENGTH)][seed % 4], *shape]
    first = floats(*shape, dtype=["float32", "float16"][seed % 3 % 2])
    nodes = [from_bytes(*shape) if seed % 3 == 2 else ops.cast(first, "float32")]
    for _ in range(rng.integers(1, 7)):
        nodes.append(_step(rng, nodes[-1], nodes))
    last = [nodes[-1], ops.cast(nodes[-1], "float16"), to_bytes(nodes[-1])][rng.integers(3)]
    return last, *nodes[1 + len(nodes) // 2 :][: seed % 5 == 0]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable

    def __str__(self):
        return self.name

    def graph(self):
        built = self.build()
        outputs = dict(enumerate(built if isinstance(built, tuple) else [built]))
        return Graph(dict(enumerate(Graph({}, outputs).find("input"))), outputs)

    @functools.cached_property
    def generated(self):
        graph = self.graph()
        generate_kernels(graph, Strategy(Gpu(90)))
        return graph

    @property
    def programs(self):
        return [kernel.attrs["problem"] for kernel in self.generated.find("kernel")]

    def runs(self):
        """(sizes, inputs, the results of the graph as it was)"""
        graph, rng = self.graph(), np.random.default_rng(0)
        symbols = dims.symbols([BATCH, LENGTH])
        is_free = dims.symbols(dim for node in graph.nodes() for dim in node.shape)
        for values in [(5, 150), (3, 37), (1, 1)][: 3 if is_free else 1]:
            sizes, inputs = dict(zip(symbols, values, strict=True)), {}
            for name, node in graph.inputs.items():
                spec = Spec(tuple(dims.substitute(dim, sizes) for dim in node.shape), node.dtype)
                is_mask = node.dtype in ("bool", "int64")
                drawn = rng.random(spec.shape) < 0.7 if is_mask else random_tensor(spec, rng)
                inputs[name] = drawn.astype(node.dtype)
            yield sizes, inputs, interpret(graph, inputs, sizes)


def random_case(seed):
    return Case(f"seed {seed}", functools.partial(drawn, seed))


def assert_close(got, expected, what=""):
    for name, want in expected.items():
        have = got[name].reshape(want.shape)
        assert have.dtype == want.dtype
        have, want = have.astype("float64"), want.astype("float64")
        if expected[name].dtype in ("int8", "uint8"):
            assert np.abs(have - want).max() <= 1, what
            assert (have != want).sum() <= 2 + 0.01 * want.size, what
        else:
            tolerance = 2e-3 if expected[name].dtype == "float16" else 2e-4
            np.testing.assert_allclose(
                have, want, tolerance, 2e-4 * np.abs(want).max() + 1e-4, err_msg=what
            )


NAMED = [Case(name, build) for name, (_, build) in KINDS.items()]
