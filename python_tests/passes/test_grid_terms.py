"""SAM's position terms, which must never be held for every pair of tokens."""

import numpy as np
import pytest

from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.support.gpu import Gpu

HEADS, SIZE, WIDTH = 2, 32, 64


def by_distance(b, side):
    at = np.arange(side)
    return b.normal(2 * side - 1, SIZE, size=0.2)[at[:, None] - at + side - 1]


def by_pair(b, side):
    return b.normal(side, side, SIZE, size=0.2)


def layer(height, width, table=by_distance, of=0, across="bhwc,wkc->bhwk", masked=False):
    b, tokens = Builder(opset=17), height * width
    x = b.fake_quantize(b.input(b.normal(3, tokens, WIDTH), "x", ("batch",)), 0.03)
    qkv = b.Reshape(b.dense(x, WIDTH, 3 * WIDTH), [-1, tokens, 3, HEADS, SIZE])
    qkv = b.Reshape(b.Transpose(qkv, perm=[2, 0, 3, 1, 4]), [3, -1, tokens, SIZE])
    q, k, v = parts = [b.Gather(qkv, i) for i in range(3)]
    scores = b.MatMul(b.Mul(q, SIZE**-0.5), b.Transpose(k, perm=[0, 2, 1]))
    cells = b.Reshape(parts[of], [-1, height, width, SIZE])
    by_row = b.Einsum(cells, table(b, height), equation="bhwc,hkc->bhwk")
    by_column = b.Einsum(cells, table(b, width), equation=across)
    terms = b.Add(b.Unsqueeze(by_row, [4]), b.Unsqueeze(by_column, [3]))
    scores = b.Add(scores, b.Reshape(terms, [-1, tokens, tokens]))
    if masked:
        scores = b.Add(scores, b.normal(tokens))
    y = b.Reshape(b.MatMul(b.Softmax(b.Mul(scores, 0.7)), v), [-1, HEADS, height, width, SIZE])
    return b.model(b.Transpose(y, perm=[0, 2, 3, 1, 4])), b.feeds


def attention_in_agreeing_plan(model, feeds, arch=90):
    plan = make_plan(model, Gpu(arch), Options(max_shapes="batch=4"))
    (have,) = plan.run_reference(feeds).values()
    np.testing.assert_allclose(have, onnxruntime_session(model).run(None, feeds)[0], atol=0.01)
    problems = [node.attrs["problem"] for node in plan.graph.find("kernel")]
    (attention,) = (problem for problem in problems if problem.op == "attention")
    return attention, [problem.op for problem in problems]


@pytest.mark.parametrize(("grid", "arch"), [((4, 4), 90), ((3, 7), 90), ((6, 5), 75)])
def test_attention_computes_the_terms_itself(grid, arch):
    attention, ops = attention_in_agreeing_plan(*layer(*grid), arch)
    assert (attention.grid, attention.bias, attention.mask) == (grid, None, None)
    assert ops[ops.index("gemm") :] == ["gemm", "attention"]


@pytest.mark.parametrize(
    "change",
    [
        {"table": by_pair},
        {"of": 1},
        {"across": "bhwc,hkc->bhwk"},
        {"across": "bwhc,wkc->bhwk"},
        {"across": "bhwc,wkc->bhkw"},
        {"masked": True},
    ],
)
def test_other_terms_are_a_bias(change):
    attention, _ = attention_in_agreeing_plan(*layer(4, 4, **change))
    assert attention.bias and not attention.grid


def test_windows_that_are_stored_in_fp16_are_not_copied_for_attention():
    b = Builder(opset=17)
    x = b.dense(b.fake_quantize(b.input(b.normal(32, 64, WIDTH)), 0.03), WIDTH, WIDTH)
    x = b.Add(b.Transpose(x, perm=[1, 0, 2]), b.Reshape(x, [64, 32, WIDTH]))
    x = b.Reshape(x, [8, 256, WIDTH])
    normed = b.LayerNormalization(x, np.ones(WIDTH, "float32"))
    y = b.MatMul(b.Softmax(b.MatMul(normed, b.Transpose(normed, perm=[0, 2, 1]))), x)
    plan = make_plan(b.model(y), Gpu(90), Options())
    ops = [node.attrs["problem"].op for node in plan.graph.find("kernel")]
    assert ops[1:] == ["gemm", "generated", "norm", "attention"]
