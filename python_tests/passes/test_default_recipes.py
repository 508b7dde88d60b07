"""Files as onnxruntime's static quantizer writes them when it is told little: it quantizes the
result of every operator, and gives each a zero point."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

from python_tests.onnx_builder import Builder
from python_tests.passes.test_fusion import launches
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import verify
from tvm_int8cuda.support.gpu import Gpu

RECIPES = {
    "default": {},
    "symmetric": {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
    "products": {"op_types_to_quantize": ["MatMul"]},
    "qoperator": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    },
}
ON_BOTH = [False, pytest.param(True, marks=pytest.mark.gpu)]


def float_encoder(layers):
    b = Builder(opset=17)
    x = b.input(b.normal(2, 19, 64))
    mask = b.input(np.where(b.rng.random((2, 1, 1, 19)) < 0.2, -9, 0).astype("float32"))

    def dense(x, k, n):
        return b.Add(b.MatMul(x, b.normal(k, n, size=k**-0.5)), b.normal(n, size=0.2))

    def norm(x):
        return b.LayerNormalization(x, 1 + b.normal(64, size=0.1), b.normal(64, size=0.1))

    for _ in range(layers):
        q, k, v = (
            b.Transpose(b.Reshape(dense(x, 64, 64), [2, 19, 2, 32]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = b.Softmax(b.Add(b.Mul(b.MatMul(q, k), 32**-0.5), mask))
        context = b.Reshape(b.Transpose(b.MatMul(weights, v), perm=[0, 2, 1, 3]), [2, 19, 64])
        x = norm(b.Add(dense(context, 64, 64), x))
        up = dense(x, 64, 128)
        gelu = b.Mul(b.Mul(up, b.Add(b.Erf(b.Div(up, 2**0.5)), 1.0)), 0.5)
        x = norm(b.Add(dense(gelu, 128, 64), x))
    return b.model(x), b.feeds


def float_swish_network():
    b = Builder(opset=17)
    x = b.input(b.normal(2, 3, 12, 12))
    for channels in (3, 16):
        x = b.Conv(x, b.normal(16, channels, 3, 3, size=0.1), b.normal(16), pads=[1] * 4)
        x = b.Mul(x, b.Sigmoid(x))
    return b.model(b.MaxPool(x, kernel_shape=[2, 2])), b.feeds


def float_residual_network():
    b = Builder(opset=17)

    def conv(x, channels):
        return b.Conv(x, b.normal(16, channels, 3, 3, size=0.1), b.normal(16), pads=[1] * 4)

    x = b.MaxPool(b.Relu(conv(b.input(b.normal(2, 3, 12, 12)), 3)), kernel_shape=[2, 2])
    return b.model(b.Relu(b.Add(conv(b.Relu(conv(x, 16)), 16), x))), b.feeds


def quantized(model, feeds, recipe, folder):
    class Reader(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")
    quantization.quantize_static(
        folder / "float.onnx", folder / "q.onnx", Reader(), **RECIPES[recipe]
    )
    return onnx.load(folder / "q.onnx")


def disagreements(model, plan, feeds, on_gpu):
    return [each for each in verify(model, plan, feeds, on_gpu) if not each.agrees]


@pytest.mark.parametrize("on_gpu", ON_BOTH)
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_encoder_layer_is_nine_launches(recipe, on_gpu, tmp_path):
    counts = []
    for layers in (1, 2):
        floats, feeds = float_encoder(layers)
        model = quantized(floats, feeds, recipe, tmp_path)
        plan = make_plan(model, Gpu(90), Options())
        counts.append(len(launches(plan)))
    assert counts[1] - counts[0] == 9
    assert disagreements(model, plan, feeds, on_gpu) == []


@pytest.mark.parametrize("on_gpu", ON_BOTH)
@pytest.mark.parametrize("recipe", ["default", "qoperator"])
def test_a_quantized_activation_is_a_table_in_its_convolution(recipe, on_gpu, tmp_path):
    floats, feeds = float_swish_network()
    model = quantized(floats, feeds, recipe, tmp_path)
    plan = make_plan(model, Gpu(90), Options())
    assert launches(plan)[1:4] == ["conv2d", "conv2d", "max_pool"]
    assert disagreements(model, plan, feeds, on_gpu) == []


@pytest.mark.parametrize("on_gpu", ON_BOTH)
def test_images_after_a_relu_are_padded_with_zero_as_wgmma_needs(on_gpu, tmp_path):
    floats, feeds = float_residual_network()
    model = quantized(floats, feeds, "default", tmp_path)
    plan = make_plan(model, Gpu(90), Options())
    convolutions = [choice.problem for choice in plan.choices if choice.problem.op == "conv2d"]
    assert [p.pads_with_zero for p in convolutions[1:]] == [True, True]
    assert disagreements(model, plan, feeds, on_gpu) == []


def test_an_image_that_is_also_an_output_keeps_its_type():
    b, zero = Builder(), np.int8(-128)
    image = b.QuantizeLinear(b.input(b.normal(1, 16, 5, 5)), 0.02, zero)
    y = b.ConvInteger(image, b.bytes((16, 16, 3, 3), "int8"), zero, pads=[1] * 4)
    for outputs, dtype in (([y], "uint8"), ([y, image], "int8")):
        plan = make_plan(b.model(*outputs), Gpu(90), Options())
        assert [c.problem.a_dtype for c in plan.choices if c.problem.op == "conv2d"] == [dtype]
        expected = ReferenceEvaluator(b.model(*outputs)).run(None, b.feeds)
        np.testing.assert_equal(list(plan.run_reference(b.feeds).values()), expected)


def test_a_value_that_is_read_elsewhere_stays_out_of_a_table():
    b = Builder()
    x = b.fake_quantize(b.dense(b.fake_quantize(b.input(b.normal(4, 32)), 0.03), 32, 16), 0.04)
    gate = b.fake_quantize(b.Sigmoid(x), 0.01)
    product = b.QuantizeLinear(b.Mul(x, gate), 0.03, np.int8(0))
    for outputs, tabulated in (([product], True), ([product, gate], False)):
        choices = make_plan(b.model(*outputs), Gpu(90), Options()).choices
        assert [c.problem.epilogue.table for c in choices if c.problem.op == "gemm"] == [tabulated]
