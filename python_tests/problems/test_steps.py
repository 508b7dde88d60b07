"""The table of epilogue steps. kernel_cases.py runs each entry on the GPU."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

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


SPELLINGS = [
    ("swish", lambda b, x: b.Mul(x, b.Sigmoid(x))),
    ("swish", lambda b, x: b.Mul(b.Sigmoid(b.Mul(1.702, x)), x)),
    ("swish", lambda b, x: b.Div(x, b.Add(b.Exp(b.Neg(x)), 1.0))),
    ("sigmoid", lambda b, x: b.Sigmoid(x)),
    ("hard_swish", lambda b, x: b.HardSwish(x)),
    ("hard_swish", lambda b, x: b.Div(b.Mul(x, b.Clip(b.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    ("hard_sigmoid", lambda b, x: b.HardSigmoid(x)),
    ("leaky_relu", lambda b, x: b.LeakyRelu(x, alpha=0.1)),
    ("leaky_relu", lambda b, x: b.Max(x, b.Mul(x, 0.2))),
]


@pytest.mark.parametrize(("name", "spell"), SPELLINGS)
def test_an_activation_joins_the_epilogue_however_it_is_spelled(name, spell):
    b = Builder()
    model = b.model(
        b.Mul(spell(b, b.dense(b.fake_quantize(b.input(b.normal(4, 16)), 0.05), 16, 8)), 3.0)
    )
    plan = make_plan(model, Gpu(90), Options())
    assert [
        node.attrs["problem"].epilogue.steps
        for node in plan.graph.find("kernel")
        if node.attrs["int8_ops"]
    ] == [(name,)]
    (have,), (want,) = (
        plan.run_reference(b.feeds).values(),
        ReferenceEvaluator(model).run(None, b.feeds),
    )
    np.testing.assert_allclose(have, want, 1e-4, 1e-5)


@pytest.mark.usefixtures("leftovers_on_tvm")
def test_tanh_joins_the_epilogue():
    b = Builder()
    x, w = (b.fake_quantize(t, 0.05) for t in (b.input(b.normal(4, 16)), b.normal(16, 8)))
    (choice,) = make_plan(b.model(b.Tanh(b.MatMul(x, w))), Gpu(90), Options()).choices
    assert choice.problem.epilogue.steps == ("tanh",)
