"""Dimensions: plain integers, or polynomials in sizes that are known only at run time."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_TRIED = 2**20  # combinations of the symbols' values, to find exact bounds


@dataclass(frozen=True, order=True)
class Symbol:
    """A size from `least` to `limit`. It has a number, so that no name from a model reaches code.

    In a monomial it stands for the size over `multiple`, which keeps a halved image a polynomial.
    """

    index: int
    limit: int
    least: int = 1
    multiple: int = 1  # it divides the size, `least` and `limit`

    @property
    def values(self) -> range:
        return range(self.least, self.limit + 1, self.multiple)

    def __str__(self) -> str:
        return f"d{self.index}"


@dataclass(frozen=True)
class Quotient:
    """max(dividend, 0) // divisor: the length of a slice. `quotient` makes them."""

    dividend: Polynomial
    divisor: int


Factor = Symbol | Quotient
Monomial = tuple[Factor, ...]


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


def _order(factor: Factor) -> tuple[int, int, str]:
    if isinstance(factor, Symbol):
        return 0, factor.index, str(factor.limit)
    return 1, factor.divisor, repr(factor.dividend)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        totals[tuple(sorted(monomial, key=_order))] += factor
    kept = sorted((item for item in totals.items() if item[1]), key=lambda t: [*map(_order, t[0])])
    return Polynomial(tuple(kept)) if any(monomial for monomial, _ in kept) else totals[()]


def _leading(dim: Dim) -> tuple[Monomial, int]:
    return max(_terms(dim), key=lambda term: (len(term[0]), [*map(_order, term[0])]))


def variable(symbol: Symbol) -> Polynomial:
    return Polynomial((((symbol,), symbol.multiple),))


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is exact for every value of the symbols."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):  # config searches ask this often
        return None if dividend % divisor else dividend // divisor
    by, by_factor = _leading(divisor)
    result: Dim = 0
    while dividend != 0:
        monomial, factor = _leading(dividend)
        if factor % by_factor or Counter(by) - Counter(monomial):
            return None
        left = Counter(monomial) - Counter(by)
        part = _collect([(tuple(left.elements()), factor // by_factor)])
        result, dividend = result + part, dividend - part * divisor
    return result


def quotient(dividend: Dim, divisor: int = 1) -> Dim:
    """max(dividend, 0) // divisor, in one form where it can be, so that equal lengths are `==`."""
    low, high = bounds(dividend)
    if max(low, 0) // divisor == max(high, 0) // divisor:
        return max(high, 0) // divisor
    assert isinstance(dividend, Polynomial)
    if low >= 0 and (exact := divide(dividend, divisor)) is not None:
        return exact
    constant = dict(_terms(dividend)).get((), 0)
    if divisor > 1 and (exact := divide(dividend - constant, divisor)) is not None:
        return quotient(exact + constant // divisor)
    monomial, factor = _leading(dividend)
    if divisor == 1 and factor < 0:
        return dividend + quotient(-dividend)
    inner, rest = monomial[0], dividend - Polynomial(((monomial[:1], 1),))
    if isinstance(inner, Quotient) and isinstance(rest, int) and rest < divisor:
        return quotient(inner.dividend + rest * inner.divisor, inner.divisor * divisor)
    return Polynomial((((Quotient(dividend, divisor),), 1),))


def maximum(a: Dim, b: Dim) -> Dim:
    return b + quotient(a - b)


def minimum(a: Dim, b: Dim) -> Dim:
    return a - quotient(a - b)


def _factors(dim: Dim) -> list[Factor]:
    return [factor for monomial, _ in _terms(dim) for factor in monomial]


def period(dim: Dim) -> int:
    """The number of a symbol's steps after which the dimension's roundings repeat."""
    quotients = (factor for factor in _factors(dim) if isinstance(factor, Quotient))
    return math.lcm(*(factor.divisor * period(factor.dividend) for factor in quotients))


def symbols(dims: Iterable[Dim]) -> list[Symbol]:
    found: set[Symbol] = set()
    for factor in {factor for dim in dims for factor in _factors(dim)}:
        found.update([factor] if isinstance(factor, Symbol) else symbols([factor.dividend]))
    return sorted(found)


def substitute(
    dim: Dim, values: Mapping[Symbol, Any], larger: Callable[[Any, int], Any] = max
) -> Any:
    """Works for any values with +, * and //, such as TVM's expressions. `larger` is their max."""

    def value(factor: Factor) -> Any:
        if isinstance(factor, Symbol):
            return values[factor] if factor.multiple == 1 else values[factor] // factor.multiple
        return larger(substitute(factor.dividend, values, larger), 0) // factor.divisor

    # TVM learns a symbol's value only from a dimension that is nothing else.
    if whole := next(
        (s for s in _factors(dim) if isinstance(s, Symbol) and dim == variable(s)), None
    ):
        return values[whole]
    parts = [math.prod(map(value, monomial), start=k) for monomial, k in _terms(dim)]
    return sum(parts[1:], start=parts[0])


def _factor_bounds(factor: Factor) -> tuple[int, int]:
    if isinstance(factor, Symbol):
        return factor.least // factor.multiple, factor.limit // factor.multiple
    low, high = bounds(factor.dividend)
    return max(low, 0) // factor.divisor, max(high, 0) // factor.divisor


@functools.lru_cache(4096)
def bounds(dim: Dim) -> tuple[int, int]:
    """A range that holds every value; the tightest one unless the symbols' limits are huge."""
    ends = [
        [k * math.prod(_factor_bounds(factor)[end] for factor in monomial) for end in (0, 1)]
        for monomial, k in _terms(dim)
    ]
    low, high = sum(map(min, ends)), sum(map(max, ends))
    has_mixed_signs = len({k > 0 for monomial, k in _terms(dim) if monomial}) > 1
    free = symbols([dim]) if has_mixed_signs and max(-low, high) < 2**62 else []
    if not free or math.prod(len(symbol.values) for symbol in free) > _MOST_TRIED:
        return low, high
    grid = np.ix_(*(np.array(symbol.values) for symbol in free))
    values = substitute(dim, dict(zip(free, grid, strict=True)), np.maximum)
    return int(values.min()), int(values.max())


def largest(dim: Dim) -> int:
    return bounds(dim)[1]


def may_be_zero(dim: Dim) -> bool:
    return bounds(dim)[0] <= 0


def spell(dim: Dim, name: Callable[[Symbol], str], quotient: str = "(max({}, 0) // {})") -> str:
    """As an expression in Python, or in C given its spelling of a quotient."""

    def word(factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return quotient.format(name(factor), factor.multiple)
        return quotient.format(spell(factor.dividend, name, quotient), factor.divisor)

    def term(monomial: Monomial, k: int) -> str:
        words = []
        for factor in monomial:
            if isinstance(factor, Symbol) and k % factor.multiple == 0:
                k //= factor.multiple
                words.append(name(factor))
            else:
                words.append(word(factor))
        return "*".join(words if k == 1 and words else [str(k), *words])

    return " + ".join(term(monomial, k) for monomial, k in _terms(dim))
