"""cuDNN's int8x32 convolution in whole networks. test_kernels_on_gpu.py checks the kernel."""

import dataclasses

import pytest

import tvm_int8cuda
from python_tests.resnets import quantized_resnet
from python_tests.similarity import similarity
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.problems import Conv2d, Epilogue, Window, serial
from tvm_int8cuda.strategy.records import Record, append
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu

BACKENDS = "cudnn_int8x32,cutlass"


def convolutions(model, backends):
    report = tvm_int8cuda.inspect(model, "batch=2", backends=backends)
    return [kernel for kernel in report["kernels"] if kernel["op"] == "conv2d"]


@pytest.mark.parametrize("symmetric", [False, True])
def test_it_takes_a_whole_resnet_only_when_asked(symmetric, tmp_path):
    model, _ = quantized_resnet(tmp_path, symmetric=symmetric)
    assert [each["backend"] for each in convolutions(model, BACKENDS)] == ["cudnn_int8x32"] * 4
    assert [each["backend"] for each in convolutions(model, None)] == ["cutlass"] * 4


def test_inspect_says_why_it_cannot_take_a_scale_for_each_channel(tmp_path):
    model, _ = quantized_resnet(tmp_path, per_channel=True)
    reasons = [each["reasons"]["cudnn_int8x32"] for each in convolutions(model, BACKENDS)]
    assert ["not one for each channel" in reason for reason in reasons] == [True] * 4


def test_a_record_from_before_per_tensor_was_a_field_applies(tmp_path):
    old = Conv2d(1, 8, 8, 32, 32, Window((1, 1)), constant_b=True, epilogue=Epilogue("int8"))
    config = {"kind": "cudnn", "rank": 1}
    append(tmp_path / "r", Record(serial.encode(old), "sm_90", "card", "cudnn", config, "ok", 1.0))
    choice = Strategy(Gpu(90), records=tmp_path / "r").choose(
        dataclasses.replace(old, per_tensor=True)
    )
    assert (choice.backend.name, choice.variants[0].origin) == ("cudnn", "tuning records")


@pytest.mark.gpu
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_resnet_agrees_with_onnxruntime(symmetric, tmp_path):
    model, feeds = quantized_resnet(tmp_path, symmetric=symmetric)
    (want,) = onnxruntime_session(model).run(None, feeds)
    compiled = tvm_int8cuda.compile(model, max_shapes="batch=4", backends=BACKENDS)
    for _ in range(6):  # the later calls are under a CUDA graph
        (got,) = compiled(feeds).values()
        assert similarity(got, want) > 0.999
