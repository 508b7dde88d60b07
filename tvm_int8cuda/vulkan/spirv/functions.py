"""C's functions of floats. Vulkan lacks some, and leaves others inexact or partly undefined."""

import functools
import math
from collections.abc import Callable

from .assembler import Assembler
from .codes import Decoration

F32 = "float32"
_OF_ANY_WIDTH = {
    "nearbyint": "RoundEven", "round": "RoundEven", "trunc": "Trunc", "fabs": "FAbs",
    "floor": "Floor", "ceil": "Ceil", "sqrt": "Sqrt", "fmod": "FRem",
}  # fmt: skip
_PLAIN = "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "exp", "log", "exp2", "log2"


def divide(asm: Assembler, x: int, y: int) -> int:
    """In float32. Vulkan's may be 2.5 units off, which would round a quantizer's ties wrongly."""
    rough = asm.op("FDiv", F32, x, y)
    rest = asm.op("Fma", F32, asm.op("FNegate", F32, rough), y, x)
    refined = asm.op("FAdd", F32, rough, asm.op("FDiv", F32, rest, y))
    for step in (rest, refined):
        asm.decorate(step, Decoration.NO_CONTRACTION)
    size = asm.op("FAbs", F32, refined)
    is_finite = asm.op("FOrdLessThan", "bool", size, asm.const(math.inf, F32))
    return asm.op("Select", F32, is_finite, refined, rough)


def _erf(asm: Assembler, x: int) -> int:
    """Abramowitz and Stegun 7.1.26: within 1.5e-7, before rounding."""
    one, size = asm.const(1, F32), asm.op("FAbs", F32, x)
    t = asm.op("FDiv", F32, one, asm.op("Fma", F32, size, asm.const(0.3275911, F32), one))
    series = asm.const(1.061405429, F32)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592, 0):
        series = asm.op("Fma", F32, series, t, asm.const(coefficient, F32))
    bell = asm.op("Exp", F32, asm.op("FNegate", F32, asm.op("FMul", F32, x, x)))
    rise = asm.op("FSub", F32, one, asm.op("FMul", F32, series, bell))
    return asm.op("FMul", F32, rise, asm.op("FSign", F32, x))


def _tanh(asm: Assembler, x: int) -> int:
    """Drivers build it from exp, which overflows."""
    is_flat = asm.op("FOrdGreaterThan", "bool", asm.op("FAbs", F32, x), asm.const(9, F32))
    return asm.op("Select", F32, is_flat, asm.op("FSign", F32, x), asm.op("Tanh", F32, x))


def _pow(asm: Assembler, x: int, y: int) -> int:
    """Vulkan's is undefined unless x is positive."""
    zero, half, one, nan = (asm.const(value, F32) for value in (0, 0.5, 1, math.nan))
    select = functools.partial(asm.op, "Select", F32)

    def is_whole(value: int) -> int:
        return asm.op("FOrdEqual", "bool", value, asm.op("Trunc", F32, value))

    size = asm.op("Exp2", F32, asm.op("FMul", F32, y, asm.op("Log2", F32, asm.op("FAbs", F32, x))))
    at_zero = select(asm.op("FOrdLessThan", "bool", y, zero), asm.const(math.inf, F32), zero)
    size = select(asm.op("FOrdEqual", "bool", x, zero), at_zero, size)
    signed = select(is_whole(asm.op("FMul", F32, y, half)), size, asm.op("FNegate", F32, size))
    power = select(asm.op("FOrdLessThan", "bool", x, zero), select(is_whole(y), signed, nan), size)
    return select(asm.op("FOrdEqual", "bool", y, zero), one, power)


_WRITTEN_OUT: dict[str, Callable[..., int]] = {"erf": _erf, "tanh": _tanh, "pow": _pow}
NAMES = {*_OF_ANY_WIDTH, *_PLAIN, *_WRITTEN_OUT}


def call(asm: Assembler, name: str, dtype: str, *operands: int) -> int:
    if name in _OF_ANY_WIDTH:
        return asm.op(_OF_ANY_WIDTH[name], dtype, *operands)
    if dtype == "float64":
        raise NotImplementedError(f"{name} of float64")
    singles = [asm.cast(x, dtype, F32) for x in operands]
    if name in _WRITTEN_OUT:
        return asm.cast(_WRITTEN_OUT[name](asm, *singles), F32, dtype)
    return asm.cast(asm.op(name.capitalize(), F32, *singles), F32, dtype)
