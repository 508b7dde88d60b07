"""Sizes that depend on values, such as the number of boxes that suppression keeps.

While a model is read, such a count is a symbol, so converters need know nothing of it. The importer
then gives each tensor room for the count's bound, and leaves the count itself on the GPU.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..support import dims
from ..support.dims import Dim, Polynomial, Quotient, Symbol
from . import ops
from .ir import Node

_FIRST_INDEX = 1000  # after the inputs' symbols


class Count(NamedTuple):
    value: Node  # an int64 scalar
    bound: Dim


class _Arithmetic(NamedTuple):
    count: Callable[[Count], Any]
    plain: Callable[[Dim], Any]
    add: Callable[[Any, Any], Any]
    multiply: Callable[[Any, Any], Any]
    quotient: Callable[[Any, int], Any]


def _only_grows(dim: Dim) -> bool:
    """By its form alone."""
    return isinstance(dim, int) or all(
        k > 0 and all(isinstance(f, Symbol) or _only_grows(f.dividend) for f in monomial)
        for monomial, k in dim.terms
        if monomial
    )


class Counts:
    def __init__(self) -> None:
        self.found: dict[Symbol, Count] = {}
        self._by_source: dict[Node, Symbol] = {}

    def size(self, source: Node, value: Node, bound: Dim) -> Dim:
        """Counts of one source are one size, as in `boxes[mask]` and `scores[mask]`."""
        if value.scalar is not None:
            return value.scalar
        new = Symbol(_FIRST_INDEX + len(self.found), dims.largest(self.padded(bound)), least=0)
        symbol = self._by_source.setdefault(source, new)
        self.found.setdefault(symbol, Count(ops.cast(value, "int64"), bound))
        return dims.variable(symbol)

    def among(self, sizes: Iterable[Dim]) -> list[Symbol]:
        return [symbol for symbol in dims.symbols(sizes) if symbol in self.found]

    def padded(self, dim: Dim) -> Dim:
        """The size when every count is at its bound."""
        of_sizes = _Arithmetic(
            lambda count: self.padded(count.bound),
            lambda size: size,
            lambda a, b: a + b,
            lambda a, b: a * b,
            dims.quotient,
        )
        return self._evaluated(dim, of_sizes)

    def computed(self, dim: Dim, value_of: Callable[[Node], Node]) -> Node:
        """The size as an int64 scalar. `value_of` gives what now stands for a count's node."""
        of_nodes = _Arithmetic(
            lambda count: value_of(count.value),
            ops.sizes,
            ops.add,
            ops.multiply,
            lambda size, by: ops.divide(ops.elementwise("maximum", size, 0), by),
        )
        return self._evaluated(dim, of_nodes)

    def _evaluated(self, dim: Dim, how: _Arithmetic) -> Any:
        def value(factor: Symbol | Quotient) -> Any:
            if not self.among([alone := Polynomial((((factor,), 1),))]):
                return how.plain(alone)
            if isinstance(factor, Symbol):
                return how.count(self.found[factor])
            return how.quotient(self._evaluated(factor.dividend, how), factor.divisor)

        if isinstance(dim, int) or not self.among([dim]):
            return how.plain(dim)
        terms = (functools.reduce(how.multiply, map(value, m), how.plain(k)) for m, k in dim.terms)
        return functools.reduce(how.add, terms)

    def fits_padding(self, dim: Dim) -> bool:
        """Whether it never shrinks as a count grows, with the other sizes at either end."""
        for symbol in () if _only_grows(dim) else self.among([dim]):
            for end in (0, -1):
                values: dict[Symbol, Any] = {each: each.values[end] for each in dims.symbols([dim])}
                values[symbol] = np.arange(symbol.limit + 1)
                if (np.diff(dims.substitute(dim, values, np.maximum)) < 0).any():
                    return False
        return True
