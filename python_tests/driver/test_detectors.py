"""A detector is judged by its values, not by the order that noise gives its rows."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import verify
from tvm_int8cuda.quantizer import quantize_model
from tvm_int8cuda.quantizer.accuracy.cost import FloatModel
from tvm_int8cuda.support.gpu import Gpu


def suppressed(b, cells, scores):
    boxes = b.Slice(cells, [0], [4], [2])
    kept = b.NonMaxSuppression(
        boxes, b.Unsqueeze(scores, [1]), [200], [np.float32(0.3)], [np.float32(0.5)]
    )
    return b.GatherND(cells, b.Gather(kept, [0, 2], axis=1))


def best(b, cells, scores):
    values, places = b.TopK(scores, [100], outputs=2)
    return b.Mul(
        b.GatherND(cells, b.Unsqueeze(places, [2]), batch_dims=1), b.Unsqueeze(values, [2])
    )


@pytest.mark.parametrize("ending", [suppressed, best])
def test_a_detector_is_quantized_whole_and_verifies(ending, tmp_path):
    b = Builder(opset=17)
    image = b.input(b.normal(1, 16, 16, 16), "image", ["batch"])
    maps = b.Conv(
        b.Relu(b.Conv(image, b.normal(32, 16, 1, 1, size=0.3))), b.normal(16, 32, 1, 1, size=0.3)
    )
    cells = b.Transpose(b.Reshape(maps, [0, 16, -1]), perm=[0, 2, 1])
    model = b.model(name := ending(b, cells, b.Gather(cells, 5, axis=2)))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    int8, report = quantize_model(model, {"image": b.normal(12, 16, 16, 16)})
    assert report["layers"] == {"static": 2}
    assert report["calibrated_on"] == 9
    assert 0.99 < report["cosine"] < 1
    plan = make_plan(int8, Gpu(90), Options({"batch": 1}))
    assert [each for each in verify(int8, plan, b.feeds, False) if not each.agrees] == []
    onnx.save(model, floats := tmp_path / "float.onnx")
    cost = FloatModel(floats, int8, None).cost(b.feeds, plan.run_reference, False)
    assert 0.99 < cost.outputs[name].cosine < 1
