"""onnxruntime's own operators, against onnxruntime."""

import functools

import numpy as np
import pytest

from python_tests.onnx_builder import Builder
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.importer import import_onnx
from tvm_int8cuda.passes import canonicalize, fuse
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu

U8 = np.uint8


def floats(b, *shape):
    return b.input(b.normal(*shape))


def stored(b, *shape):
    return b.input(b.bytes(shape, "uint8")), 0.0213, U8(121)


def attention(b, op, mask):
    weights, scales = b.bytes((32, 96), "uint8"), np.full(96, 0.002, "float32")
    x = b.input(b.bytes((2, 5, 32), "uint8"))
    zeros = U8(120), np.full(96, 130, "uint8")
    return op(
        x,
        weights,
        b.normal(96),
        0.02,
        scales,
        b.input(np.array(mask, "int32")),
        *zeros,
        num_heads=2,
    )


def embedding(b, op):
    ids = [b.input(b.rng.integers(0, 2, (2, 5)).astype("int32")) for _ in range(2)]
    return op(
        *ids, b.normal(9, 8), b.normal(7, 8), b.normal(2, 8), b.normal(8), b.normal(8), outputs=2
    )[0]


OUT = 0.0371, U8(99)
CASES = [
    ("QAttention", functools.partial(attention, mask=[5, 2])),
    ("QAttention", functools.partial(attention, mask=[5, 4, 0, 2])),
    ("QAttention", functools.partial(attention, mask=[[1, 1, 0, 1, 1], [1, 0, 0, 0, 1]])),
    (
        "Attention",
        lambda b, op: op(
            floats(b, 2, 5, 8), b.normal(8, 24), b.normal(24), num_heads=2, unidirectional=1
        ),
    ),
    ("EmbedLayerNormalization", embedding),
    (
        "SkipLayerNormalization",
        lambda b, op: op(floats(b, 2, 3, 8), floats(b, 2, 3, 8), *b.normal(3, 8)),
    ),
    (
        "DynamicQuantizeMatMul",
        lambda b, op: op(floats(b, 3, 8), b.bytes((8, 5), "uint8"), 0.01, U8(7), b.normal(5)),
    ),
    (
        "MatMulIntegerToFloat",
        lambda b, op: op(stored(b, 3, 8)[0], b.bytes((8, 5), "uint8"), 0.02, b.normal(5), U8(3)),
    ),
    ("FusedMatMul", lambda b, op: op(floats(b, 2, 3, 4), floats(b, 2, 5, 4), alpha=0.5, transB=1)),
    *((name, lambda b, op: op(floats(b, 3, 8))) for name in ("Gelu", "FastGelu", "QuickGelu")),
    *((name, lambda b, op: op(floats(b, 3, 8), b.normal(8))) for name in ("BiasGelu", "FastGelu")),
    *(
        (name, lambda b, op: op(*stored(b, 3, 8), *stored(b, 8), *OUT))
        for name in ("QLinearAdd", "QLinearMul")
    ),
    *(
        (name, lambda b, op: op(*stored(b, 2, 3, 4, 4), *OUT))
        for name in ("QLinearSigmoid", "QLinearLeakyRelu")
    ),
    ("QLinearGlobalAveragePool", lambda b, op: op(*stored(b, 2, 3, 4, 5), *OUT, channels_last=1)),
    (
        "QLinearAveragePool",
        lambda b, op: op(*stored(b, 2, 3, 4, 5), *OUT, kernel_shape=[2, 3], pads=[1, 0, 0, 1]),
    ),
    ("QLinearSoftmax", lambda b, op: op(*stored(b, 3, 8), 1 / 256, U8(0), axis=-1, opset=13)),
    ("QLinearConcat", lambda b, op: op(*OUT, *stored(b, 3, 8), *stored(b, 3, 2), axis=1)),
    (
        "QLinearWhere",
        lambda b, op: op(b.input(b.normal(3, 8) > 0), *stored(b, 3, 8), *stored(b, 3, 8), *OUT),
    ),
    (
        "QGemm",
        lambda b, op: op(
            *stored(b, 3, 8),
            b.bytes((5, 8), "uint8"),
            0.004,
            U8(130),
            np.arange(5, dtype="int32") * 999,
            *OUT,
            transB=1,
        ),
    ),
]


@pytest.mark.parametrize(("name", "build"), CASES, ids=[name for name, _ in CASES])
def test_agrees_with_onnxruntime(name, build):
    b = Builder()
    model = b.model(build(b, functools.partial(getattr(b, name), domain="com.microsoft")))
    graph = import_onnx(model)
    canonicalize(graph)
    fuse(graph, Strategy(Gpu(90)), "fp32")
    (got,), (want,) = (
        interpret(graph, b.feeds, {}).values(),
        run_onnxruntime(model, b.feeds, set()).values(),
    )
    assert got.dtype == want.dtype
    np.testing.assert_allclose(
        got.astype("float64"), want, 1e-4, 1 if want.dtype == "uint8" else 1e-4
    )


def test_layers_share_the_mask_that_they_build_from_lengths():
    b = Builder()
    x, lengths = floats(b, 2, 20, 32), b.input(np.array([20, 7], "int32"))
    for _ in range(3):
        weights = b.normal(32, 96), b.normal(96)
        x = b.Attention(x, *weights, lengths, num_heads=2, domain="com.microsoft")
    graph = import_onnx(b.model(x))
    canonicalize(graph)
    assert len(list(graph.find("where"))) == 1
