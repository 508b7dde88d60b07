"""Tensors between kernels are right however large or small, or the error names --float fp32."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.gpu import Gpu


def feed_forward(gain=1.0, inputs=1.0, bias=True):
    """Two dynamically quantized layers. The tensor between them is about gain * inputs."""
    b = Builder()
    x = b.input(b.normal(8, 64, size=inputs))
    for factor in (gain, 1 / gain):
        values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
        sums = b.MatMulInteger(values, b.bytes((64, 64), "int8"), zero)
        x = b.Mul(b.Cast(sums, to=onnx.TensorProto.FLOAT), b.Mul(scale, factor / 74 / 8))
        x = b.Add(x, b.normal(64, size=0.1 * gain)) if bias and factor == gain else x
    return b.model(x), b.feeds


def stored_types(plan):
    return {n.dtype for n in plan.graph.find("output") if n.attrs["name"] == "out"} - {"uint8"}


def check(run, model, feeds):
    (have,), (want,) = run(feeds).values(), ReferenceEvaluator(model).run(None, feeds)
    assert np.abs(have - want).max() < 0.01 * np.abs(want).max()


@pytest.mark.parametrize(
    "how",
    [
        {"gain": 1e5},
        {"gain": 1e-7},
        {"inputs": 1e-7, "bias": False},
        {"inputs": 1e6, "bias": False},
    ],
    ids=str,
)
def test_what_may_not_suit_fp16_stays_in_fp32(how):
    model, feeds = feed_forward(**how)
    plan = make_plan(model, Gpu(90), Options())
    assert stored_types(plan) == {"float32"}
    check(plan.run_reference, model, feeds)


def test_a_usual_encoder_is_in_fp16_up_to_its_output():
    plan = make_plan(encoder(dynamic=True)[0], Gpu(90), Options(shapes="batch=2,seq=9"))
    wide = [
        n for n in plan.graph.find("output") if n.dtype == "float32" and n.attrs["name"] == "out"
    ]
    assert len(wide) == 1


def test_an_overflow_that_the_weights_do_not_predict_is_an_error():
    model, feeds = feed_forward(inputs=1e6)
    with pytest.raises(Int8CudaError, match="--float fp32"):
        make_plan(model, Gpu(90), Options()).run_reference(feeds)
    check(make_plan(model, Gpu(90), Options(float="fp32")).run_reference, model, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("sign", [1, -1])
def test_a_product_that_gathers_no_range_reports_an_overflow(sign):
    b = Builder()
    values, scale, zero = b.DynamicQuantizeLinear(b.input(b.normal(8, 64)), outputs=3)
    sums = b.MatMulInteger(values, b.bytes((64, 64), "int8"), zero)
    product = b.Mul(b.Cast(sums, to=onnx.TensorProto.FLOAT), b.Mul(scale, 1 / 600))
    model = b.model(b.LayerNormalization(b.Add(product, b.normal(64)), b.normal(64), b.normal(64)))
    compiled = tvm_int8cuda.compile(model)
    assert any(k["problem"].endswith("> float16") for k in compiled.inspect()["kernels"])
    (products,) = ReferenceEvaluator(model).run([product], b.feeds)
    unit = sign * b.feeds["input0"] / np.abs(products).max()
    compiled(input0=64000 * unit)
    with pytest.raises(Int8CudaError, match="--float fp32"):
        compiled(input0=67000 * unit)


@pytest.mark.gpu
@pytest.mark.parametrize("sign", [1, -1])
def test_the_gpu_reports_one_overflow_and_then_goes_on(sign):
    model, feeds = feed_forward()
    compiled, huge = tvm_int8cuda.compile(model), feeds["input0"].copy()
    huge[5, 7] = sign * 1e6
    for _ in range(3):  # without a CUDA graph, and with one
        check(compiled, model, feeds)
        with pytest.raises(Int8CudaError, match="--float fp32"):
            compiled(input0=huge)
