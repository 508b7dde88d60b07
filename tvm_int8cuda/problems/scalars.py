"""What the elementwise operators and the reductions compute, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .steps import NUMPY, gelu, gelu_tanh


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _quantize(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    limits, steps = np.iinfo(zero.dtype), np.rint(x / scale).astype("float64")
    return np.clip(np.nan_to_num(steps) + zero, limits.min, limits.max)


def _dequantize(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    return (x.astype("int32") - zero.astype("int32")).astype("float32") * scale.astype("float32")


PREDICATES: dict[str, Callable[..., Any]] = {
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_not": np.logical_not,
    "isnan": np.isnan,
}
# These all broadcast their operands.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **PREDICATES,
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "power", "maximum")},
    **{name: getattr(np, name) for name in ("minimum", "where", "negative", "abs", "sqrt", "exp")},
    **{name: getattr(np, name) for name in ("log", "tanh", "sin", "cos", "floor", "ceil", "sign")},
    "divide": _divide,  # integers round towards zero
    "floor_mod": np.mod,  # of integers
    "mod": np.fmod,
    "round": np.rint,
    "erf": NUMPY.erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "cast": lambda x: x,
    "quantize": _quantize,
    "dequantize": _dequantize,
}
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
