"""Folding arithmetic on shapes whose entries depend on symbols."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..support import dims
from ..support.dims import Dim
from .ir import Node
from .reference import compute


def decide_less(a: Dim, b: Dim) -> bool | None:
    """Whether a < b, if that is the same for all values of the symbols."""
    low, high = dims.bounds(a - b)
    return True if high < 0 else False if low >= 0 else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if decide_less(a, b) or decide_less(b, a) else None


def _divide(a: Dim, b: Dim) -> Dim | None:
    """Towards zero."""
    if (exact := dims.divide(a, b)) is not None or not isinstance(b, int) or b == 0:
        return exact
    return (dims.quotient(a, abs(b)) - dims.quotient(-a, abs(b))) * (1 if b > 0 else -1)


def _floor_mod(a: Dim, b: Dim) -> Dim | None:
    if not isinstance(b, int) or b <= 0:
        return None
    return a - b * (dims.quotient(a, b) - dims.quotient(b - 1 - a, b))


_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "abs": lambda a: dims.maximum(a, -a),
    "relu": dims.quotient,
    "divide": _divide,
    "floor_mod": _floor_mod,
    "equal": _equal,
    "less": decide_less,
    "less_equal": lambda a, b: decide_less(a, b + 1),
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
}


def fold_sizes(node: Node) -> np.ndarray | None:
    """The value of a node whose inputs are constants or sizes; None if only the run can tell."""
    arrays = [each.value for each in node.inputs]
    if node.dtype not in ("int32", "int64") and (node.dtype != "bool" or node.op == "cast"):
        return None
    if node.op in ("reshape", "transpose", "concat", "slice", "broadcast"):
        return compute(node, arrays)
    if node.op == "take":
        return compute(node, arrays) if node.inputs[1].is_constant else None
    if node.op == "sum" and arrays[0].size:
        return compute(node, arrays)
    if node.op not in _RULES:
        return None
    rule = np.frompyfunc(_RULES[node.op], len(arrays), 1)
    result = np.asarray(rule(*(array.astype(object) for array in arrays)), object)
    return None if any(entry is None for entry in result.flat) else result
