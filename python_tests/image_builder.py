"""The layers and blocks of convolutional networks, quantized at their inputs."""

import numpy as np

from python_tests.onnx_builder import Builder


class ImageBuilder(Builder):
    def image(self, *shape, free=()):
        return self.input(self.normal(*shape), free=free)

    def kernels(self, shape, axis=0):
        count = shape[axis]
        scales = self.rng.uniform(0.5, 1.5, count) / (74 * (np.prod(shape) / count) ** 0.5)
        values, zeros = self.bytes(shape, "int8"), np.zeros(count, "int8")
        return self.DequantizeLinear(values, scales.astype("float32"), zeros, axis=axis)

    def conv(self, x, channels, filters, size=(3, 3), group=1, scale=0.03, zero=None, **window):
        """With `scale` None, x is quantized already."""
        x = self.fake_quantize(x, scale, zero) if scale else x
        window.setdefault("pads", [side // 2 for side in size] * 2)
        w = self.kernels((filters, channels // group, *size))
        return self.Conv(x, w, self.normal(filters, size=0.2), group=group, **window)

    def silu(self, x):
        return self.Mul(x, self.Sigmoid(x))

    def doubled(self, x, **how):
        return self.Resize(x, "", np.float32([1, 1, 2, 2]), **how)


def mobile_block(b, x, channels=16):
    wide = b.HardSwish(b.fake_quantize(b.conv(x, channels, 72, (1, 1)), 0.04))
    wide = b.fake_quantize(b.Relu(b.conv(wide, 72, 72, (5, 5), 72)), 0.02)
    gate = b.HardSigmoid(b.conv(b.GlobalAveragePool(wide), 72, 72, (1, 1), scale=0.01))
    narrow = b.fake_quantize(b.conv(b.Mul(wide, gate), 72, channels, (1, 1), scale=0.01), 0.02)
    return b.Add(narrow, b.fake_quantize(x, 0.03))


def detector_block(b, x, channels=32):
    """YOLO's: half of the channels go through a bottleneck, and all meet in a Concat."""
    both = b.fake_quantize(b.silu(b.conv(x, channels, 64, (1, 1))), 0.03)
    left, right = b.Split(both, axis=1, num_outputs=2, outputs=2)
    more = b.Add(right, b.silu(b.conv(right, 32, 32)))
    return b.conv(b.Concat(left, right, more, axis=1), 96, channels, (1, 1), scale=0.05)


def unet(b, x, levels, up="transposed", channels=16):
    skip = b.Relu(b.conv(x, channels, channels))
    if not levels:
        return skip
    pooled = b.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2])
    low = b.fake_quantize(unet(b, pooled, levels - 1, up, channels), 0.03)
    if up == "transposed":
        high = b.ConvTranspose(low, b.kernels((channels, channels, 2, 2), 1), strides=[2, 2])
    else:
        high = b.doubled(low, mode=up)
    return b.Relu(b.conv(b.Concat(skip, high, axis=1), 2 * channels, channels, scale=0.0417))
