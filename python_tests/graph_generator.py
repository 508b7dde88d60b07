"""Seeded small quantized graphs, aimed at where int8 compilers go wrong: zero points and unsigned
types, the per-channel axis, odd sizes, shared nodes and weights, bias scales, ties, masks, batches.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder

FLOAT = onnx.TensorProto.FLOAT
SIZES = (1, 2, 3, 7, 10, 16, 20, 32, 48, 67)


@dataclass
class Generated:
    model: onnx.ModelProto
    feeds: dict
    exact: bool  # every value is a small multiple of a power of two, so nothing may differ

    def expected(self):
        with np.errstate(all="ignore"):
            values = ReferenceEvaluator(self.model).run(None, self.feeds)
        return dict(zip((output.name for output in self.model.graph.output), values, strict=True))

    def options(self, seed):
        """Every other graph is compiled for a larger, free batch."""
        batch = len(next(iter(self.feeds.values())))
        sized = {"max_shapes": {"batch": batch + 2}} if seed % 2 else {"shapes": {"batch": batch}}
        return sized | {"float": "fp32"}

    def check(self, outputs):
        for name, want in self.expected().items():
            have = outputs[name]
            assert (have.shape, have.dtype) == (want.shape, want.dtype)
            error = np.abs(have.astype("float64") - want)
            if self.exact or want.dtype == "int32":
                np.testing.assert_array_equal(have, want)
            elif want.dtype.kind != "f":
                assert error.max() <= 1
                assert error.sum() <= max(1, 0.01 * error.size)
            else:  # a step that flips on the way moves a row
                size = np.abs(want).max()
                assert np.mean(error > 1e-4 * size) <= 0.05
                assert error.max() <= 0.05 * size


def _zero(b, shape=()):
    dtype = b.pick("int8", "uint8")
    centre = 128 * (dtype == "uint8")
    return np.asarray(
        b.pick(0 * b.bytes(shape, dtype) + centre, b.rng.integers(-60, 60, shape) + centre), dtype
    )


def _activation(b, *shape, scale=0.03):
    x = b.input(b.normal(*shape), free=("batch",))
    return b.fake_quantize(x, scale, _zero(b))


def _weights(b, shape, axis, depth):
    """Per tensor if `axis` is None. Some are floats behind Q and DQ, as training leaves them."""
    count = () if axis is None else (shape[axis],)
    scale = np.asarray(b.rng.uniform(0.5, 1.5, count) / 74 / depth**0.5, "float32")
    zero, along = _zero(b, count), {} if axis is None else {"axis": axis}
    values = b.bytes(shape, zero.dtype)
    if b.pick(False, False, True):
        values = b.QuantizeLinear(b.normal(*shape, size=depth**-0.5), scale, zero, **along)
    return b.DequantizeLinear(values, scale, zero, **along)


def _bias(b, n):
    """Its scale need not be the product's, and its integers may be huge."""
    size = b.pick(100, 2**30)
    return b.DequantizeLinear(b.rng.integers(-size, size, n).astype("int32"), 0.5 / size)


def _gelu(b, x):
    curve = b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)
    return b.Mul(b.Mul(x, curve), b.pick(0.5, 0.5, 0.49))  # the last only looks like GELU


def _quantized_activation(b, y):
    """Each operator between its own quantizers."""

    def stored(x, scale):
        return b.fake_quantize(x, scale, _zero(b))

    x = stored(y, 0.0413)
    gate = stored(b.pick(b.Sigmoid, b.Tanh, b.Erf)(x), 0.0151)
    return stored(b.pick(gate, b.Mul(x, gate)), 0.0297)


def _tail(b, y, shape):
    """Returns the outputs: the end of the chain, and sometimes a value from its middle."""
    outputs = []
    steps = (
        b.Relu,
        lambda y: _gelu(b, y),
        lambda y: b.Clip(y, -0.5, 1.25),
        lambda y: b.Mul(y, b.pick(0.7, -1.3)),
        lambda y: b.Add(y, y),
        lambda y: b.Sub(b.normal(shape[-1]), y),
        lambda y: b.Add(y, b.normal(*shape[1:])),
        lambda y: b.Add(b.input(b.normal(*shape), free=("batch",)), y),
        lambda y: b.Add(y, _activation(b, *shape)),
        lambda y: b.fake_quantize(y, b.pick(0.0051, 0.0413), _zero(b)),
        lambda y: b.Add(b.fake_quantize(y, 0.0413, _zero(b)), b.normal(shape[-1])),
        lambda y: _quantized_activation(b, y),
    )
    for _ in range(b.rng.integers(4)):
        outputs += [y] * b.pick(0, 0, 0, 1)
        y = b.pick(*steps)(y)
    return [*outputs, b.pick(y, b.QuantizeLinear(y, 0.0297, _zero(b)))]


