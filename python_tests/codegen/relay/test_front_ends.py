"""Modules from TVM's own importer and quantizers."""

import functools

import numpy as np
import onnx
import pytest
import tvm
from tvm import autotvm, relay

import tvm_int8cuda
from python_tests.codegen.relay import front_ends
from python_tests.codegen.relay.cases import ARCH, exported, kinds_in, reference_of, run
from python_tests.onnx_builder import Builder, encoder
from scripts import relay_tour
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relay.lift import PRODUCTS
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.support.gpu import Gpu

TARGET = tvm_int8cuda.target(ARCH)
EVERY_LAYER = {"skip_dense_layer": False, "skip_conv_layers": []}
# How to make each in float, its recipe, and the kernels that it must get.
CASES = {
    "bert": (
        front_ends.bert,
        "inputs by channel",
        {"gemm": 3, "gemm_norm": 3, "projected_attention": 2, "norm": 2},
    ),
    "resnet": (front_ends.resnet, "all", {"conv2d": 6, "gemm": 1}),
    "bert by relay.quantize": (functools.partial(front_ends.bert, 1), None, {"norm": 3}),
    "resnet by relay.quantize": (front_ends.resnet, None, {"conv2d": 6}),
}


@functools.cache
def made(name):
    """The module, its inputs in order, and the result to expect."""
    make, recipe, _ = CASES[name]
    model, feeds = make()
    if recipe:
        model = front_ends.quantized(model, feeds, recipe)
        module = front_ends.to_integers(model, feeds)
    else:
        module = front_ends.by_relay_quantize(model, feeds, **EVERY_LAYER)
    module = relay.transform.InferType()(module)
    feeds = {param.name_hint: feeds[param.name_hint] for param in module["main"].params}
    return module, feeds, front_ends.in_onnxruntime(model, feeds)


def least_cosine(name):
    """relay.quantize makes another model than the one that onnxruntime runs."""
    return 0.999 if CASES[name][1] else 0.98


@pytest.mark.parametrize("name", CASES)
def test_every_product_is_offloaded_and_agrees_with_onnxruntime(name):
    module, feeds, want = made(name)
    partitioned = tvm_int8cuda.partition_for_int8cuda(module, TARGET)
    assert not set(PRODUCTS) & set(map(str, relay.analysis.list_op_freqs(partitioned)))
    assert CASES[name][2].items() <= kinds_in(partitioned).items()
    assert cosine(reference_of(module, *feeds.values()), want) > least_cosine(name)


def test_the_shifts_of_relay_quantize_mean_what_they_do_in_tvm(tmp_path):
    module, feeds, _ = made("resnet by relay.quantize")
    (stock,) = run(exported(module, "llvm", tmp_path), tvm.cpu(), **feeds)
    np.testing.assert_allclose(reference_of(module, *feeds.values()), stock, atol=1e-3)


def test_weights_with_a_scale_per_channel_do_not_crash_fake_quantization():
    """The workaround steps aside where `units` is given, and TVM's own rule then works."""

    def rewritten(units):
        c, x = relay.const, relay.var("x", shape=(4, 8), dtype="int8")
        scales = c(np.linspace(0.1, 0.2, 6, dtype="float32"))
        w = relay.qnn.op.dequantize(c(np.ones((6, 8), "int8")), scales, c(0), axis=0)
        out = relay.nn.dense(relay.qnn.op.dequantize(x, c(0.1), c(0)), w, units)
        module = tvm.IRModule.from_expr(relay.qnn.op.quantize(out, c(0.1), c(0)))
        return relay.transform.FakeQuantizationToInteger()(relay.transform.InferType()(module))

    assert ["qnn.dense" in str(rewritten(units)) for units in (None, 6)] == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_plain_relay_build_agrees_with_onnxruntime(name, tmp_path):
    module, feeds, want = made(name)
    (got,) = run(exported(module, TARGET, tmp_path), **feeds)
    assert cosine(got, want) > least_cosine(name)
    assert cosine(got, reference_of(module, *feeds.values())) > 0.998


def test_the_tour_tells_rounding_from_a_fault(tmp_path):
    model, feeds = encoder(dynamic=True)
    onnx.save(model, path := tmp_path / "m.onnx")
    (right,) = make_plan(model, Gpu(90), Options("batch=2,seq=9")).run_reference(feeds).values()
    assert relay_tour.agrees_with_onnxruntime(path, feeds, [right])
    assert not relay_tour.agrees_with_onnxruntime(path, feeds, [right[::-1]])


@pytest.mark.gpu
def test_the_tour_ends_in_agreement_with_onnxruntime(tmp_path):
    pytest.importorskip("xgboost")
    b = Builder()
    model = b.model(b.Relu(b.dense(b.fake_quantize(b.input(b.normal(8, 64)), 0.03), 64, 64)))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **b.feeds)
    files = [str(tmp_path / name) for name in ("m.onnx", "in.npz", "log")]
    assert relay_tour.main([*files[:2], "--trials", "2", "--log", files[2]]) == 0
    results = [result for _, result in autotvm.record.load_from_file(files[2])]
    assert [result.error_no for result in results] == [0, 0]
