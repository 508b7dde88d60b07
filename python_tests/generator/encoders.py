"""Attention with every kind of mask, and the encoder layers around it."""

import numpy as np

from python_tests.generator import tokens
from python_tests.generator.drawing import FLOAT, LAST, LOWEST

WIDTH = 64


def real_tokens(b):
    """1 for a token and 0 for padding."""
    kind = b.option("padded right", "padded right", "padded left", "holes", "empty rows")

    def draw(rng, shape):
        shortest = 0 if kind == "empty rows" else 1
        lengths = rng.integers(shortest, shape[1] + 1, (shape[0], 1))
        if kind == "empty rows":
            lengths[0] = 0
        real = np.arange(shape[1]) < lengths
        real = rng.permuted(real, axis=1) if kind == "holes" else real
        return (real[:, ::-1] if kind == "padded left" else real).astype("int64")

    return b.free_input(["batch", "length"], draw)


def positions_in(b, x):
    return b.Range(np.int64(0), b.Gather(b.Shape(x), 1), np.int64(1))


def _masked(b, scores, real, positions, heads):
    keys, offsets = b.Unsqueeze(real, [1, 2]), b.Sub(positions, b.Unsqueeze(positions, [1]))
    hidden = b.sometimes(0.85, b.Equal(keys, 0))
    shape = b.option("all keys", "all keys", "causal", "band", "bias")
    if shape == "bias":
        rows = b.Add(b.Clip(offsets, -4, 4), 4)
        scores = b.Add(scores, b.Transpose(b.Gather(b.normal(9, heads), rows), perm=[2, 0, 1]))
    elif shape == "causal":
        hidden.append(b.Greater(offsets, 0))
    elif shape == "band":
        hidden.append(b.Greater(b.Abs(offsets), 3))
    way = b.option("added", "filled", "one mask")
    are_joined = way == "one mask" and len(hidden) == 2
    for each in [b.Or(*hidden)] if are_joined else b.in_either_order(hidden):
        if way == "filled":
            scores = b.Where(each, b.pick(LOWEST, LOWEST, -1e9, -1e4), scores)
        else:  # two of the lowest floats would add up to -inf, and a whole row of that to NaN
            lowest = LOWEST if way == "one mask" or len(hidden) == 1 else -1e30
            scores = b.Add(scores, b.Mul(b.Cast(each, to=FLOAT), lowest))
    return scores


def _rotated(b, x, positions, size, interleaved):
    rates = (100.0 ** -(np.arange(size // 2) / size)).astype("float32")
    rates = np.repeat(rates, 2) if interleaved else np.tile(rates, 2)
    angles = b.Mul(b.Unsqueeze(b.Cast(positions, to=FLOAT), [1]), rates)
    if interleaved:
        even, odd = (b.Unsqueeze(b.Slice(x, [i], [LAST], [3], [2]), [4]) for i in (0, 1))
        turned = b.Reshape(b.Concat(b.Neg(odd), even, axis=4), [0, 0, 0, size])
    else:
        low, high = b.Slice(x, [0], [size // 2], [3]), b.Slice(x, [size // 2], [LAST], [3])
        turned = b.Concat(b.Neg(high), low, axis=3)
    return b.Add(b.Mul(x, b.Cos(angles)), b.Mul(turned, b.Sin(angles)))


def _attention(b, x, real):
    heads, size, positions = 2, WIDTH // 2, positions_in(b, x)
    groups, is_int8 = b.pick(2, 2, 1), b.recipe is tokens.static and b.chance(0.7)
    widths = [WIDTH, groups * size, groups * size]
    if b.chance(0.25):
        b.choices.append("packed")
        parts = b.Split(tokens.linear(b, x, WIDTH, sum(widths)), widths, axis=-1, outputs=3)
    else:
        parts = [tokens.linear(b, x, WIDTH, width) for width in widths]
    q, k, v = (b.Transpose(b.Reshape(y, [0, 0, -1, size]), perm=[0, 2, 1, 3]) for y in parts)
    if b.chance(0.15):
        q, k = (tokens.rms_norm(b, y, size) for y in (q, k))
    if b.chance(0.3):
        interleaved = b.option("rotary", "rotary", "interleaved") == "interleaved"
        q, k = (_rotated(b, y, positions, size, interleaved) for y in (q, k))
    if groups < heads and b.chance(0.7):  # otherwise the products broadcast them
        b.choices.append("grouped")
        repeated = (b.Expand(b.Unsqueeze(y, [2]), [1, 1, heads, 1, 1]) for y in (k, v))
        k, v = (b.Reshape(y, [0, heads, -1, size]) for y in repeated)
    k = b.Transpose(k, perm=[0, 1, 3, 2])
    if is_int8:
        q, k, v = (b.fake_quantize(y, float(b.rng.uniform(0.035, 0.045))) for y in (q, k, v))
    weights = b.Softmax(_masked(b, b.Mul(b.MatMul(q, k), size**-0.5), real, positions, heads))
    weights = b.fake_quantize(weights, 0.00397, np.uint8(0)) if is_int8 else weights
    return b.Reshape(b.Transpose(b.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def _recipe(b):
    b.recipe = b.choose(tokens.static, tokens.static, tokens.dynamic, tokens.per_token)


def attention(b):
    _recipe(b)
    return [_attention(b, b.free_input(["batch", "length", WIDTH]), real_tokens(b))]


def encoder(b):
    _recipe(b)
    ids = b.free_input(["batch", "length"], lambda rng, shape: rng.integers(0, 50, shape))
    real, x = real_tokens(b), b.Gather(b.normal(50, WIDTH), ids)
    x = tokens.layer_norm(b, b.Add(x, b.Gather(b.normal(512, WIDTH), positions_in(b, ids))), WIDTH)
    x = tokens.residual(
        b, x, WIDTH, lambda y: tokens.linear(b, _attention(b, y, real), WIDTH, WIDTH)
    )
    x = tokens.feed_forward(b, x, WIDTH) if b.chance(0.5) else x
    pooling = b.option("tokens", "first", "mean")
    if pooling != "mean":
        return [b.Gather(x, 0, axis=1) if pooling == "first" else x]
    weights = b.Unsqueeze(b.Cast(real, to=FLOAT), [2])
    total, count = (b.ReduceSum(y, [1], keepdims=0) for y in (b.Mul(x, weights), weights))
    return [b.Div(total, b.Max(count, 1e-9))]
