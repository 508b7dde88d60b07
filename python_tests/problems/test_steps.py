"""The table of epilogue steps. kernel_cases.py runs each entry on the GPU."""

import numpy as np
import pytest

from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.graph.reference import ELEMENTWISE
from tvm_int8cuda.problems import Epilogue
from tvm_int8cuda.problems.steps import NUMPY, STEPS, Factor
from tvm_int8cuda.support.gpu import Gpu

VALUES, OPERAND = np.random.default_rng(0).normal(0, 3, (2, 1000))


def test_an_unknown_step_is_an_error():
    with pytest.raises(ValueError, match="unknown epilogue steps"):
        Epilogue("int8", steps=("rellu",))


@pytest.mark.parametrize("name", [name for name, step in STEPS.items() if step.operator])
def test_a_step_computes_its_operator(name):
    step = STEPS[name]
    expected = ELEMENTWISE[step.operator](VALUES)
    np.testing.assert_allclose(step.formula(NUMPY, VALUES, 1, 0, None), expected, atol=1e-12)


@pytest.mark.parametrize("name", [n for n, s in STEPS.items() if s.factor is not Factor.STAYS])
def test_a_factor_commutes_as_the_table_says(name):
    step, x, y, factor = STEPS[name], 0.5, 2.0, 7.0
    if step.factor is Factor.JOINS:
        folded = VALUES, x * factor, y, OPERAND
    else:
        scaled = OPERAND * factor if step.operand == "bias" else OPERAND
        folded = VALUES * factor, x * factor, y * factor, scaled
    expected = factor * step.formula(NUMPY, VALUES, x, y, OPERAND)
    np.testing.assert_allclose(step.formula(NUMPY, *folded), expected, atol=1e-9)


def test_tanh_joins_the_epilogue():
    b = Builder()
    x, w = (b.fake_quantize(t, 0.05) for t in (b.input(b.normal(4, 16)), b.normal(16, 8)))
    (choice,) = make_plan(b.model(b.Tanh(b.MatMul(x, w))), Gpu(90), Options()).choices
    assert choice.problem.epilogue.steps == ("tanh",)
