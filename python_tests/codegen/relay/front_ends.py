"""Small models, made int8 in the ways that TVM's users have."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tvm
from onnxruntime import quantization
from tvm import relay

from python_tests.onnx_builder import Builder

SYMMETRIC = {"ActivationSymmetric": True}
INPUTS = {
    "op_types_to_quantize": ["MatMul"],
    "extra_options": SYMMETRIC | {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
}
RECIPES = {
    "inputs": INPUTS,
    "inputs by channel": INPUTS | {"per_channel": True},
    "products": {"op_types_to_quantize": ["MatMul"]},
    "all": {},
    "all by channel": {"per_channel": True, "extra_options": SYMMETRIC},
}


def _finished(b, output, shape):
    model = b.model(output)
    del model.opset_import[1:]
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(output, 1, shape))
    return model, b.feeds


def bert(layers=2, batch=2, seq=16, hidden=64, heads=2):
    """In float, with the operators of PyTorch's export. It has eight products in a layer."""
    b = Builder(opset=17)
    ids = b.input(b.rng.integers(0, 50, (batch, seq)), "input_ids")
    lengths = np.linspace(seq, seq // 2, batch)[:, None]
    mask = b.input((np.arange(seq) < lengths).astype("int64"), "attention_mask")

    def number(value):
        return np.float32([value])  # relay.quantize fails on a constant of rank 0

    mask = b.Mul(b.Sub(1.0, b.Cast(b.Unsqueeze(mask, [1, 2]), to=1)), -10.0)

    def dense(x, k, n):
        return b.Add(b.normal(n, size=0.2), b.MatMul(x, b.normal(k, n, size=k**-0.5)))

    def norm(x):
        return b.LayerNormalization(x, 1 + b.normal(hidden, size=0.1), b.normal(hidden, size=0.1))

    x = norm(b.Add(b.Gather(b.normal(50, hidden), ids), b.normal(1, seq, hidden)))
    for _ in range(layers):
        q, k, v = (
            b.Transpose(b.Reshape(dense(x, hidden, hidden), [batch, seq, heads, -1]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = b.Add(b.Mul(b.MatMul(q, k), number((hidden // heads) ** -0.5)), mask)
        context = b.Transpose(b.MatMul(b.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
        x = norm(b.Add(dense(b.Reshape(context, [batch, seq, -1]), hidden, hidden), x))
        up = dense(x, hidden, 4 * hidden)
        up = b.Mul(b.Mul(up, b.Add(b.Erf(b.Div(up, number(2**0.5))), number(1))), number(0.5))
        x = norm(b.Add(dense(up, 4 * hidden, hidden), x))
    return _finished(b, x, (batch, seq, hidden))


def resnet():
    """In float: a stem, two blocks and a classifier. It has six convolutions."""
    b = Builder(opset=17)

    def conv(x, channels, filters, size=3, stride=1):
        w = b.normal(filters, channels, size, size, size=(channels * size * size) ** -0.5)
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "strides": [stride] * 2}
        return b.Conv(x, w, b.normal(filters, size=0.2), **window)

    x = b.Relu(conv(b.input(b.normal(2, 3, 16, 16), "pixels"), 3, 16))
    x = b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    x = b.Relu(b.Add(conv(b.Relu(conv(x, 16, 16)), 16, 16), x))
    x = b.Relu(b.Add(conv(b.Relu(conv(x, 16, 32, 3, 2)), 32, 32), conv(x, 16, 32, 1, 2)))
    x = b.Flatten(b.GlobalAveragePool(x))
    return _finished(b, b.Gemm(x, b.normal(16, 32, size=0.2), b.normal(16), transB=1), (2, 16))


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.get_next_ = functools.partial(next, iter([feeds]), None)

    def get_next(self):
        return self.get_next_()


def quantized(model, feeds, recipe):
    """By onnxruntime, as QuantizeLinear and DequantizeLinear around float operators."""
    with tempfile.TemporaryDirectory() as folder:
        floats, int8 = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, floats)
        quantization.quantize_static(floats, int8, _Samples(feeds), **RECIPES[recipe])
        return onnx.load(int8)


def in_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def imported(model, feeds):
    module, _ = relay.frontend.from_onnx(model, {name: x.shape for name, x in feeds.items()})
    return relay.transform.InferType()(module)


def to_integers(model, feeds, **options):
    return relay.transform.FakeQuantizationToInteger(**options)(imported(model, feeds))


def by_relay_quantize(model, feeds, **options):
    with tvm.transform.PassContext(opt_level=3), relay.quantize.qconfig(**options):
        return relay.quantize.quantize(imported(model, feeds))
