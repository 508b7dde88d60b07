"""The attention and rotary operators of ONNX and onnxruntime: their values, and that they fuse."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.support.gpu import Gpu

MS = {"domain": "com.microsoft"}
LENGTH = 6


def projections(b, *widths):
    x = b.fake_quantize(b.input(b.normal(2, LENGTH, 32)), 0.03)
    return [b.dense(x, 32, width) for width in widths]


def integers(b, values):
    return b.input(np.array(values, "int32"))


def angles(b, pairs):
    turns = b.normal(20, pairs)
    return np.cos(turns), np.sin(turns)


def contrib(mask, **attributes):
    def build(b):
        x = b.fake_quantize(b.input(b.normal(2, LENGTH, 32)), 0.03)
        weights = b.normal(32, 96, size=0.2), b.normal(96)
        return b.Attention(x, *weights, integers(b, mask), num_heads=2, **attributes, **MS)

    return build


def multi_head(mask, **attributes):
    def build(b):
        more = b.normal(96), integers(b, mask), b.normal(1, 2, LENGTH, LENGTH)
        qkv = projections(b, 32, 32, 32)
        return b.MultiHeadAttention(*qkv, *more, num_heads=2, **attributes, **MS)

    return build


def causal_across(queries, keys):
    def build(b):
        q, k, v = projections(b, 32, 32, 32)
        q, k, v = (b.Slice(x, [0], [n], [1]) for x, n in ((q, queries), (k, keys), (v, keys)))
        return b.MultiHeadAttention(q, k, v, num_heads=2, unidirectional=1, **MS)

    return build


def grouped(lengths=(6, 6), packed=False, pairs=0, **attributes):
    def build(b):
        qkv = [*projections(b, 256), "", ""] if packed else projections(b, 128, 64, 64)
        more = integers(b, np.array(lengths) - 1), np.int32(LENGTH), *angles(b, pairs)[:pairs]
        heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(pairs > 0)}
        return b.GroupQueryAttention(*qkv, "", "", *more, **heads, **attributes, **MS, outputs=3)[0]

    return build


def contrib_rotary(positions, pairs, **attributes):
    def build(b):
        q, k, v = projections(b, 64, 64, 64)
        more = b.input(np.array(positions)), *angles(b, pairs)
        q, k = (b.RotaryEmbedding(x, *more, **attributes, **MS) for x in (q, k))
        return b.MultiHeadAttention(q, k, v, num_heads=2, **MS)

    return build


def standard(mask=None, pairs=0, interleaved=0, **attributes):
    def build(b):
        q, k, v = projections(b, 128, 64, 64)
        if pairs:
            more = *angles(b, pairs), b.input(b.rng.integers(0, 20, (2, LENGTH)))
            how = {"rotary_embedding_dim": 2 * pairs, "interleaved": interleaved}
            q, k = (b.RotaryEmbedding(x, *more, num_heads=n, **how) for x, n in ((q, 4), (k, 2)))
        masks = [] if mask is None else [b.input(np.array(mask))]
        # ONNX's reference takes the shape of its causal mask from this one.
        masks = [b.Expand(each, [LENGTH, 1]) for each in masks]
        return b.Attention(q, k, v, *masks, q_num_heads=4, kv_num_heads=2, **attributes)

    return build


LEFT_PADDED = [[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]]
CONTRIB = {
    "causal, padded on the left": contrib(LEFT_PADDED, unidirectional=1),
    "causal, from starts": contrib([6, 5, 2, 4], unidirectional=1),
    "negative mask values": contrib([[1, -1, 2, 0, 1, -7], [-1, 1, 1, 1, 0, 0]]),
    "a weak filter": contrib(LEFT_PADDED, mask_filter_value=-1.5, unidirectional=1),
    "a mask for each query": contrib(np.arange(72).reshape(2, 6, 6) % 5 - 1),
    "one mask value a sequence": contrib([[1], [0]]),
    "no keys at all": contrib([0, 3]),
    "multi-head": multi_head(LEFT_PADDED, scale=0.3),
    "multi-head, causal, with lengths": multi_head([6, 2], unidirectional=1),
    "causal, with more keys": causal_across(3, 6),
    "causal, with more queries": causal_across(6, 3),
    "grouped": grouped(),
    "grouped, padded, in a window": grouped((6, 2), local_window_size=2),
    "grouped, padded": grouped((6, 3)),
    "grouped, in a window": grouped(local_window_size=3),
    "grouped, packed, rotary": grouped(packed=True, pairs=16),
    "grouped, part interleaved": grouped(pairs=8, rotary_interleaved=1),
    "rotary from a start": contrib_rotary([3], 16),
    "rotary by position": contrib_rotary(
        np.arange(12).reshape(2, 6), 8, interleaved=1, num_heads=2, rotary_embedding_dim=16
    ),
}
STANDARD = {
    "grouped and causal": standard(is_causal=1),
    "padded on the left": standard(np.reshape(LEFT_PADDED, (2, 1, 1, 6)) > 0, is_causal=1),
    "a short mask of bools": standard(np.arange(24).reshape(6, 4) % 3 > 0),
    "a short mask of numbers": standard(np.linspace(-2, 2, 6, dtype="float32")[:, None]),
    "a window": standard(left_window_size=2, right_window_size=1),
    "rotary": standard(pairs=16),
    "part interleaved": standard(pairs=4, interleaved=1),
}


def check(model, feeds, want):
    exact, fused = (make_plan(model, Gpu(90), Options(float=f)) for f in ("fp32", "fp16"))
    for plan, tolerance in ((exact, 3e-3), (fused, 1e-2)):
        (got,) = plan.run_reference(feeds).values()
        np.testing.assert_allclose(got, want, tolerance, tolerance)
    assert not list(fused.graph.find("softmax", "transpose"))
    assert fused.graph.nodes()[-1].op in ("output", "reshape")


@pytest.mark.parametrize("name", CONTRIB)
def test_onnxruntimes_operators_fuse_and_agree_with_it(name):
    b = Builder()
    model = b.model(CONTRIB[name](b))
    check(model, b.feeds, *run_onnxruntime(model, b.feeds, set()).values())


@pytest.mark.parametrize("name", STANDARD)
def test_onnxs_operators_fuse_and_agree_with_its_reference(name):
    b = Builder(opset=25)
    model = b.model(STANDARD[name](b))
    check(model, b.feeds, *ReferenceEvaluator(model).run(None, b.feeds))


def _cached_by_hand(b, q, k, v, past):
    q, k = (b.Transpose(b.Reshape(x, [0, 0, 2, 16]), perm=[0, 2, 1, 3]) for x in (q, k))
    present = b.Concat(past, k, axis=-2)
    return b.Softmax(b.MatMul(q, b.Transpose(present, perm=[0, 1, 3, 2]))), present


@pytest.mark.parametrize(
    "build",
    [
        lambda b, *x: [b.Attention(*x[:3], "", x[3], x[3], q_num_heads=2, kv_num_heads=2)],
        lambda b, *x: [b.MultiHeadAttention(*x[:3], "", "", "", x[3], x[3], num_heads=2, **MS)],
        lambda b, *x: [b.GroupQueryAttention(*x, x[3], [1, 1], 9, num_heads=2, **MS)],
        _cached_by_hand,
    ],
)
def test_a_cache_is_refused_by_name(build):
    b = Builder(opset=23)
    past = b.input(b.normal(2, 2, 3, 16), free=("batch", "heads", "past"))
    model = b.model(*build(b, *projections(b, 32, 32, 32), past))
    with pytest.raises(Int8CudaError, match="key-value cache"):
        make_plan(model, Gpu(90), Options())
