"""Packing real tokens. The reference fills unwritten rows with garbage, so a leak shows."""

import numpy as np
import onnx
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from python_tests.similarity import similarity
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.gpu import Gpu

MASK = np.array(
    [
        [1, 1, 1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 1, 0, 0, 0, 0, 0],
        [0, 0, 0, 1, 1, 1, 1, 1, 1],
        [0, 0, 0, 0, 0, 0, 0, 0, 0],
        [1, 0, 1, 1, 0, 0, 1, 0, 1],
        [0, 0, 0, 0, 1, 0, 0, 0, 0],
    ]
)
FEEDS = {"input_ids": np.random.default_rng(0).integers(0, 50, MASK.shape), "attention_mask": MASK}
FIXED, FREE = {"shapes": "batch=6,seq=9"}, {"max_shapes": "batch=8,seq=40"}


def mask_by_row(b):
    return b.Cast(b.Unsqueeze("attention_mask", [2]), to=onnx.TensorProto.FLOAT)


def masked_mean(b, x):
    mask = mask_by_row(b)
    return b.Div(b.ReduceSum(b.Mul(x, mask), [1]), b.Max(b.ReduceSum(mask, [1]), 1e-9))


def masked_maximum(b, x):
    return b.ReduceMax(b.Where(b.Equal(mask_by_row(b), 0.0), -1e9, b.Tanh(x)), [1])


def first_token(b, x):
    return b.Gather(x, np.int64(0), axis=1)


def last_token(b, x):
    return b.Gather(x, np.int64(-1), axis=1)


def unit_rows_masked(b, x):
    """ColPali's head."""
    y = b.dense(x, 64, 16)
    return b.Mul(b.Div(y, b.ReduceL2(y, axes=[-1])), mask_by_row(b))


def last_real_token(b, x):
    """As sentence-transformers takes it."""
    last = b.Sub(b.ReduceSum("attention_mask", [1]), np.int64(1))
    return b.GatherND(b.Mul(x, mask_by_row(b)), last, batch_dims=1)


def blanked_before_a_layer(b, x):
    return b.dense(b.Mul(x, mask_by_row(b)), 64, 16)


def mean_after_a_curve_and_a_layer(b, x):
    return masked_mean(b, b.dense(b.fake_quantize(b.Tanh(x), 0.01), 64, 16))


def fifth_token(b, x):
    return b.Gather(x, np.int64(4), axis=1)


def sum_from_the_first_token_on(b, x):
    seen = b.CumSum(b.Cast(b.Equal("attention_mask", 1), to=onnx.TensorProto.INT64), np.int64(1))
    return b.ReduceSum(b.Mul(x, b.Cast(b.Unsqueeze(seen, [2]), to=onnx.TensorProto.FLOAT)), [1])


def blanked_by_another_sequence(b, x):
    return b.Mul(x, b.Slice(mask_by_row(b), [0], [1], [0]))


def plain_mean(b, x):
    return b.ReduceMean(x, [1])


def mean_of_the_padding(b, x):
    return b.ReduceSum(b.Mul(x, b.Sub(1.0, mask_by_row(b))), [1])


def with_head(head, **how):
    model, b = encoder(**how)[0], Builder()
    b.nodes, b.weights = list(model.graph.node), list(model.graph.initializer)
    b.inputs = list(model.graph.input)
    return b.model(head(b, model.graph.output[0].name)) if head else model


def result(model, padding, feeds=FEEDS, shapes=FIXED):
    plan = make_plan(model, Gpu(90), Options(padding=padding, **shapes))
    return plan.graph, *plan.run_reference(feeds).values()


