"""Graphs over [batch, length, width]: linear layers of every recipe, norms, gates, and changes of length."""

import numpy as np
from onnx import TensorProto, helper

from python_tests.generator.drawing import FLOAT, LAST, activation, silu


def static(b, x, k, n):
    return b.MatMul(b.stored(x), b.dequantized((k, n), 1))


def dynamic(b, x, k, n, gain=1.0):
    values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
    sums = b.MatMulInteger(values, b.bytes((k, n), "int8"), zero)
    return b.Mul(b.Cast(sums, to=FLOAT), b.Mul(scale, b.scales(n, k, gain)))


def _by_row(b, x):
    scale = b.Mul(b.Max(b.ReduceMax(b.Abs(x), [-1]), 1e-12), 1 / 127)
    return b.QuantizeLinear(b.Div(x, scale), 1.0, np.int8(0)), scale


def per_token(b, x, k, n):
    if k % 128 == 0 and b.chance(0.5):
        values, scale = _by_row(
            b, b.Reshape(x, b.Concat(b.Shape(x, end=2), [k // 128, 128], axis=0), allowzero=1)
        )
        rounded = b.Mul(b.DequantizeLinear(values, 1.0, np.int8(0)), scale)
        return b.MatMul(b.Reshape(rounded, b.Shape(x), allowzero=1), b.dequantized((k, n), 1))
    values, scale = _by_row(b, x)
    sums = b.Cast(b.MatMulInteger(values, b.bytes((k, n), "int8")), to=FLOAT)
    return b.Mul(b.Mul(sums, scale), b.scales(n, k))


def unquantized(b, x, k, n):
    return b.MatMul(x, b.pick(b.normal(k, n, size=k**-0.5), b.dequantized((k, n), 1)))


def linear(b, x, k, n):
    recipe = b.recipe if b.chance(0.85) else b.choose(static, dynamic, per_token, unquantized)
    y = recipe(b, x, k, n)
    return b.Add(y, b.normal(n, size=0.2)) if b.chance(0.8) else y


def layer_norm(b, x, width):
    gamma, beta = 1 + b.normal(width, size=0.2), b.normal(width, size=0.2)
    if b.chance(0.6):
        return b.LayerNormalization(x, gamma, beta)
    centred = b.Sub(x, b.ReduceMean(x, [-1]))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), [-1]), 1e-5))
    return b.Add(b.Mul(b.Div(centred, deviation), gamma), beta)


def rms_norm(b, x, width):
    squares = b.pick(b.Pow(x, 2.0), b.Mul(x, x))
    root = b.Sqrt(b.Add(b.ReduceMean(squares, [-1]), 1e-6))
    normal = b.pick(b.Div(x, root), b.Mul(x, b.Reciprocal(root)), b.Mul(b.Div(1.0, root), x))
    return b.Mul(1 + b.normal(width, size=0.2), normal)


def norm(b, x, width):
    return b.choose(layer_norm, layer_norm, rms_norm)(b, x, width)


def residual(b, x, width, inner):
    if b.chance(0.5):
        return norm(b, b.Add(inner(x), x), width)
    return b.Add(x, inner(norm(b, x, width)))


def projection(b, x, width):
    return activation(b, linear(b, x, width, width))


def feed_forward(b, x, width):
    def inner(x):
        return linear(b, activation(b, linear(b, x, width, 2 * width)), 2 * width, width)

    return residual(b, x, width, inner)


def gated(b, x, width):
    if b.chance(0.5):
        gate, up = (linear(b, x, width, 2 * width) for _ in range(2))
    else:
        both = linear(b, x, width, 4 * width)
        gate, up = b.in_either_order(b.Split(both, axis=-1, num_outputs=2, outputs=2))
    factors = b.pick(silu, activation)(b, gate), up
    return linear(b, b.Mul(*b.in_either_order(factors)), 2 * width, width)


def out_of_half_range(b, x, width):
    """A tensor between two layers is far above or below what fp16 holds."""
    gain = float(b.option("2e5", "1e-7"))
    y = b.pick(b.Relu, b.Identity)(dynamic(b, x, width, width, gain))
    if gain > 1 and b.chance(0.5):
        return norm(b, b.Add(y, x), width)
    if b.chance(0.3):
        return b.MatMul(y, b.normal(width, width, size=width**-0.5 / gain))
    return dynamic(b, y, width, width, 1 / gain)


def in_another_type(b, x, width):
    dtype = b.option("float16", "float16", "float64")
    b.computes_in_fp16 |= dtype == "float16"
    x = b.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    if dtype == "float16" and b.chance(0.7):
        x = b.MatMul(
            b.fake_quantize(x, np.float16(0.0371)), b.dequantized((width, width), 1, dtype)
        )
    y = b.pick(
        lambda: b.LayerNormalization(x, np.ones(width, dtype), b.normal(width).astype(dtype)),
        lambda: b.Mul(x, b.Sigmoid(x)),
        lambda: b.Mul(b.Softmax(x), np.asarray(width / 4, dtype)),
        lambda: b.MatMul(x, b.normal(width, width, size=width**-0.5).astype(dtype)),
    )()
    return b.Cast(y, to=FLOAT)


