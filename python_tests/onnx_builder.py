"""Writing small ONNX models in a few lines."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """Operators are methods: `b.MatMul(x, w)`. Arrays among their arguments become initializers."""

    def __init__(self, seed=0, opset=21):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.weights, self.inputs, self.feeds = [], [], [], {}

    def input(self, array, name=None, free=()):
        """`free` names its leading dimensions, which are then left free."""
        name = name or f"input{len(self.inputs)}"
        shape = [*free, *array.shape[len(free) :]]
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        self.feeds[name] = array
        return name

    def constant(self, value):
        if isinstance(value, str):
            return value
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.weights.append(
            numpy_helper.from_array(np.asarray(array), f"weight{len(self.weights)}")
        )
        return self.weights[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, domain="", **attributes):
            name = f"{op_type}_{len(self.nodes)}"
            results = [f"{name}:{i}" for i in range(outputs)]
            operands = [self.constant(each) for each in inputs]
            self.nodes.append(
                helper.make_node(op_type, operands, results, name, domain=domain, **attributes)
            )
            return results[0] if outputs == 1 else results

        return add

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def normal(self, *shape, size=1.0):
        return (self.rng.standard_normal(shape) * size).astype("float32")

    def bytes(self, shape, dtype):
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max + 1, shape), dtype)

    def fake_quantize(self, x, scale, zero=None):
        zero = np.int8(0) if zero is None else zero
        return self.DequantizeLinear(self.QuantizeLinear(x, scale, zero), scale, zero)

    def dense(self, x, k, n):
        """With symmetric per-channel weights and a bias, for an input that is quantized already."""
        scales = self.rng.uniform(0.5, 1.5, n).astype("float32") / np.float32(74 * k**0.5)
        weights = self.DequantizeLinear(
            self.bytes((k, n), "int8"), scales, np.zeros(n, "int8"), axis=1
        )
        return self.Add(self.MatMul(x, weights), self.normal(n, size=0.2))

    def dynamic_dense(self, x, k, n):
        """The same for a float input, as onnxruntime's dynamic recipe writes it."""
        values, scale, zero = self.DynamicQuantizeLinear(x, outputs=3)
        sums = self.MatMulInteger(values, self.bytes((k, n), "int8"), zero, np.zeros(n, "int8"))
        scales = self.Mul(scale, np.full(n, 1 / 74 / k**0.5, "float32"))
        floats = self.Mul(self.Cast(sums, to=onnx.TensorProto.FLOAT), scales)
        return self.Add(floats, self.normal(n, size=0.2))

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def encoder(layers=2, hidden=64, heads=2, dynamic=False, names=("input_ids", "attention_mask")):
    """A small BERT with free batch and seq, quantized as onnxruntime's recipes would."""
    b = Builder()
    ids = b.input(b.rng.integers(0, 50, (2, 9)), names[0], ("batch", "seq"))
    mask = b.input((np.arange(9) < [[9], [5]]).astype("int64"), names[1], ("batch", "seq"))
    hidden_keys = b.Sub(1.0, b.Cast(b.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.FLOAT))
    mask = b.Mul(hidden_keys, float(np.finfo("float32").min))

    def static(x, scale=0.03):
        return x if dynamic else b.fake_quantize(x, scale)

    dense = b.dynamic_dense if dynamic else b.dense

    def norm(x):
        return b.LayerNormalization(x, 1 + b.normal(hidden, size=0.1), b.normal(hidden, size=0.1))

    positions = b.Slice(b.normal(512, hidden), [0], b.Shape(ids, start=1), [0])
    x = norm(b.Add(b.Gather(b.normal(50, hidden), ids), positions))
    for _ in range(layers):
        x = static(x)
        q, k, v = (
            static(b.Transpose(b.Reshape(dense(x, hidden, hidden), [0, 0, heads, -1]), perm=order))
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = b.Add(b.Mul(b.MatMul(q, k), (hidden // heads) ** -0.5), mask)
        context = b.Transpose(b.MatMul(static(b.Softmax(scores), 1 / 127), v), perm=[0, 2, 1, 3])
        x = static(norm(b.Add(dense(static(b.Reshape(context, [0, 0, -1])), hidden, hidden), x)))
        x = norm(b.Add(dense(static(b.Gelu(dense(x, hidden, 2 * hidden))), 2 * hidden, hidden), x))
    return b.model(x), b.feeds
