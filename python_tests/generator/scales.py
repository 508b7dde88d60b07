"""Badly scaled inputs and weights: faint, loud, or with a small variation on a large offset.

Each graph ends in values of about 1, so that what fp16 loses on the way shows in its output.
"""

import numpy as np
from onnx import TensorProto

WIDTH = 64
ROWS = ["batch", "length", WIDTH]


def _input(b, shape, size=1.0, offset=0.0):
    def draw(rng, sizes):
        return (np.resize(offset, sizes) + size * rng.standard_normal(sizes)).astype("float32")

    return b.free_input(shape, draw)


def _projected(b, gain=1.0, x=None):
    """Of about that size, from a quantizer."""
    x = x or b.fake_quantize(b.free_input(ROWS), 0.0313)
    return b.Mul(b.dense(x, WIDTH, WIDTH), np.float32(gain))


def _weights(b, *shape, gain=1.0):
    return b.normal(
        *shape, size=gain * (shape[0] if len(shape) == 2 else np.prod(shape[1:])) ** -0.5
    )


def _norm(b, x, epsilon=1e-12):
    return b.LayerNormalization(x, 1 + b.normal(WIDTH, size=0.1), epsilon=epsilon)


def _attend(b, q, k, v):
    return b.Attention(q, k, v, q_num_heads=2, kv_num_heads=2)


def quiet_spectrum(b):
    """From an input, or bounded above but not below."""
    size = b.pick(1e-4, 1e-6)
    if b.option("input", "gated") == "input":
        amplitude = _input(b, ROWS, size)
    else:
        amplitude = b.Mul(_projected(b), b.Exp(_input(b, ["batch", "length", 1], 1, np.log(size))))
    bands = b.MatMul(b.Mul(amplitude, amplitude), np.abs(_weights(b, WIDTH, 32)))
    return [b.Sub(b.Log(b.Max(bands, 1e-20)), np.float32(2 * np.log(size)))]


def faint_or_loud_input(b):
    size = b.pick(1e-9, 1e-6, 1e6, 1e9)
    x = _input(b, ROWS, size)
    if b.option("float", "dynamic") == "float":
        y = b.MatMul(x, _weights(b, WIDTH, WIDTH))
    else:
        values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
        sums = b.MatMulInteger(values, b.bytes((WIDTH, WIDTH), "int8"), zero)
        y = b.Mul(b.Cast(sums, to=TensorProto.FLOAT), b.Mul(scale, 1 / 600))
    return [_norm(b, b.pick(y, b.Relu(y)), 1e-24)]


def features_on_an_offset(b):
    how = b.option("bias", "weights that sum to 0", "norm", "integers")
    w = _weights(b, WIDTH, WIDTH)
    if how == "integers":
        counts = b.free_input(ROWS, lambda rng, shape: rng.integers(4997, 5004, shape, "int32"))
        return [b.MatMul(b.Cast(counts, to=TensorProto.FLOAT), w - w.mean(0))]
    x = _input(b, ROWS, 1, 2000)
    if how == "bias":
        return [b.Add(b.MatMul(x, w), -2000 * w.sum(0))]
    w = w - w.mean(0)
    return [_norm(b, b.MatMul(x, w + np.float32(1 / WIDTH))) if how == "norm" else b.MatMul(x, w)]


def image_on_an_offset(b):
    how = b.option("bias", "edges", "one channel", "instance norm", "two layers", "faint", "plain")
    size, offset = {"faint": (1e-8, 0), "bias": b.pick((1, 2000), (0.005, 10))}.get(how, (1, 2000))
    levels = np.float32([offset, 0, 0] if how == "one channel" else [offset] * 3).repeat(12 * 12)
    w, x = _weights(b, 16, 3, 3, 3), _input(b, ["batch", 3, 12, 12], size, levels)
    if how in ("edges", "one channel"):
        flat = slice(1 if how == "one channel" else 3)
        w[:, flat] -= w[:, flat].mean((2, 3), keepdims=True)
    y = b.Conv(x, w, *[-offset * w.sum((1, 2, 3))] * (how == "bias"))
    if how == "instance norm":
        y = b.InstanceNormalization(y, 1 + b.normal(16, size=0.1), b.normal(16))
    if how == "two layers":
        edges = _weights(b, 16, 16, 3, 3)
        y = b.Conv(y, edges - edges.mean((2, 3), keepdims=True))
    last = b.Transpose(y, perm=[0, 2, 3, 1])
    return [b.LayerNormalization(last, np.ones(16, "float32"), epsilon=1e-24)]


