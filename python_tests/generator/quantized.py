"""Single quantized layers, aimed at where int8 compilers go wrong: zero points and unsigned types,
the per-channel axis, odd sizes, shared nodes and weights, bias scales, ties, masks and batches.
"""

import functools

import numpy as np

from python_tests.generator.drawing import FLOAT, LOWEST

SIZES = (1, 2, 3, 7, 10, 16, 20, 32, 48, 67)


def one_layer(kind):
    @functools.wraps(kind)
    def marked(b):
        b.is_one_layer = True
        return kind(b)

    return marked


def _zero(b, shape=()):
    """A zero point of either type: in the middle of its range, or off it."""
    dtype, middle = b.pick(("int8", 0), ("uint8", 128))
    return np.asarray(middle + b.pick(np.zeros(shape), b.rng.integers(-60, 60, shape)), dtype)


def _bytes_input(b, shape, dtype):
    return b.free_input(shape, lambda rng, sizes: rng.integers(0, 256, sizes).astype(dtype))


def _activation(b, *shape, scale=0.03):
    return b.fake_quantize(b.free_input(shape), scale, _zero(b))


def _weights(b, shape, axis, depth):
    """Per tensor if `axis` is None. Some are floats behind Q and DQ, as training leaves them."""
    count = () if axis is None else (shape[axis],)
    scale = np.asarray(b.rng.uniform(0.5, 1.5, count) / 74 / depth**0.5, "float32")
    zero, along = _zero(b, count), {} if axis is None else {"axis": axis}
    values = b.bytes(shape, zero.dtype)
    if b.chance(0.33):
        values = b.QuantizeLinear(b.normal(*shape, size=depth**-0.5), scale, zero, **along)
    return b.DequantizeLinear(values, scale, zero, **along)


def _bias(b, n):
    """Its scale need not be the product's, and its integers may be huge."""
    size = b.pick(100, 2**30)
    return b.DequantizeLinear(b.rng.integers(-size, size, n).astype("int32"), 0.5 / size)


def _gelu(b, x):
    curve = b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)
    return b.Mul(b.Mul(x, curve), b.near_miss("the half in GELU", 0.5, 0.49))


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
        lambda y: b.Add(b.free_input(shape), y),
        lambda y: b.Add(y, _activation(b, *shape)),
        lambda y: b.fake_quantize(y, b.pick(0.0051, 0.0413), _zero(b)),
        lambda y: b.Add(b.fake_quantize(y, 0.0413, _zero(b)), b.normal(shape[-1])),
        lambda y: _quantized_activation(b, y),
    )
    for _ in range(b.rng.integers(4)):
        outputs += b.sometimes(0.25, y)
        y = b.pick(*steps)(y)
    return [*outputs, b.pick(y, b.QuantizeLinear(y, 0.0297, _zero(b)))]


@one_layer
def dense(b):
    m, n, k = (b.pick(*SIZES) for _ in range(3))
    n = b.pick(n, m, k)  # equal sizes hide a wrong axis
    if b.chance(0.5):
        w = _weights(b, (n, k), b.pick(None, 0, 0, 1), k)
        y = b.Gemm(_activation(b, "batch", k), w, _bias(b, n), transB=1, alpha=b.pick(1.0, 0.5))
        return _tail(b, y, ("batch", n))
    x, w = _activation(b, "batch", m, k), _weights(b, (k, n), b.pick(None, 1, 1, 0), k)
    sharing = b.sometimes(0.5, b.MatMul(b.pick(x, _activation(b, "batch", m, k)), w))
    return sharing + _tail(b, b.Add(b.MatMul(x, w), _bias(b, n)), ("batch", m, n))


@one_layer
def batched(b):
    m, n, k = (b.pick(*SIZES) for _ in range(3))
    left, right = b.pick((3, 3), (1, 3), (3, 1))
    x = _activation(b, "batch", left, m, k)
    y = b.pick(
        lambda: _activation(b, "batch", right, k, n),
        lambda: b.Transpose(_activation(b, "batch", right, n, k), perm=[0, 1, 3, 2]),
        lambda: _weights(b, (3, k, n), b.pick(None, 0, 2), k),
    )()
    return _tail(b, b.Mul(b.MatMul(x, y), k**-0.5), ("batch", 3, m, n))


@one_layer
def integer(b):
    m, n, k = (b.pick(*SIZES) for _ in range(3))
    a_zero, b_zero = _zero(b), _zero(b, b.pick((), (n,)))
    w = b.bytes((k, n), b_zero.dtype)
    if b.chance(0.5):
        mean = b.pick(0, 0, 9, -9)
        x = b.free_input(("batch", m, k), lambda rng, s: rng.normal(mean, 1, s).astype("float32"))
        values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
        sums = b.Cast(b.MatMulInteger(values, w, zero, b_zero), to=FLOAT)
        y = b.Mul(sums, b.Mul(scale, np.abs(b.normal(*b.pick((), (n,)), size=0.002))))
        return b.sometimes(0.5, scale) + _tail(b, y, ("batch", m, n))
    x = _bytes_input(b, ("batch", m, k), a_zero.dtype)
    return [
        b.MatMulInteger(x, w, b.pick(a_zero, a_zero, _bytes_input(b, (), a_zero.dtype)), b_zero)
    ]


