"""Operators that are written in terms of others, on what ONNX's own cases leave out."""

import numpy as np
import onnx
import pytest

import tvm_int8cuda
from python_tests.importer.test_onnx_node_tests import RUNS, plan_of
from python_tests.onnx_builder import Builder
from python_tests.similarity import similarity
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.importer import import_onnx

EXTENTS = dict(zip("abcde", (2, 3, 4, 5, 6), strict=True))


def computed(b, *outputs, limits=None, run=None):
    plan = plan_of(import_onnx(b.model(*outputs), None, limits))
    return list((run(plan, b.feeds) if run else plan.run_reference(b.feeds)).values())


@pytest.mark.parametrize("seed", range(60))
def test_any_einsum_agrees_with_numpy(seed):
    b, rng = Builder(opset=17), np.random.default_rng(seed)
    terms = ["".join(rng.choice([*EXTENTS], rng.integers(1, 4))) for _ in range(rng.integers(1, 4))]
    labels = rng.permutation(sorted(set("".join(terms))))
    result = "->..." + "".join(labels[: rng.integers(len(labels) + 1)]) if seed % 3 else ""
    leads = [(), (7,), (2, 1)]
    arrays = [b.normal(*leads[rng.integers(3)], *map(EXTENTS.get, term)) for term in terms]
    equation = ",".join(f"...{term}" for term in terms) + result
    (have,) = computed(b, b.Einsum(*map(b.input, arrays), equation=equation))
    np.testing.assert_allclose(have, np.einsum(equation, *arrays), 1e-4, 1e-4)


def test_quantize_makes_einsum_layers_int8_and_their_attention_fuses():
    b = Builder(opset=17)
    x = b.LayerNormalization(b.input(b.normal(8, 12, 64), "x"), *b.normal(2, 64))
    q, k, v = (b.Einsum(x, b.normal(64, 2, 32, size=0.1), equation="btd,dhe->bthe") for _ in "qkv")
    weights = b.Softmax(b.Mul(b.Einsum(q, k, equation="bqhe,bkhe->bhqk"), 32**-0.5))
    mixed = b.Einsum(weights, v, equation="bhqk,bkhe->bqhe")
    y = b.Einsum(b.normal(2, 32, 64, size=0.1), mixed, equation="hed,bqhe->bqd")
    model = b.model(y := b.Einsum(y, b.normal(16, 64, size=0.1), equation="...i,oi->...o"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, 1, (8, 12, 16)))
    int8 = tvm_int8cuda.quantize(model)
    report = tvm_int8cuda.inspect(int8)
    assert report["int8_ops_offloaded"] == report["int8_ops"] >= 5
    assert sum(each["op"].endswith("attention") for each in report["kernels"]) == 1
    (have,) = tvm_int8cuda.InferenceSession(int8, device="cpu").run(None, b.feeds)
    assert similarity(have, onnxruntime_session(model).run(None, b.feeds)[0]) > 0.995


@pytest.mark.parametrize("run", RUNS)
def test_products_over_a_shape_and_over_a_free_axis(run):
    b = Builder(opset=17)
    values = 1 + b.normal(3, 11, 4, size=0.3)
    x = b.input(values, "x", ("n", "t"))
    rows = b.ReduceProd(b.Slice(b.Shape(x), [0], [2]))
    flat = b.Reshape(x, b.Concat(rows, [4], axis=0))
    outputs = b.Neg(flat), b.ReduceProd(x, axes=[1, 2], keepdims=0)
    negated, products = computed(b, *outputs, limits="n=4,t=20", run=run)
    np.testing.assert_array_equal(negated, -values.reshape(33, 4))
    np.testing.assert_allclose(products, values.prod((1, 2)), 1e-5)


@pytest.mark.parametrize("run", RUNS)
def test_extreme_values_keep_their_digits(run):
    b = Builder(opset=18)
    values = np.float32([[-np.inf, -np.inf], [-60, -1e-10], [1e-10, 200], [np.inf, 0]])
    x, wide = b.input(values), values.astype("float64")
    signed = b.input(np.int8([[-128, 127, -128], [5, 0, 0]]))
    outputs = b.Softplus(x), b.Elu(x), b.ReduceLogSumExp(x, [1]), b.ArgMin(signed, axis=1)
    softplus, elu, sums, least = computed(b, *outputs, run=run)
    np.testing.assert_allclose(softplus, np.logaddexp(wide, 0), 1e-4)
    np.testing.assert_allclose(elu, np.where(wide < 0, np.expm1(wide), wide), 1e-5)
    np.testing.assert_allclose(sums[:, 0], np.logaddexp(*wide.T), 1e-5, 1e-6)
    assert least.tolist() == [[0], [1]]


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("depth", [32, 80])
def test_weights_of_eight_bits_in_blocks(depth, zeros):
    b, blocks = Builder(opset=17), -(-depth // 32)
    values = b.rng.integers(0, 256, (16, blocks, 32), "uint8")
    scales, bias = np.abs(b.normal(16, blocks, 1, size=0.01)), b.normal(16)
    zero = b.rng.integers(100, 150, (16, blocks, 1), "uint8") if zeros else 128
    operands = values, scales.ravel(), zero[..., 0] if zeros else "", "", bias
    sizes = {"K": depth, "N": 16, "bits": 8, "block_size": 32, "domain": "com.microsoft"}
    model = b.model(b.MatMulNBits(b.input(x := b.normal(5, depth)), *operands, **sizes))
    (have,) = tvm_int8cuda.InferenceSession(model.SerializeToString(), device="cpu").run(
        None, b.feeds
    )
    weights = ((values.astype("float32") - zero) * scales).reshape(16, -1)[:, :depth]
    np.testing.assert_allclose(have, x @ weights.T + bias, 1e-4, 1e-4)


def test_an_output_after_a_stride_over_a_free_length_is_not_copied():
    b = Builder(opset=17)
    x = b.fake_quantize(b.input(b.normal(2, 16, 41), "x", ("n", 16, "t")), 0.03)
    frames = b.Conv(x, b.fake_quantize(b.normal(32, 16, 3), 0.03), strides=[2])
    frames = b.fake_quantize(b.Transpose(frames, perm=[0, 2, 1]), 0.2)
    model = b.model(b.MatMul(frames, b.fake_quantize(b.normal(32, 64), 0.03)))
    report = tvm_int8cuda.inspect(model, max_shapes="n=8,t=4000")
    assert "tvm" not in [each["backend"] for each in report["kernels"]]
