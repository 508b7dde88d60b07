"""Graphs that mostly look like a pattern and are not, with inputs that show the difference."""

import numpy as np

from python_tests.generator import encoders, tokens
from python_tests.generator.drawing import FLOAT, LAST, LOWEST

WIDTH, HEADS, SIZE = 64, 2, 32
INT64 = 7


def _mostly(b, name, usual, *misses):
    """A near miss that is taken more often than not. Each option is a function."""
    return b.near_miss(name, usual, *misses, share=0.7)()


def _prelu(b, x):
    slopes, at = b.normal(WIDTH, size=0.3), float(b.rng.uniform(1.5, 9))
    return _mostly(
        b,
        "PRelu",
        lambda: b.Add(b.Relu(x), b.Mul(b.Min(x, 0.0), slopes)),
        lambda: b.Where(b.Greater(x, at), b.Sub(x, 2 * at), x),
        lambda: b.Where(b.Less(x, -at), x, b.Max(x, b.Mul(x, abs(slopes) % 1))),
        lambda: b.Where(b.Less(x, at), b.Where(b.Less(1.01, x), 1.01, x), x),
        lambda: b.Where(b.Less(x, 0.0), b.Mul(b.Mul(x, x), slopes), x),
    )


def _swish(b, x):
    at, curve = float(b.rng.uniform(10.1, 12)), b.pick(b.Sigmoid, b.HardSigmoid)
    return _mostly(
        b,
        "swish",
        lambda: b.Mul(x, curve(x)),
        lambda: b.Div(x, b.Add(b.Exp(b.Neg(x)), 1.3)),
        lambda: b.Mul(x, curve(b.Add(x, 0.8))),
        lambda: b.Mul(b.Min(x, at), curve(x)),
        lambda: b.Where(b.Less(x, at + 4), b.Where(b.Less(at, x), 0.0, b.Mul(x, curve(x))), x),
    )


def _gelu(b, x):
    def through_tanh(cube, gain=0.7978846):
        inner = b.Mul(b.Add(x, b.Mul(b.Pow(x, 3.0), cube)), gain)
        return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1.0))

    def with_a_bump():
        far = b.Mul(b.Add(b.Erf(b.Mul(b.Sub(x, 12.0), 3.0)), 1.0), b.Erf(b.Sub(40.0, x)))
        return b.Mul(b.Mul(x, 0.5), b.Add(b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0), far))

    return _mostly(
        b,
        "GELU",
        lambda: through_tanh(0.044715),
        lambda: through_tanh(-0.002),
        lambda: through_tanh(0.044715, 0.2),
        with_a_bump,
    )


def _rounded_by_a_sum(b, x):
    large = b.near_miss("two biases", 3.0, 1.5 * 2**23, share=0.7)
    b.computes_in_fp16 = True  # whole numbers flip as easily as in that
    return b.Sub(b.Add(b.Mul(x, 0.2), large), large)


def curves(b):
    x = b.stored(b.free_input(["batch", "length", WIDTH]))
    y = b.Mul(b.MatMul(x, b.dequantized((WIDTH, WIDTH), 1)), b.pick(3.0, 10.0))
    curved = b.choose(_prelu, _prelu, _swish, _swish, _gelu, _rounded_by_a_sum)(b, y)
    return [
        b.Mul(curved, b.MatMul(x, b.dequantized((WIDTH, WIDTH), 1))) if b.chance(0.2) else curved
    ]


def _token_scales(b, x):
    def scale_of(largest, floor=1e-12, steps=127):
        return b.Div(b.Max(largest, floor), float(steps))

    def product(scale, restoring=None, high=127.0):
        values = b.Clip(b.Round(b.Div(x, scale)), -128.0, high)
        return b.MatMul(b.Mul(values, restoring or scale), b.dequantized((WIDTH, WIDTH), 1))

    largest = b.ReduceMax(b.Abs(x), [-1])
    return _mostly(
        b,
        "a scale for each token",
        lambda: product(scale_of(largest)),
        lambda: product(scale_of(largest), high=40.0),
        lambda: product(scale_of(largest, steps=300)),
        lambda: product(scale_of(largest), scale_of(largest, floor=2.7)),
        lambda: product(scale_of(b.ReduceMax(x, [-1]), floor=0.1, steps=250)),
        lambda: product(scale_of(b.ReduceMax(b.Abs(x), [0]))),
        lambda: product(scale_of(b.Max(b.ReduceMax(x, [-1]), b.ReduceMin(x, [-1])), floor=0.1)),
    )


