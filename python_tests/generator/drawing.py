"""A builder for graphs that can be fed at any size, and the quantizers that all kinds share."""

import zlib

import numpy as np
from onnx import TensorProto, helper

from python_tests.onnx_builder import Builder

FLOAT = TensorProto.FLOAT
LOWEST = float(np.finfo("float32").min)
LAST = 2**63 - 1


class Drawing(Builder):
    """A graph that is being drawn. `choices` names what was picked, for a failure's message."""

    def __init__(self, seed):
        super().__init__(seed, opset=23)
        self.seed, self.draws, self.choices = seed, {}, []
        self.near_misses = {}  # for each one that this graph could have: whether it has it
        self.is_exact = False  # nothing in it is rounded on the way
        self.is_one_layer = False  # so its outputs can be compared element by element
        self.computes_in_fp16 = False  # the file itself does

    def free_input(self, shape, draw=None):
        """Names in `shape` are free. "length/2" is another name for "length"."""
        draw = draw or (lambda rng, sizes: rng.standard_normal(sizes).astype("float32"))
        name, dtype = f"input{len(self.inputs)}", draw(self.rng, [2] * len(shape)).dtype
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        self.draws[name] = shape, draw
        return name

    def feed(self, sizes, seed):
        rng = np.random.default_rng(seed)
        return {
            name: np.asarray(draw(rng, [sizes.get(str(d).split("/")[0], d) for d in shape]))
            for name, (shape, draw) in self.draws.items()
        }

    def choose(self, *functions):
        chosen = self.pick(*functions)
        self.choices.append(chosen.__name__)
        return chosen

    def option(self, *names):
        self.choices.append(name := self.pick(*names))
        return name

    def chance(self, share):
        return self.rng.random() < share

    def sometimes(self, share, value):
        """A list that holds the value with that chance, and is empty otherwise."""
        return [value] if self.chance(share) else []

    def in_either_order(self, values):
        return self.pick(values, values[::-1])

    def near_miss(self, name, usual, *misses, share=0.25):
        """`usual`, which completes a pattern; or for a share of the seeds one of `misses`, which do not.

        It has random numbers of its own, so adding one leaves the rest of each graph as it was.
        The tests fail if none of their seeds takes it.
        """
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        self.near_misses[name] = rng.random() < share
        if not self.near_misses[name]:
            return usual
        nth = rng.integers(len(misses))
        self.choices.append(f"near miss {nth}: {name}")
        return misses[nth]

    def stored(self, x, scale=None):
        """Behind Q and DQ. No two scales have a simple ratio, which would put values on ties."""
        zero = self.pick(*[np.int8(0)] * 4, np.uint8(121))
        return self.fake_quantize(x, (scale or 0.035) * float(self.rng.uniform(1, 1.3)), zero)

    def scales(self, count, depth, gain=1.0):
        scales = self.rng.uniform(0.5, 1.5, count) * gain / 74 / depth**0.5
        if count > 1:  # pruning leaves a scale of 0, and folding in a norm a negative one
            scales[0] *= self.pick(1, 1, 1, 0, -1)
        return scales.astype("float32")

    def dequantized(self, shape, axis, dtype="float32"):
        scales = self.scales(shape[axis], np.prod(shape) // shape[axis]).astype(dtype)
        zeros = np.zeros(shape[axis], "int8")
        return self.DequantizeLinear(self.bytes(shape, "int8"), scales, zeros, axis=axis)


def relu(b, x):
    return b.Relu(x)


def gelu(b, x):
    if b.chance(0.5):
        return b.Gelu(x, approximate=b.pick("none", "none", "tanh"))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0))


def silu(b, x):
    return b.Mul(x, b.Sigmoid(b.pick(x, x, b.Mul(x, 1.702))))


def hard_swish(b, x):
    return b.HardSwish(x) if b.chance(0.5) else b.Mul(x, b.HardSigmoid(x, alpha=b.pick(1 / 6, 0.2)))


def other_curve(b, x):
    return b.pick(
        b.Tanh,
        b.Sigmoid,
        lambda x: b.Clip(x, 0.0, 1.5),
        lambda x: b.LeakyRelu(x, alpha=b.pick(0.1, -0.5, 1.5)),
        lambda x: b.Mul(b.Relu(x), b.Tanh(x)),
    )(x)


def activation(b, x):
    return b.choose(relu, gelu, gelu, silu, silu, hard_swish, other_curve)(b, x)