def diamonds(b, x, width):
    for _ in range(b.pick(2, 9)):
        x = b.Mul(b.Add(b.Relu(x), b.Tanh(x)), 0.6)
    return x


def known_when_compiling(b, x, width):
    """Operators that seem to depend on the run, but whose effect is known when compiling."""

    def branch(op):
        name = f"{op}_in_{len(b.nodes)}"
        result = helper.make_tensor_value_info(name, FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [name])], name, [], [result])

    kind = b.option("If", "Dropout", "quantized constant")
    if kind == "If":
        same = b.Equal(b.Gather(b.Shape(x), 2), b.pick(width, 1))
        return b.If(same, then_branch=branch("Relu"), else_branch=branch("Neg"))
    if kind == "Dropout":
        return b.Dropout(x, outputs=2)[0]
    return b.pick(b.Add, b.Mul, b.Max)(x, b.stored(b.pick(0.7, b.normal(width))))


def sliced(b, x, width):
    start, end, step = b.pick(
        *((1, LAST, 1), (1, -1, 1), (0, -1, 1), (0, 3, 1), (-3, LAST, 1), (2, 7, 1), (-9, 4, 1)),
        *((0, LAST, 2), (1, -2, 3), (-1, -LAST, -1), (-2, 0, -2), (6, 1, -1), (-99, -LAST, -1)),
    )
    b.choices.append(f"[{start}:{end}:{step}]")
    return b.Slice(x, [start], [end], [1], [step])


def padded(b, x, width):
    kinds = ["fixed", "to a multiple"]
    if "sliced" not in b.choices:  # a slice may have left nothing to crop
        kinds.append("cropping")
    kind = b.option(*kinds)
    if kind == "to a multiple":
        more = b.Mod(b.Sub([8], b.Mod(b.Shape(x, start=1, end=2), [8])), [8])
        return b.Pad(x, b.Concat([0] * 4, more, [0], axis=0))
    before = -1 if kind == "cropping" else b.pick(0, 2)
    return b.Pad(x, [0, before, 0, 0, 1, 0], b.pick(0.0, 0.5, b.stored(0.3)))


def joined(b, x, width):
    token = b.Expand(b.normal(1, 1, width), b.Concat(b.Shape(x, end=1), [1, 1], axis=0))
    other = b.pick(token, token, b.Neg(x), b.Slice(x, [0], [0], [1]))
    return b.Concat(*b.in_either_order([other, x]), axis=1)


def along_the_length(b, x, width):
    def running_sum():
        sums = b.CumSum(x, np.int64(1), exclusive=b.pick(0, 1), reverse=b.pick(0, 1))
        return b.Tanh(b.Mul(sums, 0.1))

    def softmax():
        return b.Mul(b.Softmax(x, axis=1), 2.0)

    def centred():
        return b.Sub(x, b.ReduceMean(x, [1]))

    def similarity():
        weights = b.Tanh(b.Mul(b.MatMul(x, b.Transpose(x, perm=[0, 2, 1])), 1 / width))
        return b.Tanh(b.MatMul(weights, x))

    def positions():
        steps = b.Range(np.int64(0), b.Gather(b.Shape(x), 1), np.int64(1))
        return b.Add(x, b.Sin(b.Unsqueeze(b.Cast(steps, to=TensorProto.FLOAT), [1])))

    return b.choose(running_sum, softmax, centred, similarity, positions)()


def outputs_of(b, x, width):
    def whole():
        return x

    def quantized():
        return b.QuantizeLinear(x, 0.0413, b.pick(np.int8(0), np.uint8(121)))

    def first_token():
        return b.Slice(x, [0], [1], [1])

    def summed():
        return b.ReduceSum(x, [1], keepdims=0)

    def logits():
        return b.pick(b.LogSoftmax, b.Softmax, b.Identity)(linear(b, x, width, 3))

    return b.choose(whole, whole, whole, quantized, first_token, summed, logits)()


def _layers(b, kinds, most):
    width, b.recipe = b.pick(64, 64, 64, 20), b.choose(static, static, dynamic, per_token)
    x = b.free_input(["batch", "length", width])
    if b.chance(0.2):
        b.choices.append("own names")
        x = b.Mul(x, b.Unsqueeze(b.free_input(["batch/2", "length/2"]), [2]))
    x, seen = linear(b, x, width, width) if b.chance(0.6) else b.stored(x), []
    for _ in range(b.rng.integers(1, most + 1)):
        seen += b.sometimes(0.1, x)
        x = b.choose(*kinds)(b, x, width)
    return [*seen, outputs_of(b, x, width)]


def blocks(b):
    kinds = projection, feed_forward, gated, norm, out_of_half_range, in_another_type
    return _layers(b, (*kinds, diamonds, known_when_compiling), 2)


def lengths(b):
    kinds = sliced, sliced, padded, joined, along_the_length, projection, norm
    return _layers(b, kinds, 3)
