"""The elementwise operators and the reductions. An entry is all that there is to know about one."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .steps import NUMPY, gelu, gelu_tanh

Interval = tuple[float, float]


@dataclass(frozen=True)
class Elementwise:
    """An operator whose operands broadcast."""

    numpy: Callable[..., Any]
    cuda: str | None = None  # of x, y and z; scalars.cuh has the functions that CUDA lacks
    onnx: str | None = None  # the ONNX operator, without attributes, that means the same
    _: KW_ONLY
    limits: Interval = (-np.inf, np.inf)  # of any result
    turns: tuple[float, ...] | None = None  # if known: it is monotonic between these operand values
    lacking_in: tuple[str, ...] = ()  # "relax", "relay": there `write_out` stands in for it
    formula: Callable[..., Any] | None = None  # for `write_out`, if TVM lacks what `numpy` calls
    uses: int = 1  # how often TVM's expression for it may hold each operand
    commutes: bool = False
    neutral: float | None = None  # the operand that leaves the other one as it is
    predicate: bool = False  # it gives bools
    fuses: bool = False  # it may be part of an activation that an epilogue step computes
    costly: bool = False  # so it is stored, rather than computed again for each reader
    exact: bool = False  # in fp16 it needs no rounding of its own
    jumps: bool = False  # so a small change of a float operand may make a large one

    def bounds(self, *operands: Interval) -> Interval:
        """Of its results other than NaN, for floats within these intervals, apart from rounding."""
        if self.turns is None:
            return self.limits
        points = ([a, b, *(x for x in self.turns if a <= x <= b)] for a, b in operands)
        with np.errstate(all="ignore"):
            values = self.numpy(*np.meshgrid(*(np.array(each, "float64") for each in points)))
        return self.limits if np.isnan(values).any() else (values.min(), values.max())

    def write_out(self, library: Any, constant: Callable[[float], Any], *operands: Any) -> Any:
        """Its NumPy formula, as calls of the functions of the same names in one of TVM's modules."""

        class Traced(np.lib.mixins.NDArrayOperatorsMixin):
            def __init__(self, value: Any) -> None:
                self.value = value

            def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **_: Any) -> Any:
                function = getattr(library, ufunc.__name__.replace("absolute", "abs"))
                values = (x.value if isinstance(x, Traced) else constant(x) for x in args)
                return Traced(function(*values))

        return (self.formula or self.numpy)(*map(Traced, operands)).value


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _quantize(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    limits, rounded = np.iinfo(zero.dtype), np.rint(x / scale).astype("float64")
    return np.clip(np.nan_to_num(rounded) + zero, limits.min, limits.max)


def _dequantize(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    return (x.astype("int32") - zero.astype("int32")).astype("float32") * scale.astype("float32")


def _predicate(*spellings: Any, **traits: Any) -> Elementwise:
    return Elementwise(*spellings, limits=(0, 1), predicate=True, **traits)


def _monotonic(*spellings: Any, **traits: Any) -> Elementwise:
    """In each operand, while the others are held."""
    return Elementwise(*spellings, turns=(), **traits)


_UNIT, _POSITIVE = (-1, 1), (0, np.inf)
_BOTH = "relax", "relay"
ELEMENTWISE = {
    "equal": _predicate(np.equal, "x == y", "Equal", commutes=True, jumps=True),
    "less": _predicate(np.less, "x < y", "Less", fuses=True),
    "less_equal": _predicate(np.less_equal, "x <= y", "LessOrEqual", fuses=True),
    "logical_and": _predicate(np.logical_and, "x && y", "And", commutes=True, neutral=True),
    "logical_or": _predicate(np.logical_or, "x || y", "Or", commutes=True, neutral=False),
    "logical_not": _predicate(np.logical_not, "!x", "Not"),
    "isnan": _predicate(np.isnan, "x != x", "IsNaN", uses=2),
    "add": _monotonic(np.add, "x + y", "Add", commutes=True, neutral=0, fuses=True),
    "subtract": _monotonic(np.subtract, "x - y", "Sub", fuses=True),
    "multiply": _monotonic(np.multiply, "multiply(x, y)", "Mul", commutes=True, neutral=1, fuses=True),
    "divide": Elementwise(_divide, "x / y", "Div", turns=(-0.0, 0.0), fuses=True, costly=True),
    "floor_mod": Elementwise(np.mod, "floor_mod(x, y)", costly=True, jumps=True),  # of integers
    "mod": Elementwise(np.fmod),
    "power": Elementwise(np.power, "powf(x, y)", costly=True),
    "maximum": _monotonic(np.maximum, "Max::apply(x, y)", commutes=True, fuses=True, exact=True),
    "minimum": _monotonic(np.minimum, "Min::apply(x, y)", commutes=True, fuses=True, exact=True),
    "where": Elementwise(np.where, "x ? y : z", "Where", turns=(0,), fuses=True, exact=True),
    "negative": _monotonic(np.negative, "-x", "Neg", fuses=True, exact=True),
    "abs": Elementwise(np.abs, "abs(x)", "Abs", limits=_POSITIVE, turns=(0,), uses=3, exact=True),
    "sign": _monotonic(np.sign, "x > 0 ? 1 : x < 0 ? -1 : x", limits=_UNIT, uses=2),
    "floor": _monotonic(np.floor, "floorf(x)", "Floor", jumps=True),
    "ceil": _monotonic(np.ceil, "ceilf(x)", "Ceil", jumps=True),
    "round": _monotonic(np.rint, "rintf(x)", "Round", uses=5, jumps=True),
    "sqrt": _monotonic(np.sqrt, "sqrtf(x)", "Sqrt", limits=_POSITIVE, costly=True),
    "exp": _monotonic(np.exp, "__expf(x)", "Exp", limits=_POSITIVE, fuses=True, costly=True),
    "log": _monotonic(np.log, "logf(x)", "Log", costly=True),
    "sin": Elementwise(np.sin, "sinf(x)", "Sin", limits=_UNIT, costly=True),
    "cos": Elementwise(np.cos, "cosf(x)", "Cos", limits=_UNIT, costly=True),
    "tanh": _monotonic(np.tanh, "tanhf(x)", "Tanh", limits=_UNIT, fuses=True, costly=True),
    "erf": _monotonic(NUMPY.erf, "erff(x)", "Erf", limits=_UNIT, costly=True),
    "relu": _monotonic(
        lambda x: np.maximum(x, 0), "Max::apply(x, decltype(x){})", "Relu",
        limits=_POSITIVE, fuses=True, exact=True,
    ),
    "sigmoid": _monotonic(
        lambda x: 1 / (1 + np.exp(-x)), "__fdividef(1.0f, 1.0f + __expf(-x))", "Sigmoid",
        limits=(0, 1), fuses=True, costly=True,
    ),
    "gelu": Elementwise(
        gelu, "0.5f * x * (1.0f + erff(x * 0.70710678f))",
        limits=(-0.17, np.inf), turns=(-0.75179152,), lacking_in=("relay",), uses=2, costly=True,
    ),
    "gelu_tanh": Elementwise(
        gelu_tanh, "0.5f * x * (1.0f + tanhf(x * fmaf(0.035677408f, x * x, 0.79788456f)))",
        limits=(-0.171, np.inf), turns=(-0.75246142,), lacking_in=("relay",), uses=5, costly=True,
    ),
    "tan": Elementwise(np.tan, "tanf(x)", "Tan", costly=True),
    "asin": _monotonic(np.arcsin, "asinf(x)", "Asin", costly=True),
    "acos": _monotonic(np.arccos, "acosf(x)", "Acos", costly=True),
    "atan": _monotonic(np.arctan, "atanf(x)", "Atan", costly=True),
    "sinh": _monotonic(np.sinh, "sinhf(x)", "Sinh", costly=True),
    "cosh": Elementwise(np.cosh, "coshf(x)", "Cosh", limits=(1, np.inf), turns=(0,), costly=True),
    "asinh": _monotonic(np.arcsinh, "asinhf(x)", "Asinh", costly=True),
    "acosh": _monotonic(np.arccosh, "acoshf(x)", "Acosh", limits=_POSITIVE, costly=True),
    "atanh": _monotonic(np.arctanh, "atanhf(x)", "Atanh", costly=True),
    "expm1": _monotonic(
        np.expm1, "expm1f(x)", "Expm1", limits=(-1, np.inf), lacking_in=_BOTH, uses=2, costly=True,
        formula=lambda x: np.tanh(x * 0.5) * (np.exp(x) + 1.0),
    ),
    "log1p": _monotonic(
        np.log1p, "log1pf(x)", "Log1p", lacking_in=_BOTH, costly=True,
        formula=lambda x: np.log(x + 1.0),
    ),
    "softplus": _monotonic(
        lambda x: np.logaddexp(x, 0), "fmaxf(x, 0.0f) + log1pf(__expf(-fabsf(x)))", "Softplus",
        limits=_POSITIVE, lacking_in=_BOTH, uses=4, costly=True,
        formula=lambda x: np.maximum(x, 0.0) + np.log(np.exp(-np.abs(x)) + 1.0),
    ),
    "bitwise_and": Elementwise(np.bitwise_and, "x & y", "BitwiseAnd", commutes=True),
    "bitwise_or": Elementwise(np.bitwise_or, "x | y", "BitwiseOr", commutes=True),
    "bitwise_xor": Elementwise(np.bitwise_xor, "x ^ y", "BitwiseXor", commutes=True),
    "cast": Elementwise(lambda x: x, "x", fuses=True, exact=True),
    # A Program has these two as several lines: see passes/fallback/lowering/lower.py.
    "quantize": Elementwise(_quantize, costly=True),
    "dequantize": Elementwise(_dequantize),
}  # fmt: skip
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": lambda x, axes, **how: np.mean(x, axes, **how) if x.size else np.sum(x, axes, **how),
    "max": lambda x, axes, **how: np.max(x, axes, initial=extremes(x.dtype.name)[0], **how),
    "min": lambda x, axes, **how: np.min(x, axes, initial=extremes(x.dtype.name)[1], **how),
}


def extremes(dtype: str) -> tuple[Any, Any]:
    """The maximum and the minimum of no values."""
    if "int" in dtype:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == "bool" else (-np.inf, np.inf)
