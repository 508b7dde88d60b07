"""Graphs that differ from our patterns by a node still fuse, and a note names what does not."""

import numpy as np
import onnx
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import Builder
from python_tests.passes.test_skip_padding import masked_mean, with_head
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.onnx_runtime import run_onnxruntime
from tvm_int8cuda.support.gpu import Gpu

FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def launches(report):
    return [launch["op"] for launch in report["kernels"]]


def distance(have, want):
    return np.linalg.norm(have.astype("f8") - want) / np.linalg.norm(want.astype("f8"))


def attention(product):
    """From one projection for Q, K and V."""
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(2, 17, 64)), 0.03)
    packed = b.Transpose(b.Reshape(b.dense(x, 64, 192), [2, 17, 3, 2, 32]), perm=[2, 0, 3, 1, 4])
    q, k, v = (b.Gather(packed, np.int64(i), axis=0) for i in range(3))
    scores = b.Mul(product(b, q, b.Transpose(k, perm=[0, 1, 3, 2])), 32**-0.5)
    mixed = b.Transpose(product(b, b.Softmax(scores), v), perm=[0, 2, 1, 3])
    return b.model(b.Reshape(mixed, [2, 17, 64])), b.feeds


def float_product(b, left, right):
    return b.MatMul(left, right)


def dynamic_product(b, left, right):
    (x, x_scale, x_zero), (y, y_scale, y_zero) = (
        b.DynamicQuantizeLinear(each, outputs=3) for each in (left, right)
    )
    sums = b.Cast(b.MatMulInteger(x, y, x_zero, y_zero), to=FLOAT)
    return b.Mul(sums, b.Mul(x_scale, y_scale))


def test_one_projection_feeds_attention_directly():
    report = tvm_int8cuda.inspect(attention(float_product)[0], arch="sm_90")
    assert launches(report)[1:] == ["projected_attention"]


@pytest.mark.parametrize("floats", ["fp16", "fp32"])
def test_attention_with_dynamic_quantizers_is_as_near_to_float_as_the_file(floats):
    model, feeds = attention(dynamic_product)
    (exact,), (theirs,) = (
        run_onnxruntime(each, feeds, set()).values()
        for each in (attention(float_product)[0], model)
    )
    plan = make_plan(model, Gpu(90), Options(float=floats))
    (ours,) = plan.run_reference(feeds).values()
    is_noted = any("runs in fp16" in note for note in plan.graph.notes)
    assert is_noted == (floats == "fp16")
    if is_noted:
        assert distance(ours, exact) < distance(theirs, exact)
    else:
        assert distance(ours, theirs) < distance(theirs, exact) / 4


def test_a_product_behind_casts_is_counted_and_offloaded():
    b = Builder()
    x = b.Cast(b.fake_quantize(b.input(b.normal(16, 64)), 0.03), to=HALF)
    weights = b.Cast(b.DequantizeLinear(b.bytes((64, 32), "int8"), 0.002), to=HALF)
    report = tvm_int8cuda.inspect(b.model(b.MatMul(x, weights)), arch="sm_90")
    assert report["int8_ops"] == report["int8_ops_offloaded"] == 1


@pytest.mark.parametrize("sizes", ["shapes", "max_shapes"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_masks_positions_and_pooling_leave_nothing_to_tvm(dynamic, sizes):
    def embedding(b, x):
        mean = masked_mean(b, x)
        return b.Div(mean, b.Max(b.ReduceL2(mean, [-1]), 1e-12))

    model = with_head(embedding, dynamic=dynamic)
    report = tvm_int8cuda.inspect(model, arch="sm_90", **{sizes: "batch=4,seq=16"})
    assert "tvm" not in {launch["backend"] for launch in report["kernels"]}
    assert launches(report).count("generated") <= 4


@pytest.mark.parametrize(("rows", "is_noted"), [(4, False), (4096, True)])
def test_a_large_launch_on_tvm_has_a_note_with_node_cause_and_cure(rows, is_noted):
    b = Builder()
    hidden = b.dense(b.fake_quantize(b.input(b.normal(rows, 16)), 0.03), 16, 32)
    y = b.Tanh(b.Cast(hidden, to=onnx.TensorProto.DOUBLE))
    report = tvm_int8cuda.inspect(b.model(y), arch="sm_90")
    assert report["kernels"][-1]["backend"] == "tvm"
    notes = [note for note in report["notes"] if repr(b.nodes[-1].name) in note]
    assert len(notes) == (1 if is_noted else 0)
    assert all("float64. Export it in float32" in note for note in notes)


def test_a_reshaped_result_is_not_copied():
    b = Builder()
    hidden = b.dense(b.fake_quantize(b.input(b.normal(2, 8, 16)), 0.03), 16, 32)
    report = tvm_int8cuda.inspect(b.model(b.Tile(hidden, [1, 2, 3])), arch="sm_90")
    assert launches(report)[-2:] == ["gemm", "generated"]
