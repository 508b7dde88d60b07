"""Graphs over images: convolutions of every kind, pools, and the blocks of common networks."""

import numpy as np

from python_tests.generator.drawing import LAST, activation


def _weights(b, x, shape, axis):
    """The input and weights of a convolution, which is mostly a quantized one."""
    if b.chance(0.85):
        return b.stored(x), b.dequantized(shape, axis)
    b.choices.append("float")
    return x, b.normal(*shape, size=(np.prod(shape) / shape[axis]) ** -0.5)


def _convolved(b, x, channels, size, groups=1, **window):
    operands = _weights(b, x, (channels, channels // groups, *size), 0)
    bias = b.sometimes(0.8, b.normal(channels, size=0.2))
    y = b.Conv(*operands, *bias, group=groups, **window)
    if b.chance(0.15):
        spread = 1 + np.abs(b.normal(channels))
        y = b.BatchNormalization(y, b.normal(channels), *b.normal(2, channels, size=0.2), spread)
    return activation(b, b.stored(y) if b.chance(0.2) else y) if b.chance(0.6) else y


def _window(b, size):
    """Padded enough to fit an image of one pixel."""
    gap = b.pick(1, 1, 1, 2)
    how = {"strides": b.pick([1, 1], [1, 1], [2, 2], [1, 2])}
    if gap == 1 and b.chance(0.2):
        return how | {"auto_pad": b.pick("SAME_UPPER", "SAME_LOWER")}
    reach = [(extent - 1) * gap for extent in size]
    before = [b.pick(r // 2, r // 2, 0) for r in reach]
    return how | {"dilations": [gap, gap], "pads": [*before, *np.subtract(reach, before)]}


def convolution(b, x, channels):
    size = b.pick((1, 1), (3, 3), (3, 3), (1, 3), (2, 2))
    return _convolved(b, x, channels, size, **_window(b, size))


def depthwise(b, x, channels):
    size = b.pick((3, 3), (3, 3), (5, 5), (1, 3))
    return _convolved(b, x, channels, size, b.pick(channels, channels, 2), **_window(b, size))


def padded_first(b, x, channels):
    x = b.Pad(b.pick(x, b.stored(x)), [0, 0, 1, 0, 0, 0, 1, 2], b.pick(0.0, b.stored(0.0), 0.5))
    return _convolved(b, x, channels, (3, 3), b.pick(1, channels), strides=[b.pick(1, 2)] * 2)


def shortcut(b, x, channels):
    x = b.stored(x)
    return activation(b, b.Add(_convolved(b, x, channels, (3, 3), pads=[1] * 4), x))


def excitation(b, x, channels):
    squeezed = b.pick(b.GlobalAveragePool(x), b.ReduceMean(x, [2, 3]))
    return b.Mul(x, b.pick(b.Sigmoid, b.HardSigmoid)(_convolved(b, squeezed, channels, (1, 1))))


def split_channels(b, x, channels):
    kept, other = b.Split(x, axis=1, num_outputs=2, outputs=2)
    other = _convolved(b, other, channels // 2, (1, 1))
    return b.Concat(*b.in_either_order([b.pick(kept, b.stored(kept)), b.stored(other)]), axis=1)


def pool(b, x, channels):
    size = b.pick(2, 3, 3, 5, 41)
    how = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "strides": [b.pick(1, 2)] * 2}
    how["ceil_mode"] = b.pick(0, 0, 1)
    x = b.pick(x, b.stored(x))
    if b.option("MaxPool", "AveragePool") == "MaxPool":
        return b.MaxPool(x, **how)
    counts_padding = b.pick(False, True) and size < 9
    return b.AveragePool(x, count_include_pad=int(counts_padding), **how)


def channel_norm(b, x, channels):
    last = b.Transpose(x, perm=[0, 2, 3, 1])
    normal = b.LayerNormalization(
        last, 1 + b.normal(channels, size=0.2), b.normal(channels), epsilon=0.01
    )
    return b.Transpose(normal, perm=[0, 3, 1, 2])


def flipped(b, x, channels):
    return b.Slice(x, [-1], [-LAST], [b.pick(1, 2, 3)], [-1])


def image(b):
    channels, size = b.pick(16, 32, 32, 6), b.pick((9, 8), (9, 8), (1, 1), (28, 31))
    x = b.stored(b.free_input(["batch", channels, *size]))
    kinds = convolution, convolution, depthwise, depthwise, padded_first, shortcut, excitation
    for _ in range(b.rng.integers(1, 4)):
        x = b.choose(*kinds, split_channels, pool, channel_norm, flipped)(b, x, channels)
    return [
        b.pick(x, x, b.QuantizeLinear(x, 0.0413, np.int8(0)), b.Flatten(b.GlobalAveragePool(x)))
    ]
