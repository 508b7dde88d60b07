"""Float products, gated feed-forwards, and factors for each channel."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.problems import Product
from tvm_int8cuda.support.gpu import Gpu


def products(b, output, error=2e-3, **options):
    """Returns the plan's products, after checking its result."""
    model = b.model(output)
    plan = make_plan(model, Gpu(90), Options(**options))
    (have,) = plan.run_reference(b.feeds).values()
    (want,) = ReferenceEvaluator(model).run(None, b.feeds)
    assert np.linalg.norm(have.astype("f8") - want) <= error * np.linalg.norm(want.astype("f8"))
    assert not list(plan.graph.find("matmul", "conv", "int_matmul"))
    kernels = [k for k in plan.graph.find("kernel") if isinstance(k.attrs["problem"], Product)]
    assert sum(k.attrs["int8_ops"] for k in kernels) == plan.graph.int8_ops
    return [k.attrs["problem"] for k in kernels]


@pytest.mark.parametrize(
    ("floats", "dtype", "error"), [("fp16", "float16", 2e-3), ("fp32", "float32", 1e-6)]
)
def test_int8_weights_alone_get_float_kernels_with_epilogues(floats, dtype, error):
    b = Builder()
    x = b.input(b.normal(2, 5, 32))
    y = b.Add(
        b.dense(
            b.Gelu(b.dense(b.LayerNormalization(x, b.normal(32), b.normal(32)), 32, 64)), 64, 32
        ),
        x,
    )
    up, down = products(b, y, error, float=floats, backends="cublas")
    assert (up.a_dtype, up.epilogue.steps, up.epilogue.out_dtype) == (dtype, ("gelu",), dtype)
    assert (down.b_dtype, down.epilogue.steps) == (dtype, ("residual",))


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_weights_beyond_fp16_are_rescaled(size):
    b = Builder()
    hidden = b.dense(b.fake_quantize(b.input(b.normal(4, 16)), 0.03), 16, 32)
    assert products(b, b.MatMul(hidden, b.normal(32, 8, size=size)))[1].b_dtype == "float16"


@pytest.mark.parametrize(("depth", "size"), [(32, 1e6), (32, 1e-9), (1, 1.0)])
def test_operands_that_do_not_suit_fp16_stay_wide(depth, size):
    b = Builder()
    hidden = b.Mul(b.dense(b.fake_quantize(b.input(b.normal(4, 16)), 0.03), 16, depth), size)
    assert products(b, b.MatMul(hidden, b.normal(depth, 8)), 1e-5)[1].a_dtype == "float32"


def test_a_batched_product_of_two_activations():
    b = Builder()
    hidden = b.dense(b.fake_quantize(b.input(b.normal(3, 7, 16)), 0.03), 16, 32)
    assert products(b, b.MatMul(hidden, b.input(b.normal(3, 32, 5))))[1].batch == 3


@pytest.mark.parametrize(
    ("image", "filters", "geometry", "op"),
    [
        ((2, 8, 9, 9), (8, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}, "conv2d"),
        ((2, 8, 20001), (8, 3), {"pads": [1, 1], "strides": [2]}, "conv2d"),
        ((2, 3, 8, 12), (3, 4, 4), {"strides": [4, 4]}, "gemm"),
        ((2, 3, 9, 12), (3, 4, 4), {"strides": [4, 4]}, "conv2d"),
    ],
)
def test_float_convolutions(image, filters, geometry, op):
    b = Builder()
    y = b.Conv(b.input(b.normal(*image)), b.normal(6, *filters, size=0.2), b.normal(6), **geometry)
    (conv,) = products(b, b.QuantizeLinear(b.Relu(y), 0.03, np.int8(0)), 5e-3)
    assert (conv.op, conv.a_dtype, conv.epilogue.out_dtype) == (op, "float16", "int8")


@pytest.mark.parametrize("zeros", [0, np.arange(6)], ids=["one", "each filter's"])
@pytest.mark.parametrize(("backends", "op"), [(None, "gemm"), ("cudnn", "conv2d")])
def test_an_int8_patch_embedding_is_a_gemm(zeros, backends, op):
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(2, 3, 8, 12)), 0.03, np.uint8(120))
    zeros = np.broadcast_to(zeros, 6).astype("int8")
    w = b.DequantizeLinear(b.bytes((6, 3, 4, 4), "int8"), np.full(6, 0.002, "f4"), zeros, axis=0)
    found = products(b, b.Conv(x, w, b.normal(6), strides=[4, 4]), 1e-5, backends=backends)
    assert found[-1].op == op


