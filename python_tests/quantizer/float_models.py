"""Small float models with a few loud channels, as trained ones have, and samples for them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from python_tests.onnx_builder import Builder
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.driver.verify import cosine

WIDTH, VOCABULARY = 64, 50


def _declared(b, y, shape):
    model = b.model(y)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, TensorProto.FLOAT, shape))
    return model


def transformer(layers=1, loudness=1.0, pre_norm=False, opset=17):
    """BERT's layers; or, with `pre_norm`, gated ones without biases. Token 0 is for padding."""
    b = Builder(opset=opset)
    ids, mask = (
        b.input(np.ones((1, 1), "int64"), name, ("batch", "seq"))
        for name in ("input_ids", "attention_mask")
    )
    hidden_keys = b.Sub(1.0, b.Cast(b.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT))
    gains = np.where(np.arange(WIDTH) % 32 == 5, loudness, 1).astype("float32")

    def dense(x, k, n, of_norm=False):
        weights = b.normal(k, n, size=k**-0.5)
        y = b.MatMul(x, weights / gains[:, None] if of_norm else weights)
        return y if pre_norm else b.Add(y, b.normal(n, size=0.2))

    def norm(x, gain=gains):
        return b.LayerNormalization(x, gain, b.normal(WIDTH, size=0.3) * gain)

    def attend(x):
        q, k, v = (
            b.Transpose(b.Reshape(dense(x, WIDTH, WIDTH, True), [0, 0, 2, -1]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = b.Softmax(b.Add(b.Mul(b.MatMul(q, k), 32**-0.5), b.Mul(hidden_keys, -1e30)))
        context = b.Transpose(b.MatMul(weights, v), perm=[0, 2, 1, 3])
        return dense(b.Reshape(context, [0, 0, WIDTH]), WIDTH, WIDTH)

    def feed_forward(x):
        y = dense(x, WIDTH, 256, True)
        if pre_norm:
            return dense(b.Mul(b.Mul(y, b.Sigmoid(y)), dense(x, WIDTH, 256, True)), 256, WIDTH)
        return dense(b.Mul(b.Mul(y, 0.5), b.Add(b.Erf(b.Div(y, 2**0.5)), 1.0)), 256, WIDTH)

    table = b.normal(VOCABULARY, WIDTH)
    table[0, 9] = 1000
    x = b.Gather(table, ids)
    for block in (attend, feed_forward) * layers:
        normal = norm(x)
        x = b.Add(block(normal), x if pre_norm else normal)
    return _declared(b, b.Div(x, 1.0 if pre_norm else gains), ["batch", "seq", WIDTH])


def sentences(count, length=12, seed=0):
    rng = np.random.default_rng(seed)
    mask = (np.arange(length) < rng.integers(3, length + 1, (count, 1))).astype("int64")
    return {"input_ids": rng.integers(1, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def residual_network():
    b = Builder(opset=17)

    def conv(x, k, n, size=3):
        y = b.Conv(x, b.normal(n, k, size, size, size=k**-0.5 / size), pads=[size // 2] * 4)
        return b.BatchNormalization(y, *1 + b.normal(4, n, size=0.1))

    x = b.Relu(conv(b.input(b.normal(1, 3, 8, 8), "image", ("batch",)), 3, 16))
    x = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = b.Relu(b.Add(conv(b.Relu(conv(x, 16, 32)), 32, 32), conv(x, 16, 32, 1)))
    pooled = b.Flatten(b.GlobalAveragePool(x))
    return _declared(b, b.Gemm(pooled, b.normal(20, 32), b.normal(20), transB=1), ["batch", 20])


def images(count, seed=0):
    return {"image": np.random.default_rng(seed).standard_normal((count, 3, 8, 8), "float32")}


def output_of(model, feeds):
    """In onnxruntime; at the real positions, if there is a mask."""
    y = onnxruntime_session(model).run(None, feeds)[0]
    return y[feeds["attention_mask"] > 0] if "attention_mask" in feeds else y


def kept(int8, floats, feeds):
    """The cosine of a valid int8 model to the float one."""
    onnx.checker.check_model(int8, full_check=True)
    assert {node.domain for node in int8.graph.node} == {""}
    return cosine(output_of(int8, feeds), output_of(floats, feeds))
