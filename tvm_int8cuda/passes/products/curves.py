"""Recognizes activations such as SiLU by what they compute, however an exporter spelled them.

A few values suggest a step and its constants. Only a proof accepts it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...graph.ir import Graph, Node
from ...problems.elementwise import ELEMENTWISE
from ...problems.steps import STEPS
from ...support import dims
from ..analysis.normal_form import computes, is_homogeneous
from ..match import FLOAT_TYPES

_OPERATORS = [op for op, entry in ELEMENTWISE.items() if entry.fuses]
_MOST_OPERATORS = 8
_FAR, _NEAR = 1e30, 1e-3
_POINTS = np.array([_FAR, _NEAR, -_NEAR])


def _logit(p: float) -> float:
    return np.log(p / (1 - p))


# A step's x is its value far to the right, over v ** power. Its y follows from what is left of its
# values at _NEAR and at -_NEAR.
_FITS: dict[str, tuple[int, Callable[[float, float], float]]] = {
    "swish": (1, lambda right, _: _logit(right) / _NEAR),
    "sigmoid": (0, lambda right, _: _logit(right) / _NEAR),
    "hard_swish": (1, lambda right, _: (right - 0.5) / _NEAR),
    "hard_sigmoid": (0, lambda right, _: (right - 0.5) / _NEAR),
    "leaky_relu": (1, lambda _, left: left),
}


@dataclass(frozen=True)
class Curve:
    """`end` is the epilogue step `name`, with the scalars x and y, of some tensor."""

    end: Node
    name: str
    x: float
    y: float

    def formula(self, math: SimpleNamespace, v: Any) -> Any:
        return STEPS[self.name].formula(math, v, self.x, self.y, None)


def _functions_of(
    graph: Graph, source: Node, points: np.ndarray = _POINTS
) -> Iterator[tuple[Node, np.ndarray]]:
    """The tensors through which all uses of `source` pass, with their values at the points.

    If those are a column, constants may vary along the source's last axis.
    """
    values, waiting = {source: points}, graph.users(source)

    def is_known(x: Node) -> bool:
        is_row = points.ndim == 2 and x.is_constant and x.shape[-1:] == (x.size,)
        return x in values or x.scalar is not None or is_row

    def is_ready(node: Node) -> bool:
        known = all(map(is_known, node.inputs))
        typed = node.dtype in FLOAT_TYPES or node.op.startswith("less")
        return node.op in _OPERATORS and node.shape == source.shape and known and typed

    while len(values) <= _MOST_OPERATORS and (node := next(filter(is_ready, waiting), None)):
        operands = [
            values[x] if x in values else x.value.ravel().astype(float) for x in node.inputs
        ]
        values[node] = ELEMENTWISE[node.op].numpy(*operands)
        waiting.remove(node)
        if not waiting and node.dtype in FLOAT_TYPES:
            yield node, values[node]
        waiting += [user for user in graph.users(node) if user not in waiting]


def curve_after(graph: Graph, source: Node) -> Curve | None:
    """The activation that is the only use of a float tensor, if it is one of these steps."""
    with np.errstate(all="ignore"):
        for end, values in _functions_of(graph, source) if source.dtype in FLOAT_TYPES else ():
            for name, (power, solve) in _FITS.items():
                shape = values / _POINTS**power
                x = shape[0]
                y = solve(shape[1] / x, shape[2] / x)
                is_plainer = name == "leaky_relu" and (y == 0 or abs(y - 1) < 1e-9)
                if is_plainer or not (np.isfinite([x, y]).all() and x > 0):
                    continue
                curve = Curve(end, name, float(x), float(y))
                if computes(end, source, curve.formula):
                    return curve
    return None


def slopes_after(graph: Graph, source: Node) -> tuple[Node, np.ndarray] | None:
    """The PRelu that is the only use of a float tensor, and its slope for each column."""
    points = np.array([-1.0, 0, 1])[:, None]
    if source.dtype not in FLOAT_TYPES or graph.only_user(source):  # it reads the tensor twice
        return None
    with np.errstate(all="ignore"):
        for end, values in _functions_of(graph, source, points):
            fits = np.isfinite(values).all() and np.allclose(values[1:], points[1:], 1e-6, 0)
            if fits and is_homogeneous(end, source):
                return end, -values[0] * np.ones(dims.largest(source.shape[-1]))
    return None
