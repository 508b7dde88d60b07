"""Graphs that once gave a wrong result, crashed or hung, and that drawing reaches seldom or never."""

import numpy as np
from onnx import TensorProto, helper

from python_tests.generator import lookalikes, quantized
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
def an_angle_wrapped_after_a_product(b):
    y = b.Mul(_tokens(b), 3.0)
    return [b.Where(b.Greater(y, np.pi), b.Sub(y, 2 * np.pi), y)]


@known
def unit_rows_times_the_mask(b):
    real = _left_padded(b)
    hidden = b.Unsqueeze(b.Equal(real, np.int32(0)), [1, 2])
    x = b.free_input(["batch", "length", 64])
    y = static(b, lookalikes.encoded(b, x, lambda s, *_: b.Where(hidden, LOWEST, s)), 64, 16)
    return [b.Mul(b.Div(y, b.ReduceL2(y, [-1])), b.Unsqueeze(b.Cast(real, to=FLOAT), [2]))]


@known
def a_sum_of_all_after_a_separator(b):
    ids = b.free_input(["batch", "length"], lambda rng, shape: rng.integers(0, 7, shape))
    hidden, x = b.Unsqueeze(b.Equal(ids, 0), [1, 2]), b.Gather(b.normal(7, 64), ids)
    x = lookalikes.encoded(b, x, lambda s, *_: b.Where(hidden, LOWEST, s))
    after = b.Greater(b.CumSum(b.Cast(b.Equal(ids, 5), to=TensorProto.INT64), np.int64(1)), 0)
    return [b.ReduceSum(b.Mul(x, b.Unsqueeze(b.Cast(after, to=FLOAT), [2])), [1])]


@known
def a_table_of_distances_for_each_entry(b):
    """There are as many entries as heads."""
    return [lookalikes.relative_term(b, b.free_input([2, 8, 64]), b.normal(2, 1, 32, 8, size=0.3))]


@known
def a_bias_after_rows_that_are_filled_throughout(b):
    padded, at = b.free_input([1, 8], lambda _, shape: np.indices(shape)[1] >= 4), np.arange(8)
    hidden = b.Or(b.Unsqueeze(padded, [1, 2]), b.Unsqueeze(padded, [1, 3]))
    alibi = (-abs(at - at[:, None]) * [[[1]], [[0.5]]]).astype("float32")
    x = b.free_input([1, 8, 64])
    return [lookalikes.attend(b, x, lambda s, *_: b.Add(b.Where(hidden, -1e4, s), alibi))]


@known
def a_float_product_whose_sums_pass_int32(b):
    x = b.fake_quantize(b.Abs(b.free_input([2, 70000])), 1e-3, np.uint8(0))
    return [b.MatMul(x, b.DequantizeLinear(np.full((70000, 16), 127, "int8"), 1e-6))]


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
