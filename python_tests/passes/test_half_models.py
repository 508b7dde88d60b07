"""An fp16 model fuses as its fp32 twin does."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder, encoder
from python_tests.similarity import similarity
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.gpu import Gpu

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def with_half_scales(model):
    for weight in model.graph.initializer:
        if weight.data_type == FLOAT:
            values = np.maximum(numpy_helper.to_array(weight), -65504).astype("float16")
            weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    for node in model.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = HALF
    return model


def with_casts(model):
    """As converters leave it: what quantizes or dequantizes stays in fp32, between casts."""
    nodes = []
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"):
            side = node.output if node.op_type == "DequantizeLinear" else node.input
            name, inner, half = side[0], f"{node.name}/float", f"{node.name}/half"
            source, result = (inner, name) if node.op_type == "DequantizeLinear" else (name, inner)
            casts = [
                onnx.helper.make_node("Cast", [source], [half], to=HALF),
                onnx.helper.make_node("Cast", [half], [result], to=FLOAT),
            ]
            side[0] = inner
            nodes += [node, *casts] if node.op_type == "DequantizeLinear" else [*casts, node]
        else:
            nodes.append(node)
    graph = onnx.helper.make_graph(
        nodes, "casts", model.graph.input, model.graph.output, model.graph.initializer
    )
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)


@pytest.mark.parametrize(
    ("convert", "dynamic"), [(with_half_scales, False), (with_casts, False), (with_casts, True)]
)
def test_an_encoder_has_the_same_kernels(convert, dynamic):
    twin, feeds = encoder(dynamic=dynamic)
    wide, half = (
        make_plan(model, Gpu(90), Options("batch=2,seq=9"))
        for model in (twin, convert(encoder(dynamic=dynamic)[0]))
    )
    kinds = [[k.attrs["problem"].op for k in plan.graph.find("kernel")] for plan in (wide, half)]
    assert [kind for kind in kinds[1] if kind in ("gemm", "projected_attention", "norm")] == [
        kind for kind in kinds[0] if kind in ("gemm", "projected_attention", "norm")
    ]
    assert len(kinds[1]) <= len(kinds[0]) + 1  # the cast of the output
    assert half.graph.int8_ops == wide.graph.int8_ops
    assert not list(half.graph.find("quantize", "dequantize", "matmul"))
    (got,) = half.run_reference(feeds).values()
    assert similarity(got, ReferenceEvaluator(twin).run(None, feeds)[0]) > 0.999


def test_arithmetic_that_ends_in_an_integer_keeps_its_rounding():
    b = Builder()
    x = b.input(np.arange(2040, 2072, dtype="float16").reshape(2, 16))
    whole = b.Cast(b.Add(x, np.float16(0.75)), to=onnx.TensorProto.INT64)
    product = b.dense(b.fake_quantize(b.Cast(x, to=FLOAT), 20.0), 16, 8)
    model = b.model(whole, product)
    got = make_plan(model, Gpu(90), Options()).run_reference(b.feeds)[whole]
    np.testing.assert_array_equal(got, ReferenceEvaluator(model).run(None, b.feeds)[0])
