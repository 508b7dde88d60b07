"""Masks and terms that depend on positions, which must never be held for every pair of tokens."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from python_tests.onnx_builder import Builder
from python_tests.similarity import similarity
from tvm_int8cuda.codegen import dispatch
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.problems.kinds.attention import UNBOUNDED
from tvm_int8cuda.support import dims
from tvm_int8cuda.support.gpu import Gpu

HEADS, SIZE, WIDTH, SPAN = 2, 64, 128, 4
MASK = np.array([[1] * 9, [1] * 5 + [0] * 4, [0, 1, 1, 0, 1, 1, 1, 0, 1]])
LOWEST = float(np.finfo("float32").min)


def layer(change_scores=None, quantized=True, change_heads=None):
    """`change_scores` gets the scores, Q, K, and how far each key is ahead of each query."""
    b = Builder(opset=23)
    ids = b.input(b.rng.integers(0, 50, MASK.shape), "ids", ("batch", "seq"))
    mask = b.input(MASK, "mask", ("batch", "seq"))

    def rounded(x, scale=0.03):
        return b.fake_quantize(x, scale) if quantized else x

    def heads(x):
        split = b.Reshape(b.dense(x, WIDTH, WIDTH), [0, 0, HEADS, SIZE])
        return b.Transpose(split, perm=[0, 2, 1, 3])

    x = b.LayerNormalization(b.Gather(b.normal(50, WIDTH), ids), np.ones(WIDTH, "float32"))
    x = b.fake_quantize(x, 0.03)
    q, k, v = heads(x), heads(x), heads(x)
    at = b.Range(np.int64(0), b.Gather(b.Shape(ids), 1), np.int64(1))
    if change_heads:
        q, k = change_heads(b, (q, k), at)
    q, k, v = map(rounded, (q, k, v))
    scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), SIZE**-0.5)
    if change_scores:
        scores = change_scores(b, scores, q, k, b.Sub(at, b.Unsqueeze(at, [1])))
    scores = b.Where(b.Equal(b.Unsqueeze(mask, [1, 2]), 0), LOWEST, scores)
    context = b.MatMul(rounded(b.Softmax(scores), 1 / 127), v)
    context = b.Reshape(b.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
    return b.model(b.dense(b.fake_quantize(context, 0.02), WIDTH, WIDTH)), b.feeds


def causal(b, scores, q, k, ahead):
    return b.Where(b.Greater(ahead, 0), LOWEST, scores)


def window(b, scores, q, k, ahead):
    return b.Add(scores, b.Mul(b.Cast(b.Greater(b.Abs(ahead), 3), to=TensorProto.FLOAT), -1e30))


def relative(b, scores, q, k, ahead, quantized):
    def term(tokens):
        table = b.normal(HEADS, SIZE, 2 * SPAN)
        table = b.fake_quantize(table, 0.03) if quantized else table
        columns = b.Clip(b.Sub(SPAN, ahead), 0, 2 * SPAN - 1)
        picked = b.GatherElements(b.MatMul(tokens, table), b.Expand(columns, shape), axis=-1)
        return b.Mul(picked, 0.2)

    shape = b.Concat(b.Shape(q, end=3), b.Shape(q, start=2, end=3), axis=0)
    return b.Add(scores, b.Add(term(q), b.Transpose(term(k), perm=[0, 1, 3, 2])))


def bands(plan):
    every = (getattr(choice.problem, "attention", choice.problem) for choice in plan.choices)
    return [problem.band for problem in every if problem.op == "attention"]


def agreeing_plan(model, feeds, **options):
    plan = make_plan(model, Gpu(90), Options(**options))
    (got,), (want,) = (
        plan.run_reference(feeds).values(),
        run_onnxruntime(model, feeds, set()).values(),
    )
    assert similarity(got[MASK > 0], want[MASK > 0]) > 0.999
    return plan


@pytest.mark.parametrize("padding", ["keep", "skip"])
@pytest.mark.parametrize(("spell", "band"), [(causal, (UNBOUNDED, 0)), (window, (3, 3))])
def test_a_band_is_computed_from_indices_so_memory_is_linear_in_length(spell, band, padding):
    plan = agreeing_plan(*layer(spell), max_shapes="batch=8,seq=8192", padding=padding)
    assert bands(plan) == [band]
    assert max(dims.largest(node.size) for node in plan.graph.nodes()) <= 8 * 8192 * 3 * WIDTH


@pytest.mark.parametrize(("gain", "band"), [(1.0, (UNBOUNDED, 0)), (500.0, None)])
def test_keys_behind_a_mild_mask_are_skipped_only_if_no_score_can_outweigh_it(gain, band):
    def mild(b, scores, q, k, ahead):
        return b.Add(b.Mul(scores, gain), b.Where(b.Greater(ahead, 0), -1e4, 0.0))

    plan = make_plan(layer(mild)[0], Gpu(90), Options(max_shapes="batch=8,seq=512"))
    assert bands(plan) == [band]


@pytest.mark.parametrize("padding", ["keep", "skip"])
@pytest.mark.parametrize("sizes", [{"shapes": "batch=3,seq=9"}, {"max_shapes": "batch=4,seq=40"}])
@pytest.mark.parametrize("quantized", [True, False])
def test_debertas_two_relative_terms_are_one_kernel(quantized, sizes, padding):
    model, feeds = layer(lambda *given: relative(*given, quantized), quantized)
    plan = agreeing_plan(model, feeds, **sizes, padding=padding)
    assert {"relative", "attention"} <= {choice.problem.op for choice in plan.choices}
    assert not list(plan.graph.find("matmul", "int_matmul", "softmax", "transpose"))


def rotary(b, parts, at, speeds=32, gain=1.0):
    speeds = np.resize(b.normal(speeds), SIZE)
    angles = b.Mul(b.Unsqueeze(b.Cast(at, to=TensorProto.FLOAT), [1]), speeds)
    cos = b.Mul(b.Cos(angles), gain)

    def turned(x):
        low, high = b.Split(x, axis=-1, num_outputs=2, outputs=2)
        partners = b.Concat(b.Neg(high), low, axis=-1)
        return b.Add(b.Mul(x, cos), b.Mul(partners, b.Sin(angles)))

    return map(turned, parts)


@pytest.mark.parametrize("padding", ["keep", "skip"])
def test_rotation_and_a_window_are_inside_the_kernel_that_projects(padding):
    model, feeds = layer(window, False, rotary)
    plan = agreeing_plan(model, feeds, max_shapes="batch=4,seq=200", padding=padding)
    (choice,) = (c for c in plan.choices if c.problem.op == "projected_attention")
    assert choice.problem.heads.rotary_size == SIZE
    assert [part.problem.op for part in choice.parts] == ["gemm_heads", "attention"]


@pytest.mark.parametrize(
    ("sizes", "speeds", "gain", "shared_angles", "may_overflow"),
    [
        ("shapes", 32, 1.0, True, False),
        ("shapes", 64, 1.0, False, False),
        ("shapes", 32, 1000.0, True, True),
        ("max_shapes", 32, 1.0, False, True),
    ],
)
def test_only_constant_angles_are_read_once_and_bound_the_heads(
    sizes, speeds, gain, shared_angles, may_overflow
):
    model, _ = layer(None, False, lambda *given: rotary(*given, speeds, gain))
    plan = make_plan(model, Gpu(90), Options(**{sizes: "batch=4,seq=100"}))
    (fused,) = (c.problem for c in plan.choices if c.problem.op == "projected_attention")
    assert (fused.shared_angles, fused.may_overflow) == (shared_angles, may_overflow)


def test_each_of_the_two_launches_gets_its_own_bias():
    def added(b, scores, q, k, ahead):
        distance = b.Cast(b.Abs(ahead), to=TensorProto.FLOAT)
        return b.Add(scores, b.Mul(distance, np.float32([[[-0.5]], [[-0.25]]])))

    plan = agreeing_plan(*layer(added), max_shapes="batch=4,seq=200")
    (choice,) = (c for c in plan.choices if c.parts)
    lists = re.findall(r"tensors\[\] = \{(.*)\};", dispatch.dispatcher(choice))
    for part, given, name in zip(choice.parts, lists, ("bias", "score_bias"), strict=False):
        pointer = given.split(", ")[part.problem.slots.index("bias")]
        assert pointer == f"arguments[{dispatch.operand_slots(choice).index(name)}]"