def test_a_factor_for_each_channel_after_an_activation():
    b = Builder()
    hidden = b.Gelu(b.dense(b.fake_quantize(b.input(b.normal(4, 16)), 0.03), 16, 32))
    smoothed = b.Div(b.Mul(hidden, b.normal(32)), 1 + b.normal(32, size=0.1))
    up, _ = products(b, b.dense(b.fake_quantize(smoothed, 0.02), 32, 8))
    assert (up.epilogue.steps, up.epilogue.out_dtype) == (("gelu", "gain"), "int8")


def linear_layers(b, x, recipe):
    """A function from a width to a product of x."""
    if recipe == "float":
        return lambda n: b.dense(x, 32, n)
    if recipe in ("static", "rounded"):
        rounded = b.fake_quantize(x, 0.03, np.uint8(120))
        if recipe == "static":
            return lambda n: b.dense(rounded, 32, n)

        def rounded_before_its_bias(n):
            sums = b.MatMul(rounded, b.DequantizeLinear(b.bytes((32, n), "int8"), 0.002))
            return b.Add(b.fake_quantize(sums, 0.03), b.normal(n))

        return rounded_before_its_bias
    if recipe == "dynamic":
        values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
    else:
        scale, zero = b.Div(b.ReduceMax(b.Abs(x), [-1]), 127.0), np.int8(0)
        values = b.QuantizeLinear(b.Div(x, scale), 1.0, zero)

    def dense(n):
        sums = b.MatMulInteger(values, b.bytes((32, n), "int8"), zero)
        scales = b.rng.uniform(0.001, 0.003, n).astype("float32")
        return b.Mul(b.Cast(sums, to=onnx.TensorProto.FLOAT), b.Mul(scale, scales))

    return dense


def gate_and_value(b, dense, packing):
    if packing == "apart":
        return dense(48), dense(48)
    packed = dense(96)
    if packing == "halves":
        return b.Split(packed, axis=-1, num_outputs=2, outputs=2)[::-1]
    return [b.Slice(packed, [start], [96], [-1], [2]) for start in (0, 1)]


@pytest.mark.parametrize("packing", ["apart", "halves", "alternating"])
@pytest.mark.parametrize("recipe", ["static", "rounded", "dynamic", "token", "float"])
def test_a_gated_feed_forward_is_one_product(recipe, packing):
    b = Builder()
    x = b.input(b.normal(2, 5, 32), free=("batch", "seq"))
    gate, value = gate_and_value(b, linear_layers(b, x, recipe), packing)
    curve = b.Gelu(gate) if packing == "halves" else b.Mul(gate, b.Sigmoid(gate))
    smoothed = b.Mul(b.Mul(value, curve), 1 + b.normal(48, size=0.2))
    y = b.dense(b.fake_quantize(smoothed, 0.02), 48, 8)
    gated, _ = products(b, y, 0.01, max_shapes="batch=3,seq=9")
    assert (gated.n, gated.epilogue.out_dtype) == (96, "int8")
    assert gated.epilogue.gate


@pytest.mark.parametrize(
    "finish",
    [
        lambda b, y, gate: b.Add(y, b.normal(48)),
        lambda b, y, gate: b.Add(y, b.input(b.normal(4, 48))),
        lambda b, y, gate: b.Mul(b.Relu(y), b.normal(48)),
        lambda b, y, gate: b.Mul(y, b.input(np.array([3], "float32"))),
        lambda b, y, gate: b.Add(y, gate),
    ],
)
def test_what_follows_a_gate_is_never_lost(finish):
    b = Builder()
    gate, value = gate_and_value(b, linear_layers(b, b.input(b.normal(4, 32)), "static"), "apart")
    products(b, finish(b, b.Mul(b.Relu(gate), value), gate), 2e-3)


def test_products_of_different_inputs_are_no_gate():
    b = Builder()
    one, other = (linear_layers(b, b.input(b.normal(4, 32)), "static")(48) for _ in range(2))
    assert len(products(b, b.Mul(b.Relu(one), other))) == 2
