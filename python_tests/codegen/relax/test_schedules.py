"""Whatever TVM's default schedules do, a graph compiles, and its launches fit the GPU."""

import numpy as np
import pytest
from onnx import TensorProto
from tvm.s_tir import dlight

from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.compile import compile_plan, report_on
from tvm_int8cuda.support.gpu import Gpu
from tvm_int8cuda.toolchain.build import ToolError, Unit, compile_unit


def product(batch):
    b = Builder()
    x, y = (b.input(b.normal(2, 8, 8).astype("float64"), free=("batch",)) for _ in range(2))
    model = b.model(b.MatMul(x, y), b.QuantizeLinear(b.input(b.normal(2)), 0.1))
    return model, Options(max_shapes={"batch": batch})


def plain_notes(model, options, arch):
    report = report_on(make_plan(model, Gpu(arch), options))
    return " ".join(note for note in report["notes"] if "plain schedule" in note)


def test_shared_memory_is_held_to_the_targets(monkeypatch):
    assert not plain_notes(*product(4), 75)
    monkeypatch.setattr(Gpu, "shared_bytes", 256)
    assert "too many for sm_75" in plain_notes(*product(4), 75)


def test_a_grid_is_held_to_its_limit_at_the_largest_sizes():
    assert not plain_notes(*product(65535), 90)
    assert "reaches 65536" in plain_notes(*product(65536), 90)


def test_one_of_our_kernels_with_too_much_shared_memory_does_not_compile():
    source = (
        '#include "toolchain/cuda/launch.cuh"\n__global__ void kernel() {}\n'
        "int8cuda::Launch<kernel, 32, 100 * 1024> launch;"
    )
    with pytest.raises(ToolError, match="too little shared memory"):
        compile_unit(Unit(source, 86))


@pytest.fixture
def without_rules(monkeypatch):
    """Reductions in float64, which is left to TVM, while every one of TVM's rules crashes."""
    for rule in ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback"):
        monkeypatch.setattr(getattr(dlight.gpu, rule), "apply", lambda *_: 1 / 0)
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(3, 5, 7), free=("batch",)), 0.03)
    x = b.Cast(x, to=TensorProto.DOUBLE)
    y = b.Softmax(b.MatMul(x, b.input(b.normal(7, 4).astype("float64"))), axis=1)
    model = b.model(y, b.ReduceMax(y), b.ArgMax(x, axis=2), b.CumSum(x, np.int64(0)))
    return make_plan(model, Gpu(90), Options(max_shapes="batch=4", float="fp32")), b.feeds


def test_the_plain_schedule_builds_when_no_rule_works(without_rules):
    notes = compile_plan(without_rules[0]).inspect()["notes"]
    assert any("fails with ZeroDivisionError" in note for note in notes)


@pytest.mark.gpu
def test_the_plain_schedule_is_right(without_rules):
    plan, feeds = without_rules
    outputs = compile_plan(plan)(feeds)
    for name, want in plan.run_reference(feeds).items():
        np.testing.assert_allclose(outputs[name], want, 1e-5, 1e-6)
