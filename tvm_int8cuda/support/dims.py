"""Dimensions: plain integers, or polynomials in sizes that are known only at run time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, order=True)
class Symbol:
    """A size from 1 to `limit`. It has a number, so that no name from a model reaches code."""

    index: int
    limit: int

    def __str__(self) -> str:
        return f"d{self.index}"


Monomial = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """Never a constant: arithmetic gives those as int. So `==` means "always equal"."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms, *_terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        return _collect((a + b, x * y) for a, x in self.terms for b, y in _terms(other))

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return spell(self, str)


Dim = int | Polynomial
Shape = tuple[Dim, ...]


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), int(dim)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        totals[tuple(sorted(monomial))] += factor
    kept = tuple(sorted(item for item in totals.items() if item[1]))
    return Polynomial(kept) if any(monomial for monomial, _ in kept) else totals[()]


def variable(symbol: Symbol) -> Polynomial:
    return Polynomial((((symbol,), 1),))


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is exact for every value of the symbols."""
    if divisor != 0 and dividend in (0, divisor):
        return int(dividend != 0)
    (by_symbols, by_factor), *rest = _terms(divisor)
    if rest or by_factor == 0:
        return None
    quotient = []
    for monomial, factor in _terms(dividend):
        if factor % by_factor or Counter(by_symbols) - Counter(monomial):
            return None
        left = Counter(monomial) - Counter(by_symbols)
        quotient.append((tuple(left.elements()), factor // by_factor))
    return _collect(quotient)


def symbols(dims: Iterable[Dim]) -> list[Symbol]:
    return sorted({symbol for dim in dims for monomial, _ in _terms(dim) for symbol in monomial})


def substitute(dim: Dim, values: Mapping[Symbol, Any]) -> Any:
    """Works for any values with + and *, TVM's expressions among them."""
    parts = [math.prod((values[s] for s in monomial), start=k) for monomial, k in _terms(dim)]
    return sum(parts[1:], start=parts[0])


def bounds(dim: Dim) -> tuple[int, int]:
    """A range that holds every value; the tightest one if all terms grow together."""
    ends = [(k, k * math.prod(s.limit for s in monomial)) for monomial, k in _terms(dim)]
    return sum(map(min, ends)), sum(map(max, ends))


def largest(dim: Dim) -> int:
    return bounds(dim)[1]


def spell(dim: Dim, name: Callable[[Symbol], str]) -> str:
    """As an expression that is valid in both C and Python."""
    return " + ".join(
        "*".join(([str(k)] if k != 1 or not monomial else []) + [name(s) for s in monomial])
        for monomial, k in _terms(dim)
    )
