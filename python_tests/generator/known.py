"""Graphs that once gave a wrong result, crashed or hung, and that drawing reaches seldom or never."""

import numpy as np
from onnx import TensorProto, helper

from python_tests.generator import quantized
from python_tests.generator.case import FREE_FP32, Case
from python_tests.generator.drawing import FLOAT, LAST, LOWEST
from python_tests.generator.tokens import static

MICROSOFT = {"domain": "com.microsoft"}
KNOWN = []
# TVM's own pass for CUDA graphs lets a later call overwrite their outputs.
OUTPUTS_BEHIND_A_VIEW = [Case(seed, quantized.norm, FREE_FP32) for seed in (9, 14, 27)]


def known(function):
    KNOWN.append(function)
    return function


def _tokens(b, width=16):
    return static(b, b.free_input(["batch", "length", width]), width, width)


def _left_padded(b, fill=0):
    def draw(rng, shape):
        starts = rng.integers(0, shape[1] + 1, (shape[0], 1))
        return np.where(np.arange(shape[1]) >= starts, 1, fill).astype("int32")

    return b.free_input(["batch", "length"], draw)


@known
def two_fills_with_left_padding(b):
    q, k, v = (b.stored(b.Unsqueeze(b.free_input(["batch", "length", 32]), [1])) for _ in "qkv")
    places = b.Range(np.int64(0), b.Gather(b.Shape(q), 2), np.int64(1))
    scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), 0.2)
    scores = b.Where(b.Greater(places, b.Unsqueeze(places, [1])), LOWEST, scores)
    scores = b.Where(b.Unsqueeze(b.Equal(_left_padded(b), np.int32(0)), [1, 2]), LOWEST, scores)
    return [b.MatMul(b.fake_quantize(b.Softmax(scores), 0.00397, np.uint8(0)), v)]


@known
def causal_contrib_attention_with_a_negative_mask(b):
    operands = _tokens(b), b.normal(16, 48, size=0.25), b.normal(48), _left_padded(b, -1)
    how = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -30.0}
    return [b.Attention(*operands, **how, **MICROSOFT)]


@known
def weight_scales_in_the_first_place(b):
    x = b.free_input(["length", 16], lambda rng, shape: rng.integers(0, 128, shape, "uint8"))
    scales = b.rng.uniform(0.001, 0.01, 16).astype("float32")
    return [b.MatMulIntegerToFloat(x, b.bytes((16, 16), "int8"), scales, 0.02, **MICROSOFT)]


@known
def a_zero_point_for_each_element(b):
    a, zero = (
        b.free_input(["length", 16], lambda rng, shape: rng.integers(0, 256, shape, "uint8"))
        for _ in range(2)
    )
    b.is_exact = True
    return [b.MatMulInteger(a, b.bytes((16, 16), "int8"), zero)]


@known
def sign_of_bytes_and_mod_by_infinity(b):
    x, b.is_exact = b.free_input(["batch", "length"]), True
    return [b.Sign(b.QuantizeLinear(x, 0.25)), b.Mod(x, np.inf, fmod=1)]


@known
def sums_and_slices_that_run_backwards(b):
    x = b.Slice(_tokens(b), [-2], [-LAST], [1], [-2])
    return [b.CumSum(x, np.int64(1), exclusive=1, reverse=1)]


@known
def a_product_with_no_rows(b):
    return [static(b, b.Slice(_tokens(b), [1], [-1], [1]), 16, 16)]


@known
def a_norm_after_a_token_is_put_in_front(b):
    x = _tokens(b)
    joined = b.Concat(b.Slice(x, [0], [1], [1]), x, axis=1)
    return [b.LayerNormalization(b.Cast(joined, to=TensorProto.DOUBLE), np.ones(16))]


@known
def a_window_far_larger_than_its_image(b):
    x, how = b.free_input(["batch", 4, 3, 3]), {"kernel_shape": [30001] * 2, "pads": [15000] * 4}
    return [b.MaxPool(b.stored(x), **how), b.AveragePool(x, **how)]


@known
def a_grouped_convolution_in_float(b):
    x = b.free_input(["batch", 32, 1, 1])
    return [b.Conv(x, b.normal(32, 1, 3, 3), group=32, pads=[1] * 4)]


@known
def bfloat16(b):
    step = np.asarray(1 / 32, helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    x = b.Cast(b.Round(b.free_input(["length", 16])), to=TensorProto.BFLOAT16)
    return [static(b, b.Cast(b.fake_quantize(x, step), to=FLOAT), 16, 16)]


@known
def a_length_made_of_quotients(b):
    x = b.Slice(b.Tanh(b.free_input(["batch", "length", 64])), [-2], [0], [1], [-2])
    more = b.Mod(b.Sub([8], b.Mod(b.Shape(x, start=1, end=2), [8])), [8])
    x = b.Pad(x, b.Concat([0] * 4, more, [0], axis=0))
    token = b.Expand(b.normal(1, 1, 64), b.Concat(b.Shape(x, end=1), [1, 1], axis=0))
    return [b.Concat(token, x, axis=1)]


@known
def an_output_that_is_always_empty(b):
    return [b.Slice(b.free_input([1, 16]), [2], [7], [0])]


@known
def reductions_of_nothing(b):
    x, b.is_exact = b.Slice(b.free_input(["batch", "length", 3]), [1], [LAST], [1]), True
    return [b.ReduceMax(x, [1]), b.ReduceSum(b.Round(x), [1])]
