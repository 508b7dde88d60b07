"""A convolution's result takes its residual's memory only where nothing else needs that."""

import numpy as np
import pytest
from tvm import relax

from python_tests.image_builder import ImageBuilder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relax import pipeline
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.codegen.targets import make_target
from tvm_int8cuda.support.gpu import Gpu


def overwrites(b, *outputs):
    """How many results are views of their residuals."""
    plan = make_plan(b.model(*outputs), Gpu(90), Options(max_shapes="batch=3"))
    assert any("residual" in choice.problem.inputs for choice in plan.choices)
    target = make_target(Gpu(90))
    module, choices = pipeline.schedule(to_module(plan.graph, plan.strategy), target)
    (block,) = pipeline.with_allocations(module, target, choices)["main"].body.blocks
    values = {binding.var: binding.value for binding in block.bindings}
    calls = (x for x in values.values() if isinstance(getattr(x, "op", None), relax.ExternFunc))
    return sum(getattr(values[x.args[-1]].op, "name", "") == "relax.reshape" for x in calls)


def start():
    b = ImageBuilder()
    return b, b.fake_quantize(b.conv(b.image(2, 16, 6, 6, free=("batch",)), 16, 16), 0.03)


def block(b, x, layers=2):
    y = b.conv(x, 16, 16, scale=None)
    return b.Add(b.conv(b.Relu(y), 16, 16) if layers == 2 else y, x)


def test_each_block_overwrites_the_one_before():
    b, x = start()
    for _ in range(2):
        x = b.fake_quantize(block(b, x), 0.04)
    assert overwrites(b, b.conv(x, 16, 16, scale=None)) == 2


@pytest.mark.parametrize(
    "outputs",
    [
        lambda b, x: [b.conv(block(b, x, layers=1), 16, 16)],
        lambda b, x: [b.conv(block(b, x), 16, 16), x],
        lambda b, x: [b.Mul(b.conv(block(b, x), 16, 16), x)],
        lambda b, x: [b.ReduceMax(block(b, x), np.array([2, 3]))],
    ],
    ids=["the image too", "an output", "read later", "another type"],
)
def test_a_residual_that_is_needed_stays(outputs):
    b, x = start()
    assert overwrites(b, *outputs(b, x)) == 0
