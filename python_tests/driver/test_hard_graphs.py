"""Graphs that are very deep, or whose shapes are unusual."""

import sys

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tvm_int8cuda
from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.gpu import Gpu


def agrees(b, y):
    model = b.model(y)
    (got,) = make_plan(model, Gpu(90), Options(float="fp32")).run_reference(b.feeds).values()
    np.testing.assert_allclose(got, ReferenceEvaluator(model).run(None, b.feeds)[0], 1e-3, 1e-4)


def product(b, *shape):
    return b.dense(b.fake_quantize(b.input(b.normal(*shape, 16)), 0.03), 16, 16)


@pytest.mark.parametrize("last", ["Identity", "LayerNormalization"])
@pytest.mark.parametrize(
    ("step", "depth"),
    [
        (lambda b, y: b.Mul(y, -1.0001), sys.getrecursionlimit() + 100),
        (lambda b, y: b.Mul(b.Add(b.Relu(y), b.Tanh(y)), 0.55), 60),
        (lambda b, y: b.Mul(b.Add(y, y), 0.5), 60),
    ],
    ids=["chain", "diamonds", "doubled"],
)
def test_deep_graphs_neither_recurse_nor_take_exponential_time(step, depth, last):
    b = Builder()
    y = product(b, 2)
    for _ in range(depth):
        y = step(b, y)
    agrees(b, y if last == "Identity" else b.LayerNormalization(y, b.normal(16)))


def test_a_mask_shorter_than_the_keys():
    b = Builder(opset=24)
    agrees(b, b.Attention(*(product(b, 1, 2, 5) for _ in "qkv"), b.input(b.normal(5, 3))))


def test_squeezing_a_free_dimension():
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(1, 16), "x", ("batch",)), 0.03)
    free = Options(max_shapes="batch=4")
    with pytest.raises(tvm_int8cuda.Int8CudaError, match=r"Squeeze.* shapes="):
        make_plan(b.model(b.Squeeze(x)), Gpu(90), free)
    plan = make_plan(b.model(b.Squeeze(x, [0])), Gpu(90), free)
    assert [y.shape for y in plan.run_reference(b.feeds).values()] == [(16,)]
    with pytest.raises(tvm_int8cuda.Int8CudaError, match="has the shape"):
        plan.run_reference({"x": b.normal(2, 16)})
