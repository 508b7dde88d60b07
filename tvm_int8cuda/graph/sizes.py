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


def smaller(a: Dim, b: Dim) -> Dim | None:
    return a if decide_less(a, b + 1) else b if decide_less(b, a + 1) else None


def larger(a: Dim, b: Dim) -> Dim | None:
    least = smaller(-a, -b)
    return None if least is None else -least


_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "abs": lambda a: larger(a, -a),
    "divide": lambda a, b: (
        int(a / b) if isinstance(a, int) and isinstance(b, int) and b else dims.divide(a, b)
    ),
    "equal": _equal,
    "less": decide_less,
    "less_equal": lambda a, b: decide_less(a, b + 1),
    "minimum": smaller,
    "maximum": larger,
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
    if node.op not in _RULES:
        return None
    rule = np.frompyfunc(_RULES[node.op], len(arrays), 1)
    result = np.asarray(rule(*(array.astype(object) for array in arrays)), object)
    return None if any(entry is None for entry in result.flat) else result
