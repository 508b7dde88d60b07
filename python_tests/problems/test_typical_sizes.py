"""Configs are chosen for sizes that a call can really have."""

import pytest

from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.problems import Attention
from tvm_int8cuda.support.gpu import Gpu


@pytest.mark.parametrize("stride", [2, 70, 320, 5000])
def test_attention_over_frames_of_a_free_number_of_samples(stride):
    b = Builder(opset=23)
    samples = b.fake_quantize(b.input(b.normal(2, 1, 10000), free=("batch", 1, "samples")), 0.03)
    frames = b.Conv(samples, b.normal(64, 1, stride, size=stride**-0.5), strides=[stride])
    x = b.fake_quantize(b.Transpose(frames, perm=[0, 2, 1]), 0.03)
    y = b.Attention(*(b.dense(x, 64, 64) for _ in "qkv"), q_num_heads=1, kv_num_heads=1)
    plan = make_plan(b.model(y), Gpu(90), Options(max_shapes="batch=8,samples=160000"))
    (attention,) = (c.problem for c in plan.choices if isinstance(c.problem, Attention))
    keys = [typical.keys for _, typical in attention.typical_sizes()[1]]
    assert keys == sorted(keys) and keys[0] >= 32 and keys[-1] == 160000 // stride
