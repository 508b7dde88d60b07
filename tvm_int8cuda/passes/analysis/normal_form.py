"""Proves that some operators on one tensor compute a given formula.

The real line is cut wherever a comparison changes its answer. On each piece, both sides become sums
of terms c · xⁿ · f(p(x)), where f is exp, sigmoid or erf and p is a polynomial. Equal terms on every
piece make equal functions. Whatever has no such form is not proved.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ...graph.ir import Node, in_order
from ...problems.elementwise import ELEMENTWISE
from ...problems.steps import NUMPY

Formula = Callable[[SimpleNamespace, Any], Any]  # of a namespace like steps.NUMPY, and of x
_ROUNDING = 1e-6  # of a constant that went through a few operators in fp32
_SWAMPING = 2**12  # an addend this much larger rounds the other, which some models do on purpose
_MOST_PIECES, _HIGHEST_POWER = 64, 4


class _NoFormError(Exception):
    pass


class _CutError(Exception):
    """A comparison changes its answer inside the piece, at the argument."""


class _Term(NamedTuple):
    power: int = 0
    function: str = ""
    argument: tuple[float, ...] = ()  # a polynomial's coefficients, from the constant up


class _Form:
    def __init__(self, terms: Iterable[tuple[_Term, float]]) -> None:
        totals: dict[_Term, float] = defaultdict(float)
        for term, factor in terms:
            totals[term] += factor
        self.terms = {term: factor for term, factor in sorted(totals.items()) if factor}
        if not all(map(math.isfinite, totals.values())):
            raise _NoFormError

    @staticmethod
    def of(value: _Form | float) -> _Form:
        return value if isinstance(value, _Form) else _Form([(_Term(), float(value))])

    @property
    def is_number(self) -> bool:
        return set(self.terms) <= {_Term()}

    def coefficients(self) -> tuple[float, ...]:
        if any(term.function for term in self.terms):
            raise _NoFormError
        degree = max((term.power for term in self.terms), default=0)
        return tuple(self.terms.get(_Term(n), 0.0) for n in range(degree + 1))

    def number(self) -> float:
        if not self.is_number:
            raise _NoFormError
        return self.terms.get(_Term(), 0.0)

    def __add__(self, other: _Form | float) -> _Form:
        other = _Form.of(other)
        if self.terms and other.terms and not (self.is_number and other.is_number):
            small, large = sorted(max(map(abs, x.terms.values())) for x in (self, other))
            if large > small * _SWAMPING:
                raise _NoFormError
        return _Form([*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: _Form | float) -> _Form:
        pairs = [(a, b) for a in self.terms.items() for b in _Form.of(other).terms.items()]
        if any(s.function and t.function for (s, _), (t, _) in pairs):
            raise _NoFormError
        return _Form(
            ((s if s.function else t)._replace(power=s.power + t.power), x * y)
            for (s, x), (t, y) in pairs
        )

    def __truediv__(self, other: _Form | float) -> _Form:
        terms = _Form.of(other).terms
        kinds, factors = [(t.power, t.function) for t in terms], list(terms.values())
        if kinds == [(0, "")]:
            return self * (1 / factors[0])
        if kinds != [(0, ""), (0, "exp")] or factors[0] != factors[1]:
            raise _NoFormError
        exponent = _Form((_Term(n), c) for n, c in enumerate(list(terms)[1].argument))
        return self * (-exponent).through("sigmoid") / factors[0]

    def __rtruediv__(self, other: float) -> _Form:
        return _Form.of(other) / self

    def __neg__(self) -> _Form:
        return self * -1

    def __sub__(self, other: _Form | float) -> _Form:
        return self + -other

    def __pow__(self, other: _Form) -> _Form:
        if (exponent := other.number()) not in range(1, _HIGHEST_POWER + 1):
            raise _NoFormError
        return reduce(operator.mul, [self] * int(exponent))

    __radd__ = __add__
    __rmul__ = __mul__

    def through(self, function: str) -> _Form:
        if self.is_number:
            return _Form.of(ELEMENTWISE[function].numpy(np.float64(self.number())))
        if function == "tanh":
            return 2 * (2 * self).through("sigmoid") - 1
        argument = self.coefficients()
        if function != "exp" and argument[-1] < 0:  # both are symmetric about their value at 0
            return -(-self).through(function) + float(function == "sigmoid")
        return _Form([(_Term(0, function, argument), 1.0)])

    def is_close(self, other: _Form, tolerance: float) -> bool:
        return len(self.terms) == len(other.terms) and all(
            (s.power, s.function, len(s.argument)) == (t.power, t.function, len(t.argument))
            and np.allclose(s.argument, t.argument, tolerance, 0)
            and math.isclose(x, y, rel_tol=_ROUNDING)
            for (s, x), (t, y) in zip(self.terms.items(), other.terms.items(), strict=True)
        )


def _operators(low: float, high: float) -> SimpleNamespace:
    """For x between these two."""

    def sign(form: _Form) -> float:
        if form.is_number:
            return np.sign(form.number())
        start, slope, *higher = form.coefficients()
        if higher:
            raise _NoFormError
        if low < (root := -start / slope) < high:
            raise _CutError(root)
        return np.sign(slope) * (1 if root <= low else -1)

    def maximum(a: _Form, b: _Form | float) -> _Form:
        return a if sign(a - b) > 0 else _Form.of(b)

    functions = ("exp", "sigmoid", "erf", "tanh")
    return SimpleNamespace(
        **{name: operator.methodcaller("through", name) for name in functions},
        add=operator.add,
        subtract=operator.sub,
        multiply=operator.mul,
        divide=operator.truediv,
        negative=operator.neg,
        power=operator.pow,
        cast=lambda a: a,
        maximum=maximum,
        minimum=lambda a, b: -maximum(-a, -b),
        relu=lambda a: maximum(a, 0),
        less=lambda a, b: _Form.of(sign(a - b) < 0),
        less_equal=lambda a, b: _Form.of(sign(a - b) <= 0),
        where=lambda condition, a, b: a if condition.number() else b,
    )


def _form_of(nodes: list[Node], source: Node, x: _Form, operators: SimpleNamespace) -> _Form:
    forms = {source: x}
    for node in nodes:
        keeps_fractions = "float" in node.dtype or node.op.startswith("less")
        if node.scalar is not None:
            forms[node] = _Form.of(node.scalar)
        elif keeps_fractions and hasattr(operators, node.op):
            forms[node] = getattr(operators, node.op)(*(forms[each] for each in node.inputs))
        else:
            raise _NoFormError
    return forms[nodes[-1]]


def _agree(nodes: list[Node], source: Node, formula: Formula, piece: Any, tolerance: float) -> bool:
    low, high = piece
    operators = _operators(low, high)
    if not math.isclose(low, high, rel_tol=_ROUNDING):
        x = _Form([(_Term(1), 1.0)])
        return _form_of(nodes, source, x, operators).is_close(formula(operators, x), tolerance)
    # A cut itself, or the sliver between two that differ only by a constant's rounding.
    at = (low + high) / 2
    wanted, *around = formula(NUMPY, at * np.array([1, 2, -2]))
    found = _form_of(nodes, source, _Form.of(at), operators).number()
    return abs(found - wanted) <= tolerance * np.abs([wanted, *around]).max()


def computes(end: Node, source: Node, formula: Formula, tolerance: float = _ROUNDING) -> bool:
    """Whether `end` is that formula of `source`, for every value of it.

    `tolerance` is how far, as a share, the constants inside a function may be from the formula's.
    """
    nodes = in_order([end], skip=lambda node: node is source)
    pieces = [(-math.inf, math.inf)]
    for low, high in pieces:
        try:
            with np.errstate(all="ignore"):
                if not _agree(nodes, source, formula, (low, high), tolerance):
                    return False
        except _CutError as cut:
            (at,) = cut.args
            pieces += [(low, at), (at, at), (at, high)]
        except _NoFormError:
            return False
        if len(pieces) > _MOST_PIECES:
            return False
    return True


def is_homogeneous(end: Node, source: Node) -> bool:
    """Whether f(c·x) = c·f(x) for every c > 0, so that its values at -1, 0 and 1 tell all of it."""
    every = frozenset(range(-_HIGHEST_POWER, _HIGHEST_POWER + 1))
    degrees = {source: frozenset([1])}  # the n for which f(c·x) = cⁿ·f(x)
    for node in in_order([end], skip=lambda node: node is source):
        x = [degrees[each] for each in node.inputs]
        if node.is_constant:
            found = {0} if node.value.any() else set(every)
        elif node.op in ("multiply", "divide"):
            found = {a + (b if node.op == "multiply" else -b) for a in x[0] for b in x[1]}
        elif node.op in ("add", "subtract", "maximum", "minimum", "negative", "relu", "cast"):
            found = set(every.intersection(*x))
        elif node.op in ("less", "less_equal"):
            found = {0} if x[0] & x[1] else set()
        elif node.op == "where":
            found = set(x[1] & x[2]) if 0 in x[0] else set()
        else:
            found = set()
        degrees[node] = every & found
    return 1 in degrees[end]