def _norm(b, x):
    x = b.Add(tokens.static(b, x, WIDTH, WIDTH), 0.7)
    centred = b.Sub(x, b.ReduceMean(x, [-1]))

    def root(y, count=WIDTH):
        return b.Sqrt(b.Add(b.Div(b.ReduceSum(b.Mul(y, y), [-1]), float(count)), 1e-5))

    return _mostly(
        b,
        "a norm",
        lambda: b.Div(centred, root(centred)),
        lambda: b.Div(centred, root(centred, WIDTH - 1)),
        lambda: b.Div(centred, root(x)),
        lambda: b.Div(x, root(centred)),
        lambda: b.Div(centred, b.Add(b.Sqrt(b.ReduceMean(b.Mul(centred, centred), [-1])), 0.3)),
    )


def rows(b):
    return [b.choose(_token_scales, _norm)(b, b.free_input(["batch", "length", WIDTH]))]


def _heads(b, x):
    split = b.Reshape(tokens.static(b, x, WIDTH, WIDTH), [0, 0, HEADS, SIZE])
    return b.Transpose(split, perm=[0, 2, 1, 3])


def attend(b, x, masked, turned=lambda y: y):
    """`masked` gets the scores, Q and K."""
    q, k, v = turned(_heads(b, x)), turned(_heads(b, x)), _heads(b, x)
    weights = b.Softmax(masked(b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), 0.2), q, k))
    return b.Reshape(b.Transpose(b.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def _ahead(b, x):
    at = encoders.positions_in(b, x)
    return b.Sub(at, b.Unsqueeze(at, [1]))


def _band(b, x):
    ahead = _ahead(b, x)
    causal = b.Greater(ahead, 0)
    hidden = _mostly(
        b,
        "a band",
        lambda: causal,
        lambda: b.Slice(causal, [0], [1], [0]),
        lambda: b.Slice(b.Less(ahead, 0), [0], [1], [1]),
        lambda: b.Slice(causal, [-1], [-LAST], [0], [-1]),
        lambda: b.Or(causal, b.Equal(ahead, -2)),
        lambda: b.And(b.Greater(b.Abs(ahead), 2), b.Greater(encoders.positions_in(b, x), 0)),
        lambda: b.Greater(b.Add(ahead, encoders.positions_in(b, x)), 0),
    )
    return attend(b, x, lambda scores, *_: b.Where(hidden, LOWEST, scores))


def _fill(b, x):
    ahead, padded = _ahead(b, x), b.Equal(encoders.real_tokens(b), 0)
    keys, causal = b.Unsqueeze(padded, [1, 2]), b.Greater(ahead, 0)
    alibi = b.Mul(b.Cast(b.Abs(ahead), to=FLOAT), np.float32([[[-1]], [[-0.5]]]))

    def masked(scores, *_):
        return _mostly(
            b,
            "a fill of -10000",
            lambda: b.Add(b.Where(causal, -1e4, scores), alibi),
            lambda: b.Add(b.Where(b.Or(keys, b.Unsqueeze(padded, [1, 3])), -1e4, scores), alibi),
            lambda: b.Where(keys, -1e4, b.Sub(scores, 2e4)),
            lambda: b.Where(keys, -1e4, b.Add(scores, b.Mul(b.Cast(causal, to=FLOAT), -1e5))),
            lambda: b.Add(b.Where(causal, -1e4, scores), b.Mul(b.Cast(keys, to=FLOAT), -1e5)),
        )

    return attend(b, x, masked)


def relative_term(b, x, table, keyed=False):
    """DeBERTa's, from a table of 8 distances."""
    columns = b.Clip(b.Sub(4, _ahead(b, x)), 0, 7)

    def masked(scores, q, k):
        index = b.Expand(columns, b.Shape(scores))
        term = b.GatherElements(b.MatMul(k if keyed else q, table), index, axis=-1)
        return b.Add(scores, b.Transpose(term, perm=[0, 1, 3, 2]) if keyed else term)

    return attend(b, x, masked)


def _distances(b, x):
    def for_each_entry(tables):
        return b.Slice(tables, [0], b.Shape(x, end=1), [0])

    tables = b.normal(4, HEADS, SIZE, 8, size=0.3)
    table = _mostly(
        b,
        "a table of distances",
        lambda: b.Expand(tables[:1], b.Concat(b.Shape(x, end=1), [1, 1, 1], axis=0)),
        lambda: for_each_entry(tables[:, :1]),
        lambda: for_each_entry(tables[[0, 0, 1, 2]]),
    )
    return relative_term(b, x, table, keyed=b.chance(0.5))


def _rotation(b, x):
    rates = np.tile(50.0 ** -np.linspace(0, 1, SIZE // 2), 2).astype("float32")
    angles = b.Mul(b.Unsqueeze(b.Cast(encoders.positions_in(b, x), to=FLOAT), [1]), rates)

    def turned(y):
        low, high = b.Split(y, axis=-1, num_outputs=2, outputs=2)
        partners = _mostly(
            b,
            "a rotation",
            lambda: b.Concat(b.Neg(high), low, axis=3),
            lambda: b.Concat(high, low, axis=3),
            lambda: b.Concat(b.Neg(high), high, axis=3),
            lambda: b.Gather(y, np.roll(np.arange(SIZE), 1), axis=3),
            lambda: b.Gather(b.Concat(b.Neg(high), low, axis=3), [1, 0], axis=1),
            lambda: b.Concat(b.Neg(high), b.Relu(low), axis=3),
        )
        return b.Add(b.Mul(y, b.Cos(angles)), b.Mul(partners, b.Sin(angles)))

    return attend(b, x, lambda scores, *_: scores, turned)


def scores(b):
    x = b.free_input(["batch", "length", WIDTH])
    return [b.choose(_band, _fill, _distances, _rotation)(b, x)]


def encoded(b, x, masked):
    """One layer, whose padding can be skipped."""
    attended = tokens.static(b, attend(b, x, masked), WIDTH, WIDTH)
    return tokens.layer_norm(b, b.Add(x, b.Mul(attended, 3.0)), WIDTH)


def _mask_of_any_values(b):
    def draw(rng, shape):
        real = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))
        return real * rng.integers(1, 7, shape) * rng.choice([1, 1, -1], (shape[0], 1))

    return b.free_input(["batch", "length"], draw)


def padding(b):
    x = b.free_input(["batch", "length", WIDTH])
    are_ids = b.option("0 and 1", "0 and 1", "ids") == "ids"
    given = _mask_of_any_values(b) if are_ids else encoders.real_tokens(b)
    padded, at = b.Equal(given, 0), encoders.positions_in(b, x)
    hidden = b.near_miss(
        "a padding mask",
        padded,
        b.And(padded, b.Less(at, b.pick(7, 150))),
        b.And(padded, b.Greater(at, 0)),
        b.Slice(padded, [-1], [-LAST], [b.pick(0, 1)], [-1]),
        b.Less(given, 1),
        b.And(padded, b.Less(b.ReduceMax(given, [1]), 2)),
    )
    y = encoded(b, x, lambda s, *_: b.Where(b.Unsqueeze(hidden, [1, 2]), LOWEST, s))

    def summed(weights, rows=y):
        return b.ReduceSum(b.Mul(rows, b.Unsqueeze(b.Cast(weights, to=FLOAT), [2])), [1])

    real, projected = b.Not(padded), tokens.static(b, y, WIDTH, 16)
    return [
        _mostly(
            b,
            "pooling",
            lambda: summed(real),
            lambda: summed(real, b.Div(projected, b.ReduceL2(projected, [-1]))),
            lambda: summed(real, b.Log(b.ReduceMax(b.Abs(y), [-1]))),
            lambda: summed(b.Or(real, b.Greater(at, 15))),
            lambda: summed(b.Slice(real, [-1], [-LAST], [0], [-1])),
            lambda: summed(b.CumSum(b.Cast(b.Equal(given, 5), to=INT64), np.int64(1))),
            lambda: b.Gather(y, np.int64(b.pick(0, -1)), axis=1),
            lambda: b.ReduceMax(b.Where(b.Unsqueeze(padded, [2]), -9.0, y), [1]),
        )
    ]


LOOKALIKES = (curves, scores, padding, rows, scores, padding)