def offset_before_a_norm(b):
    how = b.option("bias", "each row's", "table", "positions", "weights", "twice", "saturated")
    y, offset = _projected(b, 0.05), np.full(WIDTH, b.pick(100, -60), "float32")
    if how == "each row's":
        y = b.Relu(b.Add(y, b.Mul(b.Sigmoid(_input(b, ["batch", "length", 1], 1, 2)), 100.0)))
    elif how == "table":
        ids = b.free_input(ROWS[:2], lambda rng, shape: rng.integers(0, 9, shape))
        y = b.Gather(b.normal(9, WIDTH, size=0.05) + b.normal(9, 1, size=100), ids)
    elif how == "positions":
        rows = b.fake_quantize(b.free_input(["batch", 7, WIDTH]), 0.0313)
        y = b.Add(_projected(b, 0.05, rows), b.normal(1, 7, WIDTH, size=0.05) + offset)
    elif how == "weights":
        y = b.MatMul(y, _weights(b, WIDTH, WIDTH) + b.normal(WIDTH, 1, size=250))
    elif how == "twice":
        y = b.RMSNormalization(b.Add(y, offset), np.ones(WIDTH, "float32"))
    elif how == "saturated":
        y = b.Tanh(b.Add(_projected(b, 0.2), 3.5))
    else:
        y = b.Add(y, offset)
    return [_norm(b, y)]


def badly_scaled_attention(b):
    how = b.option(
        "keys' bias", "keys' input", "values' bias", "values' input", "faint keys", "faint values"
    )
    x = b.fake_quantize(b.free_input(ROWS), 0.0313)
    q, k, v = (_projected(b, gain, x) for gain in (2, 1, 1))
    offset = b.normal(WIDTH, size=500)
    if how == "keys' input":
        return [_attend(b, q, _input(b, ROWS, 1, offset), v)]
    if how == "keys' bias":
        return [_attend(b, q, b.Add(k, offset), v)]
    if how == "values' bias":
        return [b.Sub(_attend(b, q, k, b.Add(v, offset)), offset)]
    if how == "values' input":
        return [b.Sub(_attend(b, q, k, _input(b, ROWS, 1, offset)), offset)]
    faint = b.Relu(_projected(b, 1e-7, x))
    if how == "faint keys":
        return [_attend(b, q, b.Mul(faint, 1e7), v)]
    return [_norm(b, _attend(b, q, k, faint), 1e-24)]


def uneven_channels(b):
    """Some are faint on the way, and later factors or weights even them out."""
    gains = np.where(b.rng.random(WIDTH) < 0.5, 1e-7, 1).astype("float32")
    y, w = b.Relu(b.Mul(_projected(b), gains)), _weights(b, WIDTH, WIDTH)
    how = b.option("factors", "weights", "the others made faint")
    if how == "factors":
        return [b.MatMul(b.Div(y, gains), w)]
    if how == "the others made faint":
        return [_norm(b, b.MatMul(y, w / gains[:, None] * np.float32(1e-7)), 1e-24)]
    return [_norm(b, b.MatMul(y, w / gains[:, None]))]


def large_angles(b):
    return [b.Sin(b.MatMul(_projected(b), _weights(b, WIDTH, WIDTH, gain=500)))]


FORMS = (
    *(quiet_spectrum, faint_or_loud_input, features_on_an_offset, image_on_an_offset),
    *(offset_before_a_norm, badly_scaled_attention, uneven_channels, large_angles),
)


def badly_scaled(b):
    return b.choose(*FORMS)(b)
