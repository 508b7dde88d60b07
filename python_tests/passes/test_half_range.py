"""Tensors between kernels are right however large or small, or the error names --float fp32."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tvm_int8cuda
from python_tests.generator import scales
from python_tests.generator.case import USUAL, Case, Mode
from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.problems import Product
from tvm_int8cuda.support.gpu import Gpu


def dynamic_layer(b, x, factor, convolves, bias=0.0):
    """Of 8 rows or pixels. Only a convolution's unbounded result is stored in fp16."""
    x = b.Reshape(x, [8, 64, 1, 1]) if convolves else x
    values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
    if convolves:
        sums = b.ConvInteger(values, b.bytes((64, 64, 1, 1), "int8"), zero)
    else:
        sums = b.MatMulInteger(values, b.bytes((64, 64), "int8"), zero)
    floats = b.Mul(b.Cast(sums, to=onnx.TensorProto.FLOAT), b.Mul(scale, factor / 74 / 8))
    if bias:
        floats = b.Add(floats, b.normal(*((64, 1, 1) if convolves else (64,)), size=bias))
    return floats


def feed_forward(gain=1.0, inputs=1.0, bias=True, convolves=True):
    """Two dynamically quantized layers. The tensor between them is about gain * inputs."""
    b = Builder()
    x = dynamic_layer(b, b.input(b.normal(8, 64, size=inputs)), gain, convolves, 0.1 * gain * bias)
    return b.model(b.Reshape(dynamic_layer(b, x, 1 / gain, convolves), [8, 64])), b.feeds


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
        {"inputs": 1e6, "convolves": False},
    ],
    ids=str,
)
def test_what_may_not_suit_fp16_stays_in_fp32(how):
    model, feeds = feed_forward(**how)
    plan = make_plan(model, Gpu(90), Options())
    assert stored_types(plan) == {"float32"}
    check(plan.run_reference, model, feeds)


@pytest.mark.parametrize("form", scales.FORMS, ids=lambda form: form.__name__)
def test_badly_scaled_graphs_keep_their_digits(form):
    for case in (Case(seed, form, Mode("fp16", (USUAL,))) for seed in range(24)):
        plan = make_plan(case.model, Gpu(90), Options(**case.options))
        case.check(plan.run_reference(case.feeds))


@pytest.mark.gpu
@pytest.mark.parametrize("form", scales.FORMS, ids=lambda form: form.__name__)
def test_badly_scaled_graphs_keep_their_digits_on_the_gpu(form):
    case = Case(0, form, Mode("fp16", (USUAL,)))
    case.check(tvm_int8cuda.compile(case.model, **case.options)(**case.feeds))


def attention_over_an_input(size, offset, mask):
    """Its values are an input, whose padding holds zeros. The output undoes their size and offset."""
    b, real = Builder(), np.arange(24) < np.reshape([24, 11 if mask else 24], (2, 1, 1, 1))
    q, k = (b.input(b.normal(2, 3, *shape)) for shape in ((24, 32), (32, 24)))
    v = b.input((offset + b.normal(2, 3, 24, 32, size=size)) * real.swapaxes(2, 3))
    scores = b.Mul(b.MatMul(b.fake_quantize(q, 0.03), b.fake_quantize(k, 0.03)), 0.18)
    if mask == "added":
        scores = b.Add(scores, b.Where(b.input(real), 0.0, -1e4))
    elif mask == "filled":
        scores = b.Where(b.input(real), scores, -np.inf)
    mixed = b.MatMul(b.Softmax(scores), v)
    return b.model(b.Div(b.Sub(mixed, float(offset)), float(size))), b.feeds


@pytest.mark.parametrize("mask", [None, "added", "filled"])
@pytest.mark.parametrize(("size", "offset"), [(1, 0), (1, 2000), (1, -2000), (1e-9, 0), (1e9, 0)])
def test_attention_over_unbounded_values_is_fused_and_keeps_their_digits(size, offset, mask):
    model, feeds = attention_over_an_input(size, offset, mask)
    plan = make_plan(model, Gpu(90), Options())
    assert [c.problem.op for c in plan.choices].count("attention") == 1
    check(plan.run_reference, model, feeds)


@pytest.mark.gpu
def test_attention_over_unbounded_values_on_the_gpu():
    model, feeds = attention_over_an_input(1, 2000, "added")
    check(tvm_int8cuda.compile(model), model, feeds)


@pytest.mark.parametrize(("size", "offset"), [(1, 0), (1, 2000), (1e-8, 0), (70, 128)])
def test_a_stem_that_passes_offsets_on_is_in_fp16_and_right_for_any_image(size, offset):
    b = Builder()
    x = b.input(offset + b.normal(2, 3, 16, 16, size=size))
    for channels, side in ((3, 4), (32, 2)):
        filters = b.normal(32, channels, side, side, size=channels**-0.5 / side)
        x = b.Gelu(b.Conv(x, filters, b.normal(32, size=0.1), strides=[side, side]))
    normal = b.LayerNormalization(b.Transpose(x, perm=[0, 2, 3, 1]), np.ones(32, "float32"))
    model = b.model(normal, b.QuantizeLinear(b.normal(2), 0.1))
    plan = make_plan(model, Gpu(90), Options())
    products = [c.problem for c in plan.choices if isinstance(c.problem, Product)]
    assert [(p.a_dtype, p.epilogue.out_dtype) for p in products] == [("float16", "float16")] * 2
    want, _ = ReferenceEvaluator(model).run(None, b.feeds)
    np.testing.assert_allclose(plan.run_reference(b.feeds)[normal], want, atol=0.01)


@pytest.mark.parametrize(("weights", "dtype"), [("float16", "float16"), ("float32", "float32")])
def test_an_fp16_input_is_multiplied_in_fp16_only_by_fp16_weights(weights, dtype):
    b = Builder()
    x = b.input((2000 + b.normal(8, 64)).astype("float16"))
    w = b.normal(64, 64, size=0.1)
    w = (w - w.mean(0)).astype(weights).astype("float32")
    y = b.MatMul(b.Cast(x, to=onnx.TensorProto.FLOAT), w)
    plan = make_plan(b.model(y, b.QuantizeLinear(b.normal(2), 0.1)), Gpu(90), Options())
    assert [c.problem.a_dtype for c in plan.choices if isinstance(c.problem, Product)] == [dtype]
    np.testing.assert_allclose(plan.run_reference(b.feeds)[y], b.feeds[x] @ w, atol=0.01)


def test_a_usual_encoder_is_in_fp16_up_to_its_output():
    plan = make_plan(encoder(dynamic=True)[0], Gpu(90), Options(shapes="batch=2,seq=9"))
    wide = [
        n for n in plan.graph.find("output") if n.dtype == "float32" and n.attrs["name"] == "out"
    ]
    assert len(wide) == 1


def test_an_overflow_in_a_stem_is_an_error():
    model, feeds = feed_forward(inputs=1e6)
    with pytest.raises(Int8CudaError, match="--float fp32"):
        make_plan(model, Gpu(90), Options()).run_reference(feeds)
    check(make_plan(model, Gpu(90), Options(float="fp32")).run_reference, model, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize("sign", [1, -1])
def test_a_product_that_gathers_no_range_reports_an_overflow(sign):
    b = Builder()
    product = b.Reshape(dynamic_layer(b, b.input(b.normal(8, 64)), 1.0, convolves=True), [8, 64])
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
