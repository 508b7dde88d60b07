"""--only-outputs."""

import numpy as np
import onnx
import pytest

from python_tests.onnx_builder import Builder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.gpu import Gpu


def detector():
    """A supported trunk, and a tail that is not, with an input of its own."""
    b = Builder()
    inner = b.dense(b.fake_quantize(b.input(b.normal(3, 32), "x", ["batch"]), 0.03), 32, 16)
    extra = b.input(b.normal(3, 5), "extra", ["batch", "boxes"])
    return b, inner, b.Relu(inner), b.Decode(inner, extra, domain="custom")


def plan_for(model, names, shapes="batch=3"):
    return make_plan(model, Gpu(90), Options(shapes, float="fp32", only_outputs=names))


def test_inner_tensors_come_in_the_order_asked_and_the_rest_is_dropped():
    b, inner, relu, tail = detector()
    with pytest.raises(Int8CudaError, match="Decode"):
        plan_for(b.model(tail, relu), None, "batch=3,boxes=5")
    for names in ([relu, inner], f"{relu}, {inner},"):
        got = plan_for(b.model(tail, relu), names).run_reference({"x": b.feeds["x"]})
        assert list(got) == [relu, inner] and got[inner].min() < 0
        np.testing.assert_allclose(got[relu], np.maximum(got[inner], 0), atol=1e-6)


@pytest.mark.parametrize("shapes", ["batch=3,boxes=5", "extra:3x5", "x:3x32,extra:3x5"])
def test_an_unused_input_may_still_be_given_and_sized(shapes):
    b, inner, _, tail = detector()
    plan = plan_for(b.model(tail), [inner], shapes)
    assert list(plan.signature.inputs) == ["x"]
    assert plan.run_reference(b.feeds)[inner].shape == (3, 16)


@pytest.mark.parametrize(
    ("names", "message"),
    [("nothing", "no output or tensor 'nothing'"), (" ,", "is empty"), ("Add_4", "'Add_4:0'")],
)
def test_bad_names_are_explained(names, message):
    b, *_, tail = detector()
    with pytest.raises(Int8CudaError, match=message):
        plan_for(b.model(tail), names)


def test_run_and_verify_take_the_flag(tmp_path):
    b, inner, relu, tail = detector()
    model, inputs, outputs = (str(tmp_path / name) for name in ("m.onnx", "in.npz", "out.npz"))
    onnx.save(b.model(tail), model)
    np.savez(inputs, **b.feeds)
    common = [model, "--inputs", inputs, "--device", "cpu", "--only-outputs", inner]
    assert main(["run", *common, "--only-outputs", relu, "--outputs", outputs]) == 0
    assert np.load(outputs).files == [inner, relu]
    assert main(["verify", *common]) == 0