def dense(b, batch):
    m, n, k = (b.pick(*SIZES) for _ in range(3))
    n = b.pick(n, m, k)  # equal sizes hide a wrong axis
    if b.pick(True, False):
        w = _weights(b, (n, k), b.pick(None, 0, 0, 1), k)
        y = b.Gemm(_activation(b, batch, k), w, _bias(b, n), transB=1, alpha=b.pick(1.0, 0.5))
        return _tail(b, y, (batch, n))
    x, w = _activation(b, batch, m, k), _weights(b, (k, n), b.pick(None, 1, 1, 0), k)
    sharing = [b.MatMul(b.pick(x, _activation(b, batch, m, k)), w)] * b.pick(0, 1)
    return sharing + _tail(b, b.Add(b.MatMul(x, w), _bias(b, n)), (batch, m, n))


def batched(b, batch):
    m, n, k = (b.pick(*SIZES) for _ in range(3))
    left, right = b.pick((3, 3), (1, 3), (3, 1))
    x = _activation(b, batch, left, m, k)
    y = b.pick(
        lambda: _activation(b, batch, right, k, n),
        lambda: b.Transpose(_activation(b, batch, right, n, k), perm=[0, 1, 3, 2]),
        lambda: _weights(b, (3, k, n), b.pick(None, 0, 2), k),
    )()
    return _tail(b, b.Mul(b.MatMul(x, y), k**-0.5), (batch, 3, m, n))


def integer(b, batch):
    m, n, k = (b.pick(*SIZES) for _ in range(3))
    a_zero, b_zero = _zero(b), _zero(b, b.pick((), (n,)))
    w = b.bytes((k, n), b_zero.dtype)
    if b.pick(True, False):
        x = b.input(b.normal(batch, m, k) + b.pick(0, 0, 9, -9), free=("batch",))
        values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
        sums = b.Cast(b.MatMulInteger(values, w, zero, b_zero), to=FLOAT)
        y = b.Mul(sums, b.Mul(scale, np.abs(b.normal(*b.pick((), (n,)), size=0.002))))
        return [scale] * b.pick(0, 1) + _tail(b, y, (batch, m, n))
    x = b.input(b.bytes((batch, m, k), a_zero.dtype), free=("batch",))
    return [b.MatMulInteger(x, w, b.pick(a_zero, a_zero, b.input(a_zero)), b_zero)]


def ties(b, batch):
    """Half of all values lie exactly between two steps."""
    x = b.input(b.rng.integers(-40, 40, (batch, 5, 16)).astype("float32") / 4, free=("batch",))
    w = b.DequantizeLinear(b.rng.integers(-2, 3, (16, 24)).astype("int8"), 0.5, np.int8(0))
    y = b.MatMul(b.fake_quantize(x, 0.5, _zero(b)), w)
    y = b.pick(y, b.Relu(b.fake_quantize(y, 0.5, _zero(b))))
    return [b.QuantizeLinear(y, b.pick(0.5, 1.0), b.pick(np.int8(3), np.uint8(131), np.int8(0)))]


def convolution(b, batch):
    groups, channels, filters = b.pick(1, 1, 1, 2), b.pick(1, 3, 4, 16), b.pick(1, 5, 16, 32)
    size = [b.pick(1, 2, 3), b.pick(1, 3)]
    window = {
        "strides": [b.pick(1, 2), b.pick(1, 2)],
        "dilations": [b.pick(1, 2), 1],
        "pads": [b.pick(0, 1, 2) for _ in range(4)],
        "group": groups,
        "kernel_shape": size,
    }
    image, shape = (batch, channels * groups, 9, 8), (filters * groups, channels, *size)
    depth, kind = channels * size[0] * size[1], b.pick("qdq", "qdq", "linear", "integer")
    if kind == "qdq":
        w = _weights(b, shape, b.pick(None, 0), depth)
        y = b.Conv(_activation(b, *image), w, _bias(b, shape[0]), **window)
        y = b.fake_quantize(b.pick(y, b.Relu(y)), 0.0413, _zero(b))
        return [
            b.pick(y, b.MaxPool(y, kernel_shape=[2, 2], pads=[1, 0, 0, 1]), b.GlobalAveragePool(y))
        ]
    x_zero, w_zero = _zero(b), _zero(b)
    x, w = b.input(b.bytes(image, x_zero.dtype), free=("batch",)), b.bytes(shape, w_zero.dtype)
    if kind == "integer":
        return [b.ConvInteger(x, w, x_zero, w_zero, **window)]
    bias = b.rng.integers(-9999, 9999, shape[0]).astype("int32")
    return [
        b.QLinearConv(
            x, 0.03, x_zero, w, 0.004 / depth**0.5, w_zero, 0.0213, _zero(b), bias, **window
        )
    ]


