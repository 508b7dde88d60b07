"""What fuses, however it is spelled, and what must not."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder, encoder
from python_tests.similarity import similarity
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.gpu import Gpu


def launches(plan):
    return [
        n.attrs["problem"].op if n.op == "kernel" else n.op
        for n in plan.graph.nodes()
        if n.op not in ("const", "input", "output", "reshape")
    ]


def tanh_gelu(b, x, cube):
    inner = b.Mul(b.Add(x, b.Mul(cube, 0.044715)), (2 / np.pi) ** 0.5)
    return b.Mul(b.Mul(0.5, x), b.Add(1.0, b.Tanh(inner)))


@pytest.mark.parametrize(
    ("spell", "steps"),
    [
        (lambda b, x: b.Gelu(x), ("gelu",)),
        (lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)), 0.5), ("gelu",)),
        (lambda b, x: b.Mul(x, b.Mul(0.5, b.Add(1.0, b.Erf(b.Mul(0.5**0.5, x))))), ("gelu",)),
        (lambda b, x: b.Div(b.Add(x, b.Mul(x, b.Erf(b.Div(x, 2**0.5)))), 2.0), ("gelu",)),
        (lambda b, x: tanh_gelu(b, x, b.Pow(x, 3.0)), ("gelu_tanh",)),
        (lambda b, x: tanh_gelu(b, x, b.Mul(x, b.Mul(x, x))), ("gelu_tanh",)),
        (lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 1.41)), 1.0)), 0.5), ()),
        (lambda b, x: tanh_gelu(b, x, b.Pow(x, 2.0)), ()),
    ],
)
def test_gelu_is_recognized_by_what_it_computes(spell, steps):
    b = Builder()
    model = b.model(spell(b, b.dense(b.fake_quantize(b.input(b.normal(4, 32)), 0.03), 32, 16)))
    plan = make_plan(model, Gpu(90), Options())
    (gemm,) = (choice.problem for choice in plan.choices if choice.problem.op == "gemm")
    assert gemm.epilogue.steps == steps
    (got,) = plan.run_reference(b.feeds).values()
    np.testing.assert_allclose(got, ReferenceEvaluator(model).run(None, b.feeds)[0], atol=1e-5)


@pytest.mark.parametrize("sizes", [{"shapes": "batch=2,seq=9"}, {"max_shapes": "batch=3,seq=40"}])
@pytest.mark.parametrize(("dynamic", "per_layer"), [(False, 4), (True, 10)])
def test_an_encoder_layer_is_a_few_launches(dynamic, per_layer, sizes):
    models = [encoder(layers, dynamic=dynamic) for layers in (1, 3)]
    short, long = (make_plan(model, Gpu(90), Options(**sizes)) for model, _ in models)
    assert len(launches(long)) - len(launches(short)) == 2 * per_layer
    (got,) = long.run_reference(models[1][1]).values()
    assert similarity(got, ReferenceEvaluator(models[1][0]).run(None, models[1][1])[0]) > 0.999


def test_fp32_keeps_every_float_wide_and_says_what_that_leaves_unfused():
    plan = make_plan(encoder(dynamic=True)[0], Gpu(90), Options("batch=2,seq=9", float="fp32"))
    assert "float16" not in {node.dtype for node in plan.graph.nodes()}
    assert "--float is fp32" in plan.graph.notes[0]


def test_too_wide_a_head_takes_the_unfused_path_visibly():
    plan = make_plan(encoder(1, hidden=264, heads=1)[0], Gpu(90), Options("batch=2,seq=9"))
    assert "head size 264" in plan.graph.notes[0]
    assert (
        sum(kernel.attrs["int8_ops"] for kernel in plan.graph.find("kernel"))
        == plan.graph.int8_ops
        == 8
    )


def test_a_residual_network_changes_layout_once_and_stays_in_bytes():
    b = Builder()

    def conv(x, channels):
        w = b.DequantizeLinear(b.bytes((16, channels, 3, 3), "int8"), 0.001, np.int8(0))
        return b.fake_quantize(b.Conv(x, w, b.normal(16), pads=[1] * 4), 0.05)

    x = b.fake_quantize(b.Relu(conv(b.fake_quantize(b.input(b.normal(2, 3, 8, 8)), 0.03), 3)), 0.05)
    x = b.fake_quantize(b.MaxPool(x, kernel_shape=[2, 2]), 0.05)
    x = b.fake_quantize(b.Relu(b.fake_quantize(b.Add(conv(x, 16), x), 0.07)), 0.04)
    plan = make_plan(b.model(b.Flatten(b.GlobalAveragePool(x))), Gpu(90), Options())
    assert launches(plan) == ["quantize_pixels", "conv2d", "max_pool", "conv2d", "generated"]
    assert {node.dtype for node in list(plan.graph.find("output"))[:-1]} == {"int8"}