@one_layer
def ties(b):
    """Half of all values lie exactly between two steps."""
    b.is_exact = True
    x = b.free_input(
        ("batch", 5, 16), lambda rng, s: rng.integers(-40, 40, s).astype("float32") / 4
    )
    w = b.DequantizeLinear(b.rng.integers(-2, 3, (16, 24)).astype("int8"), 0.5, np.int8(0))
    y = b.MatMul(b.fake_quantize(x, 0.5, _zero(b)), w)
    y = b.pick(y, b.Relu(b.fake_quantize(y, 0.5, _zero(b))))
    return [b.QuantizeLinear(y, b.pick(0.5, 1.0), b.pick(np.int8(3), np.uint8(131), np.int8(0)))]


@one_layer
def convolution(b):
    groups, channels, filters = b.pick(1, 1, 1, 2), b.pick(1, 3, 4, 16), b.pick(1, 5, 16, 32)
    if b.chance(0.15):  # narrower groups are merged into one
        groups, channels, filters = 2, 16, 32
    size = [b.pick(1, 2, 3), b.pick(1, 3)]
    window = {
        "strides": [b.pick(1, 2), b.pick(1, 2)],
        "dilations": [b.pick(1, 2), 1],
        "pads": [b.pick(0, 1, 2) for _ in range(4)],
        "group": groups,
        "kernel_shape": size,
    }
    image, shape = ("batch", channels * groups, 9, 8), (filters * groups, channels, *size)
    depth, kind = channels * size[0] * size[1], b.pick("qdq", "qdq", "linear", "integer")
    if kind == "qdq":
        w = _weights(b, shape, b.pick(None, 0), depth)
        y = b.Conv(_activation(b, *image), w, _bias(b, shape[0]), **window)
        y = b.fake_quantize(b.pick(y, b.Relu(y)), 0.0413, _zero(b))
        return [
            b.pick(y, b.MaxPool(y, kernel_shape=[2, 2], pads=[1, 0, 0, 1]), b.GlobalAveragePool(y))
        ]
    x_zero, w_zero = _zero(b), _zero(b)
    x, w = _bytes_input(b, image, x_zero.dtype), b.bytes(shape, w_zero.dtype)
    if kind == "integer":
        return [b.ConvInteger(x, w, x_zero, w_zero, **window)]
    bias = b.rng.integers(-9999, 9999, shape[0]).astype("int32")
    return [
        b.QLinearConv(
            x, 0.03, x_zero, w, 0.004 / depth**0.5, w_zero, 0.0213, _zero(b), bias, **window
        )
    ]


@one_layer
def attention(b):
    heads, size, queries, keys = (
        b.pick(1, 3),
        b.pick(32, 32, 64, 20),
        b.pick(1, 5, 19),
        b.pick(2, 19),
    )
    (dtype, middle), is_shifted = b.pick((np.int8, 0), (np.uint8, 128)), b.chance(0.5)

    def rounded(scores, step):
        return b.pick(scores, b.fake_quantize(scores, step, _zero(b)))

    def hidden_keys(rng, shape):
        hidden = rng.random(shape) < 0.3
        if rng.random() < 0.5:
            hidden[-1] = True
        return hidden

    def heads_of(length, order):
        x = b.free_input(("batch", length, heads, size))
        zero = dtype(middle + b.rng.integers(-30, 30) if is_shifted else middle)
        return b.fake_quantize(b.Transpose(x, perm=order), 0.03, zero)

    scores = b.MatMul(heads_of(queries, [0, 2, 1, 3]), heads_of(keys, [0, 2, 3, 1]))
    scores = rounded(scores, 0.1373)
    scores = b.pick(b.Mul(scores, size**-0.5), b.Div(scores, size**0.5))
    scores = rounded(scores, b.pick(0.1373 / size**0.5, 0.0397))
    mask_shape = "batch", *b.pick((1, 1), (1, queries), (heads, queries)), keys
    hide, rounds_masked = b.free_input(mask_shape, hidden_keys), b.chance(0.5)
    # onnx.reference quantizes through int32, where a huge value wraps and does not saturate.
    lowest = -1000.0 if rounds_masked else LOWEST
    way = b.option("added", "filled", "added after a bias")
    if way == "filled":
        scores = b.Where(hide, b.near_miss("a fill that hides nothing", lowest, -3.0), scores)
    else:
        scores = scores if way == "added" else b.Add(scores, b.normal(heads, queries, keys))
        scores = b.Add(scores, b.Where(hide, lowest, 0.0))
    scores = b.fake_quantize(scores, 0.0519, _zero(b)) if rounds_masked else scores
    weights = b.Softmax(scores, axis=b.near_miss("softmax over the queries", -1, 2))
    stored = b.fake_quantize(
        weights, *b.pick((0.00791, None), (0.00397, np.uint8(0)), (0.00397, np.int8(-128)))
    )
    out = b.MatMul(stored, heads_of(keys, [0, 2, 1, 3]))
    return [*b.sometimes(0.25, weights), b.pick(out, b.QuantizeLinear(out, 0.0213, _zero(b)))]


@one_layer
def norm(b):
    rows, width = b.pick(1, 5), b.pick(3, 10, 48, 128)
    x = _activation(b, "batch", rows, width)
    total = b.Add(b.dense(x, width, width), b.pick(x, b.normal(rows, width), b.normal(rows, 1)))
    axis = b.near_miss("a norm over the rows", -1, 1)
    centred = b.Sub(total, b.ReduceMean(total, [axis]))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), [axis]), 1e-3))
    gamma, beta = b.normal(width), b.normal(width)
    y = b.pick(
        b.Add(b.Mul(b.Div(centred, deviation), gamma), beta),
        b.LayerNormalization(total, gamma, beta),
    )
    return [*b.sometimes(0.33, total), *b.sometimes(0.5, y), b.QuantizeLinear(y, 0.0297, _zero(b))]