def attention(b, batch):
    heads, size, queries, keys = (
        b.pick(1, 3),
        b.pick(32, 32, 64, 20),
        b.pick(1, 5, 19),
        b.pick(2, 19),
    )
    dtype, shifted = b.pick(np.int8, np.uint8), b.pick(False, True)

    def rounded(scores, step):
        return b.pick(scores, b.fake_quantize(scores, step, _zero(b)))

    def heads_of(length, order):
        x = b.input(b.normal(batch, length, heads, size), free=("batch",))
        zero = dtype(128 * (dtype == np.uint8) + shifted * b.rng.integers(-30, 30))
        return b.fake_quantize(b.Transpose(x, perm=order), 0.03, zero)

    scores = b.MatMul(heads_of(queries, [0, 2, 1, 3]), heads_of(keys, [0, 2, 3, 1]))
    scores = rounded(scores, 0.1373)
    scores = b.pick(b.Mul(scores, size**-0.5), b.Div(scores, size**0.5))
    scores = rounded(scores, b.pick(0.1373 / size**0.5, 0.0397))
    hidden = b.rng.random((batch, *b.pick((1, 1), (1, queries), (heads, queries)), keys)) < 0.3
    hidden[-1] = b.pick(hidden[-1], True)
    hide, rounds_masked = b.input(hidden, free=("batch",)), b.pick(False, True)
    # onnx.reference quantizes through int32, where a huge value wraps and does not saturate.
    lowest = -1000.0 if rounds_masked else float(np.finfo("float32").min)
    scores = b.pick(
        b.Add(scores, b.Where(hide, lowest, 0.0)),
        b.Where(hide, b.pick(lowest, -3.0), scores),
        b.Add(b.Add(scores, b.normal(heads, queries, keys)), b.Where(hide, lowest, 0.0)),
    )
    scores = b.fake_quantize(scores, 0.0519, _zero(b)) if rounds_masked else scores
    weights = b.Softmax(scores, axis=b.pick(-1, -1, -1, 2))
    stored = b.fake_quantize(
        weights, *b.pick((0.00791, None), (0.00397, np.uint8(0)), (0.00397, np.int8(-128)))
    )
    out = b.MatMul(stored, heads_of(keys, [0, 2, 1, 3]))
    return [weights] * b.pick(0, 0, 0, 1) + [b.pick(out, b.QuantizeLinear(out, 0.0213, _zero(b)))]


def norm(b, batch):
    rows, width = b.pick(1, 5), b.pick(3, 10, 48, 128)
    x = _activation(b, batch, rows, width)
    total = b.Add(b.dense(x, width, width), b.pick(x, b.normal(rows, width), b.normal(rows, 1)))
    axis = b.pick(-1, -1, -1, 1)
    centred = b.Sub(total, b.ReduceMean(total, [axis]))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), [axis]), 1e-3))
    gamma, beta = b.normal(width), b.normal(width)
    y = b.pick(
        b.Add(b.Mul(b.Div(centred, deviation), gamma), beta),
        b.LayerNormalization(total, gamma, beta),
    )
    return [total] * b.pick(0, 0, 1) + [y] * b.pick(0, 1) + [b.QuantizeLinear(y, 0.0297, _zero(b))]


KINDS = (dense, batched, integer, convolution, attention, dense, norm, convolution, ties)


def generate(seed):
    b, kind = Builder(seed), KINDS[seed % len(KINDS)]
    outputs = kind(b, b.pick(1, 2, 3))
    return Generated(b.model(*dict.fromkeys(outputs)), b.feeds, exact=kind is ties)
