"""The steps that an epilogue can have. An entry here is all that there is to know about one."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

import numpy as np


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # slow to import

    return erf(x)


# What a formula may call. backends/tir/compute.py has the same names for TVM's expressions.
NUMPY = SimpleNamespace(
    maximum=np.maximum, minimum=np.minimum, rint=np.rint, exp=np.exp, tanh=np.tanh, erf=_erf
)


def gelu(x: Any, math: SimpleNamespace = NUMPY) -> Any:
    return x * 0.5 * (1 + math.erf(x * 0.5**0.5))


def gelu_tanh(x: Any, math: SimpleNamespace = NUMPY) -> Any:
    return x * 0.5 * (1 + math.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def _ramp(x: Any, math: SimpleNamespace) -> Any:
    return math.minimum(math.maximum(x + 0.5, 0.0), 1.0)


class Factor(Enum):
    """What becomes of a positive factor that follows a step."""

    STAYS = auto()  # it needs a step of its own
    JOINS = auto()  # the step ends by multiplying by x, which takes it in
    PASSES = auto()  # it moves in front of the step, and scales what the step adds or compares with


@dataclass(frozen=True)
class Step:
    """A function of the value v, the step's two scalars x and y, and an operand if it has one."""

    formula: Callable[[SimpleNamespace, Any, Any, Any, Any], Any]  # (math, v, x, y, operand)
    cuda: str  # the same as an expression, which may ask whether the output is fp32: kPrecise
    factor: Factor = Factor.STAYS
    operand: str | None = None  # "bias" or "gain", by column; "residual", by element and less y
    operator: str | None = None  # the graph's unary operator that it is, with x = 1
    instructions: int = 1  # roughly, for the cost models
    is_curve: bool = False  # so test data should lie near 0
    usual_y: float = 0  # for test data
    byte: str | None = None  # in CUDA, v comes rounded to this type, plus kRounder


def _rounding_to(dtype: str) -> Step:
    """What "clip", "round" and "scale" do if the bounds are those of a byte, in half the time."""
    low, high = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    return Step(
        lambda m, v, x, y, _: m.rint(m.minimum(m.maximum(v, low), high)) * x,
        "scaled_whole(v, x)",
        Factor.JOINS,
        instructions=3,
        byte=dtype,
    )


STEPS = {
    "scale": Step(lambda _, v, x, y, __: v * x, "v * x", Factor.JOINS),
    "relu": Step(
        lambda m, v, x, y, _: m.maximum(v, 0.0), "fmaxf(v, 0.0f)", Factor.PASSES, operator="relu"
    ),
    "clip": Step(
        lambda m, v, x, y, _: m.minimum(m.maximum(v, x), y),
        "fminf(fmaxf(v, x), y)",
        Factor.PASSES,
        instructions=2,
    ),
    "round": Step(lambda m, v, x, y, _: m.rint(v), "round_to_even(v)", instructions=2),
    "as_int8": _rounding_to("int8"),
    "as_uint8": _rounding_to("uint8"),
    "gelu": Step(
        lambda m, v, x, y, _: gelu(v, m) * x,
        "int8cuda::gelu<kPrecise>(v, x)",
        Factor.JOINS,
        operator="gelu",
        instructions=8,
        is_curve=True,
    ),
    "gelu_tanh": Step(
        lambda m, v, x, y, _: gelu_tanh(v, m) * x,
        "int8cuda::gelu_tanh<kPrecise>(v, x)",
        Factor.JOINS,
        operator="gelu_tanh",
        instructions=7,
        is_curve=True,
    ),
    "tanh": Step(
        lambda m, v, x, y, _: m.tanh(v) * x,
        "tanhf(v) * x",
        Factor.JOINS,
        operator="tanh",
        instructions=8,
        is_curve=True,
    ),
    # With y = 1 it is SiLU, and with 1.702 QuickGelu.
    "swish": Step(
        lambda m, v, x, y, _: v * x / (1 + m.exp(-y * v)),
        "kPrecise ? v * x / (1 + expf(-y * v)) "
        ": fmaf(v * (0.5f * x), tanh_approx(v * (0.5f * y)), v * (0.5f * x))",
        Factor.JOINS,
        instructions=5,
        is_curve=True,
        usual_y=1.702,
    ),
    # Not through tanh, which would lose the digits of a small probability.
    "sigmoid": Step(
        lambda m, v, x, y, _: x / (1 + m.exp(-y * v)),
        "kPrecise ? x / (1 + expf(-y * v)) : __fdividef(x, 1 + __expf(-y * v))",
        Factor.JOINS,
        instructions=8,
        is_curve=True,
        usual_y=1,
    ),
    "hard_swish": Step(
        lambda m, v, x, y, _: v * x * _ramp(v * y, m),
        "v * x * __saturatef(fmaf(v, y, 0.5f))",
        Factor.JOINS,
        instructions=3,
        is_curve=True,
        usual_y=1 / 6,
    ),
    "hard_sigmoid": Step(
        lambda m, v, x, y, _: x * _ramp(v * y, m),
        "x * __saturatef(fmaf(v, y, 0.5f))",
        Factor.JOINS,
        instructions=2,
        is_curve=True,
        usual_y=0.2,
    ),
    "leaky_relu": Step(
        lambda m, v, x, y, _: (m.maximum(v, 0.0) + m.minimum(v, 0.0) * y) * x,
        "v * (v < 0 ? x * y : x)",
        Factor.JOINS,
        instructions=3,
        is_curve=True,
        usual_y=0.1,
    ),
    "prelu": Step(
        lambda m, v, x, y, slope: (m.maximum(v, 0.0) + m.minimum(v, 0.0) * slope) * x,
        "v * (v < 0 ? x * operand : x)",
        Factor.JOINS,
        operand="gain",
        instructions=3,
    ),
    # Its operand is the byte at rint(v) % 256 of the operand "table", less y.
    "lookup": Step(
        lambda _, v, x, y, entry: entry * x,
        "operand * x",
        Factor.JOINS,
        operand="table",
        instructions=6,
    ),
    "bias": Step(lambda _, v, x, y, bias: v + bias, "v + operand", Factor.PASSES, operand="bias"),
    "gain": Step(
        lambda _, v, x, y, gain: v * gain * x, "v * (operand * x)", Factor.JOINS, operand="gain"
    ),
    "residual": Step(
        lambda _, v, x, y, residual: v + residual * x,
        "fmaf(operand, x, v)",
        Factor.PASSES,
        operand="residual",
        instructions=3,
    ),
}
