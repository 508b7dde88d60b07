"""The table of epilogue steps. kernel_cases.py runs each entry on the GPU."""

import math
import statistics

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.problems import Epilogue
from tvm_int8cuda.problems.steps import NUMPY, STEPS, Factor
from tvm_int8cuda.support.gpu import Gpu

VALUES, OPERAND = np.random.default_rng(0).normal(0, 3, (2, 1000))


def test_an_unknown_step_is_an_error():
    with pytest.raises(ValueError, match="unknown epilogue steps"):
        Epilogue("int8", steps=("rellu",))


def gelu_tanh(v):
    """As v times a sigmoid, since 1 + tanh(u) is 2 sigmoid(2u)."""
    return v * sigmoid(math.sqrt(8 / math.pi) * v * (1 + 0.044715 * v**2))


def sigmoid(v):
    return (1 + math.tanh(v / 2)) / 2


def clamp(v, low, high):
    return sorted((low, v, high))[1]


# Each step on one number, written without the package. Python's round() takes ties to even.
DEFINITIONS = {
    "scale": lambda v, x, y, operand: x * v,
    "relu": lambda v, x, y, operand: v if v > 0 else 0,
    "clip": lambda v, x, y, operand: clamp(v, x, y),
    "round": lambda v, x, y, operand: round(v),
    "as_int8": lambda v, x, y, operand: x * clamp(round(v), -128, 127),
    "as_uint8": lambda v, x, y, operand: x * clamp(round(v), 0, 255),
    "gelu": lambda v, x, y, operand: x * v * statistics.NormalDist().cdf(v),
    "gelu_tanh": lambda v, x, y, operand: x * gelu_tanh(v),
    "tanh": lambda v, x, y, operand: x * math.tanh(v),
    "swish": lambda v, x, y, operand: x * v * sigmoid(y * v),
    "sigmoid": lambda v, x, y, operand: x * sigmoid(y * v),
    "hard_swish": lambda v, x, y, operand: x * v * clamp(y * v + 0.5, 0, 1),
    "hard_sigmoid": lambda v, x, y, operand: x * clamp(y * v + 0.5, 0, 1),
    "leaky_relu": lambda v, x, y, operand: x * (v if v > 0 else y * v),
    "prelu": lambda v, x, y, operand: x * (v if v > 0 else operand * v),
    "lookup": lambda v, x, y, operand: x * operand,
    "bias": lambda v, x, y, operand: v + operand,
    "gain": lambda v, x, y, operand: x * operand * v,
    "residual": lambda v, x, y, operand: v + x * operand,
}
TIES_AND_LIMITS = [-300, -128.5, -127.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 127.5, 254.5, 255.5, 300]


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("x", "y"), [(-0.7, 0.2), (1.3, 1.702)])
def test_a_step_computes_its_definition(name, x, y):
    values = np.append(VALUES, TIES_AND_LIMITS)
    operands = np.resize(OPERAND, values.shape)
    pairs = zip(values.tolist(), operands.tolist(), strict=True)
    expected = [DEFINITIONS[name](v, x, y, operand) for v, operand in pairs]
    computed = STEPS[name].formula(NUMPY, values, x, y, operands)
    np.testing.assert_allclose(computed, expected, 1e-12, 1e-12)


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
    ("relu", lambda b, x: b.Relu(x)),
    ("tanh", lambda b, x: b.Tanh(x)),
    ("gelu", lambda b, x: b.Gelu(x)),
    ("gelu_tanh", lambda b, x: b.Gelu(x, approximate="tanh")),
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