@pytest.mark.parametrize("shapes", [FIXED, FREE], ids=["fixed", "free"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_skip_keeps_real_tokens_and_gives_zeros_for_the_rest(dynamic, shapes):
    model = with_head(None, dynamic=dynamic)
    (graph, skipped), (_, kept) = (result(model, p, shapes=shapes) for p in ("skip", "keep"))
    assert not skipped[MASK == 0].any()
    assert min(map(similarity, skipped[MASK == 1], kept[MASK == 1])) > (
        0.999 if dynamic else 0.99999
    )
    assert "move_rows" not in [kernel.attrs["problem"].op for kernel in graph.find("kernel")]


def test_a_batch_that_is_all_padding():
    feeds = FEEDS | {"attention_mask": 0 * MASK}
    assert not result(with_head(None, dynamic=True), "skip", feeds)[1].any()


@pytest.mark.parametrize("shapes", [FIXED, FREE], ids=["fixed", "free"])
@pytest.mark.parametrize(
    "head",
    [
        masked_mean,
        masked_maximum,
        first_token,
        last_token,
        last_real_token,
        unit_rows_masked,
        blanked_before_a_layer,
        mean_after_a_curve_and_a_layer,
    ],
)
def test_auto_skips_where_no_output_can_tell(head, shapes):
    model = with_head(head)
    (graph, auto), (_, kept) = (result(model, p, shapes=shapes) for p in ("auto", "keep"))
    assert graph.packing == ("attention_mask", False)
    np.testing.assert_allclose(auto, kept, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("head", [masked_mean, first_token])
def test_auto_is_right_for_a_mask_of_other_values_than_0_and_1(head):
    feeds = FEEDS | {"attention_mask": MASK * np.array([[1], [-1], [2], [1], [-3], [1]])}
    (graph, auto), (_, kept) = (result(with_head(head), p, feeds) for p in ("auto", "keep"))
    assert graph.packing
    np.testing.assert_allclose(auto, kept, atol=1e-4)


@pytest.mark.parametrize(
    ("head", "dynamic", "reason"),
    [
        (None, False, "an output shows"),
        (fifth_token, False, "reads the padded"),
        (sum_from_the_first_token_on, False, "reads the padded"),
        (blanked_by_another_sequence, False, "an output shows"),
        (plain_mean, False, "reads the padded"),
        (mean_of_the_padding, False, "reads the padded"),
        (masked_mean, True, "dynamic scales"),
    ],
)
def test_auto_keeps_what_an_output_depends_on(head, dynamic, reason):
    graph, _ = result(with_head(head, dynamic=dynamic), "auto")
    assert graph.packing is None
    assert reason in graph.padding_reason


def with_mask_of(value):
    model = with_head(masked_mean)
    for weight in model.graph.initializer:
        if onnx.numpy_helper.to_array(weight).min() < -1e38:
            weight.CopyFrom(onnx.numpy_helper.from_array(np.float32(value), weight.name))
    return model


def test_a_mask_must_outweigh_every_score_that_the_quantizers_allow():
    assert result(with_mask_of(-1e4), "auto")[0].packing
    assert "could outweigh" in result(with_mask_of(-1100), "auto")[0].padding_reason
    assert result(with_mask_of(-1100), "skip")[0].packing


def test_a_mask_that_only_dampens_is_not_padding():
    model = with_mask_of(-2)
    assert result(model, "auto")[0].packing is None
    with pytest.raises(Int8CudaError, match=r'does not hide .* Use padding="keep"'):
        result(model, "skip")


def test_inspect_says_what_was_done():
    reports = [
        tvm_int8cuda.inspect(with_head(masked_mean), padding=p, **FIXED) for p in ("auto", "keep")
    ]
    assert [report["padding"] for report in reports] == ["skipped", "kept"]
    assert "attention_mask" in reports[0]["padding_reason"]


@pytest.mark.gpu
def test_one_file_serves_every_mask_on_the_gpu():
    model = with_head(None)
    compiled = tvm_int8cuda.compile(model, padding="skip", **FREE)
    for mask in (MASK, 1 - MASK, 0 * MASK, 1 + 0 * MASK, MASK[::-1]):
        feeds = FEEDS | {"attention_mask": mask}
        (got,), want = compiled(feeds).values(), result(model, "keep", feeds)[1]
        assert not got[mask == 0].any()
        assert all(
            similarity(a, b) > 0.999 for a, b in zip(got[mask == 1], want[mask == 1], strict=True)
        )
