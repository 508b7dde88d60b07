"""Norms and rotations inside the GEMM before them."""

import numpy as np
import pytest
from onnx import TensorProto

from python_tests.onnx_builder import Builder, encoder
from python_tests.passes.test_attention import agreeing_plan, layer
from python_tests.similarity import similarity
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.graph.kernels import KernelCall
from tvm_int8cuda.support.gpu import Gpu


def calls(plan, op):
    return [call for call in map(KernelCall.of, plan.graph.find("kernel")) if call.problem.op == op]


def test_they_share_one_board_that_the_first_opens_and_each_has_its_own_tag():
    fused = calls(make_plan(encoder(3)[0], Gpu(90), Options("batch=4,seq=40")), "gemm_norm")
    assert [call.problem.opens_board for call in fused] == [True] + [False] * 4
    assert len({call.operands["board"] for call in fused[1:]}) == 1
    tags = {int(call.operands["tag"].value.item()) for call in fused}
    assert len(tags - {0}) == 5


@pytest.mark.parametrize(("arch", "backends"), [(89, None), (90, "tensorcore,cutlass")])
def test_other_gpus_and_other_backends_keep_the_norm_apart(arch, backends):
    plan = make_plan(encoder(1)[0], Gpu(arch), Options("batch=4,seq=40", backends=backends))
    assert (len(calls(plan, "gemm_norm")), len(calls(plan, "norm"))) == (0, 3)


@pytest.mark.parametrize(("width", "fused"), [(96, 1), (72, 0)])
@pytest.mark.parametrize("returned", ["norm", "norm and sum", "norm and product"])
def test_a_tensor_on_the_way_is_still_right_for_its_other_readers(returned, width, fused):
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(130, width)), 0.03, np.int8(5))
    tensors = {"product": b.dense(x, width, width)}
    tensors["sum"] = b.Add(tensors["product"], x)
    tensors["norm"] = b.fake_quantize(b.LayerNormalization(tensors["sum"], b.normal(width)), 0.05)
    model = b.model(*(tensors[name] for name in returned.split(" and ")))
    plan = make_plan(model, Gpu(90), Options())
    assert len(calls(plan, "gemm_norm")) == (fused if returned == "norm" else 0)
    want = run_onnxruntime(model, b.feeds, set())
    for name, got in plan.run_reference(b.feeds).items():
        assert similarity(got, want[name]) > 0.9999


def test_a_pre_norm_stream_is_stored_by_the_gemm_that_norms_it():
    b = Builder()
    stream = b.LayerNormalization(b.input(b.normal(130, 96)), b.normal(96))
    for _ in range(4):
        x = b.fake_quantize(b.LayerNormalization(stream, 1 + b.normal(96, size=0.1)), 0.03)
        stream = b.Add(b.dense(x, 96, 96), stream)
    model = b.model(b.LayerNormalization(stream, b.normal(96)))
    plan = make_plan(model, Gpu(90), Options())
    assert [call.problem.norm.sum_dtype for call in calls(plan, "gemm_norm")] == ["float16"] * 3
    want = run_onnxruntime(model, b.feeds, set())
    for name, got in plan.run_reference(b.feeds).items():
        assert similarity(got, want[name]) > 0.9999


def rotated(b, parts, positions):
    rates = np.tile(100.0 ** -(np.arange(32) / 32), 2).astype("float32")
    angles = b.Mul(b.Unsqueeze(b.Cast(positions, to=TensorProto.FLOAT), [1]), rates)
    cos, sin = b.Cos(angles), b.Sin(angles)
    for part in parts:
        x = b.RMSNormalization(part, 1 + b.normal(64, size=0.1))
        low, high = b.Split(x, axis=3, num_outputs=2, outputs=2)
        yield b.Add(b.Mul(x, cos), b.Mul(b.Concat(b.Neg(high), low, axis=3), sin))


@pytest.mark.parametrize(
    "options",
    [{"shapes": "batch=3,seq=9"}, {"max_shapes": "batch=4,seq=40", "padding": "skip"}],
)
@pytest.mark.parametrize("quantized", [True, False])
def test_heads_are_normed_and_rotated_in_their_projection(quantized, options):
    plan = agreeing_plan(*layer(quantized=quantized, change_heads=rotated), **options)
    (joined,) = calls(plan, "gemm_heads")
    assert (joined.problem.heads.norm, joined.problem.heads.changed) == ("rms", 2)
    assert not calls(plan, "heads")
