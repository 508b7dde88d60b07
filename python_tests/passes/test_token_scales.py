"""Per-token quantization, as different tools spell it."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder
from python_tests.similarity import similarity
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.gpu import Gpu

ZERO = np.int8(0)


def largest(b, x):
    return b.ReduceMax(b.Abs(x), [-1])


def weights(b, k, n):
    return b.bytes((k, n), "int8"), b.rng.uniform(0.5, 1.5, n).astype("float32") / 74 / k**0.5


def in_float(b, x, k, n):
    return b.MatMul(x, b.DequantizeLinear(*weights(b, k, n), np.zeros(n, "int8"), axis=1))


def in_integers(b, q, k, n):
    values, scales = weights(b, k, n)
    return b.Cast(b.MatMulInteger(q, values), to=TensorProto.FLOAT), scales


def ours(b, x, k, n):
    scale = b.Mul(b.Max(largest(b, x), 1e-12), 1 / 127)
    sums, scales = in_integers(b, b.QuantizeLinear(b.Div(x, scale), 1.0, ZERO), k, n)
    return b.Mul(b.Mul(sums, scale), scales)


def along_an_axis(b, x, k, n):
    rows = b.Reshape(x, [-1, k])
    scale = b.Div(b.ReduceMax(b.Abs(rows), [1], keepdims=0), 127.0)
    q = b.QuantizeLinear(rows, scale, axis=0, output_dtype=TensorProto.INT8)
    return in_float(b, b.DequantizeLinear(q, scale, axis=0), k, n)


def rounded_in_float(b, x, k, n):
    scale = b.Div(b.Clip(largest(b, x), 1e-5), 127.0)
    return in_float(b, b.Mul(b.Round(b.Div(x, scale)), scale), k, n)


def by_the_reciprocal(b, x, k, n):
    gain = b.Div(127.0, b.Max(largest(b, x), 1e-5))
    q = b.Cast(b.Clip(b.Round(b.Mul(x, gain)), -127.0, 127.0), to=TensorProto.INT8)
    sums, scales = in_integers(b, q, k, n)
    return b.Mul(b.Div(sums, gain), scales)


def from_both_extremes(b, x, k, n):
    low, high = b.Min(b.ReduceMin(x, [-1]), 0.0), b.Max(b.ReduceMax(x, [-1]), 0.0)
    scale = b.Clip(b.Div(b.Max(b.Neg(low), high), 127.5), 1e-7)
    q = b.Clip(b.Round(b.Mul(x, b.Reciprocal(scale))), -128.0, 127.0)
    sums, scales = in_integers(b, b.Cast(q, to=TensorProto.INT8), k, n)
    return b.Mul(sums, b.Mul(scale, scales))


def dividing_by_the_maximum(b, x, k, n):
    most = largest(b, x)
    q = b.Round(b.Mul(b.Div(x, most), 127.0))
    return in_float(b, b.Div(b.Mul(q, most), 127.0), k, n)


def in_groups(b, x, k, n):
    groups = b.Reshape(x, [0, 0, -1, 128])
    scale = b.Mul(b.Max(largest(b, groups), 1e-12), 1 / 127)
    q = b.QuantizeLinear(b.Div(groups, scale), 1.0, ZERO)
    return in_float(b, b.Reshape(b.Mul(b.DequantizeLinear(q, 1.0, ZERO), scale), [0, 0, k]), k, n)


def with_four_bits(b, x, k, n):
    scale = b.Div(largest(b, x), 127.0)
    return in_float(b, b.Mul(b.Clip(b.Round(b.Div(x, scale)), -8.0, 7.0), scale), k, n)


def planned(build, batch=2, length=5, **options):
    """The problems of a plan that agrees with ONNX's reference, and its other operators."""
    b = Builder()
    row_scales = 10 ** b.rng.uniform(-1, 1, (batch, length, 1)).astype("float32")
    model = b.model(build(b, b.input(b.normal(batch, length, 256) * row_scales)))
    plan = make_plan(model, Gpu(90), Options(**options))
    (got,), (want,) = (
        plan.run_reference(b.feeds).values(),
        ReferenceEvaluator(model).run(None, b.feeds),
    )
    rows = (x.reshape(batch * length, -1) for x in (got, want))
    assert min(map(similarity, *rows)) > 0.9999
    np.testing.assert_allclose(np.linalg.norm(got), np.linalg.norm(want), 1e-3)
    rest = {node.op for node in plan.graph.nodes()} - {
        "kernel",
        "output",
        "reshape",
        "const",
        "input",
    }
    return [kernel.attrs["problem"] for kernel in plan.graph.find("kernel")], rest


SPELLINGS = [
    ours,
    along_an_axis,
    rounded_in_float,
    by_the_reciprocal,
    from_both_extremes,
    dividing_by_the_maximum,
    in_groups,
]


@pytest.mark.parametrize("tokens", [(2, 5), (1, 1)], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_a_quantizer_and_a_product(spelling, tokens):
    problems, rest = planned(lambda b, x: b.Add(spelling(b, x, 256, 48), b.normal(48)), *tokens)
    assert ([problem.op for problem in problems], rest) == (["quantize", "gemm"], set())
    assert problems[1].epilogue.group_scales == (spelling is in_groups)


def test_a_narrower_clip_is_not_taken_for_int8():
    problems, _ = planned(lambda b, x: with_four_bits(b, x, 256, 48))
    assert {p.epilogue.row_scales for p in problems if p.op == "gemm"} == {False}


def feed_forward(b, x):
    x = b.Mul(b.LayerNormalization(x, 1 + b.normal(256, size=0.1)), np.exp(b.normal(256, size=0.3)))
    return in_groups(b, b.Gelu(b.Add(ours(b, x, 256, 384), b.normal(384))), 384, 64)


def test_norms_and_products_quantize_as_they_write():
    (norm, up, down), rest = planned(feed_forward)
    assert (norm.row_scales, norm.out_dtype, rest) == (True, None, set())
    assert (up.epilogue.out_scales, down.epilogue.group_scales) == (True, True)


def test_a_backend_without_groups_leaves_them_in_float():
    problems, _ = planned(feed_forward, backends="dp4a")
    epilogues = [p.epilogue for p in problems if p.op == "gemm"]
    assert [each.group_scales or each.out_scales for each in epilogues] == [False, False]
