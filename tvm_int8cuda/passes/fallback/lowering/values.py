"""Scalar values and indices over a grid whose axes are split as reshapes demand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ....graph.sizes import decide_less
from ....support import dims
from ....support.dims import Dim


@dataclass(eq=False)
class Variable:
    """A whole number below `extent`: an axis of the grid, unless it has a `meaning`."""

    extent: Dim
    meaning: Index | Value | None = None
    parts: Index | None = None  # an axis that has been split


@dataclass(frozen=True)
class Index:
    offset: Dim = 0
    terms: tuple[tuple[Variable, Dim], ...] = ()

    @staticmethod
    def of(variable: Variable) -> Index:
        return Index() if variable.extent == 1 else Index(0, ((variable, 1),))

    def __add__(self, other: Index | Dim) -> Index:
        other = other if isinstance(other, Index) else Index(other)
        strides = dict(self.terms)
        for variable, stride in other.terms:
            strides[variable] = strides.get(variable, 0) + stride
        return Index(self.offset + other.offset, tuple(t for t in strides.items() if t[1] != 0))

    def __mul__(self, factor: Dim) -> Index:
        terms = tuple((variable, stride * factor) for variable, stride in self.terms)
        return Index(self.offset * factor, terms if factor != 0 else ())

    def current(self, resolved: bool = False) -> Index:
        """With split axes as their parts; if `resolved`, with no variable that names an index."""
        total = Index(self.offset)
        for variable, stride in self.terms:
            named = variable.meaning if resolved and isinstance(variable.meaning, Index) else None
            inner = variable.parts or named
            total += (inner.current(resolved) if inner else Index.of(variable)) * stride
        return total

    def is_below(self, limit: Dim) -> bool:
        """Whether it always lies in [0, limit)."""
        low = high = self.offset
        for variable, stride in self.terms:
            reach = stride * (variable.extent - 1)
            low, high = (low + reach, high) if decide_less(stride, 0) else (low, high + reach)
        return bool(decide_less(-1, low) and decide_less(high, limit))

    def counted_axes(self, size: Dim) -> list[Variable] | None:
        """Its axes, outermost first, if it takes each value below `size` exactly once."""
        whole = self.current(resolved=True)
        by_stride = {stride: variable for variable, stride in whole.terms if not variable.meaning}
        axes: list[Variable] = []
        while axis := by_stride.pop(extent_of(axes), None):
            axes.insert(0, axis)
        is_dense = whole.offset == 0 and len(axes) == len(whole.terms) and extent_of(axes) == size
        return axes if is_dense else None

    @property
    def axes(self) -> set[Variable]:
        """Those that it changes along."""
        found: set[Variable] = set()
        for variable, _ in self.current(resolved=True).terms:
            found |= variable.meaning.axes if variable.meaning else {variable}
        return found


@dataclass(eq=False)
class Value:
    """A Line, before the grid is final. `source` tells operands, and scalars, apart."""

    op: str
    dtype: str
    args: tuple[Value, ...] = ()
    at: Index | None = None
    number: Dim = 0
    guard: Value | None = None
    source: object = None
    _axes: set[Variable] = field(init=False)

    def __post_init__(self) -> None:
        self._axes = set().union(*(x.axes for x in (*self.args, self.at, self.guard) if x))

    @property
    def axes(self) -> set[Variable]:
        return Index(0, tuple((axis, 1) for axis in self._axes)).axes

    @axes.setter
    def axes(self, axes: set[Variable]) -> None:
        self._axes = axes


def extent_of(axes: Iterable[Variable]) -> Dim:
    return dims.product(axis.extent for axis in axes)


def flatten(indices: Sequence[Index], shape: Sequence[Dim]) -> Index:
    total = Index()
    for index, extent in zip(indices, shape, strict=True):
        total = total * extent + index
    return total


def count_along(axes: Sequence[Variable]) -> Index:
    return flatten([Index.of(axis) for axis in axes], [axis.extent for axis in axes])


class Grid:
    def __init__(self, size: Dim) -> None:
        self.outer = [Variable(size)]
        self.reduced: list[Variable] = []

    @property
    def points(self) -> int:
        return dims.largest(extent_of([*self.outer, *self.reduced]))

    def _split(self, axis: Variable, inner: Dim) -> bool:
        rest = dims.divide(axis.extent, inner)
        if axis.meaning or rest in (None, 1) or inner == 1 or decide_less(inner, 0):
            return False
        assert rest is not None
        parts = [Variable(rest), Variable(inner)]
        axes = self.outer if axis in self.outer else self.reduced
        axes[axes.index(axis) : axes.index(axis) + 1] = parts
        axis.parts = count_along(parts)
        return True

    def _divide_exactly(self, index: Index, divisor: Dim) -> tuple[Index, Index] | None:
        for variable, stride in index.terms:
            if (inner := dims.divide(divisor, stride)) is not None:
                self._split(variable, inner)
        index, whole = index.current(), dims.divide(index.offset, divisor)
        if isinstance(index.offset, int) and isinstance(divisor, int):
            whole = index.offset // divisor
        terms = tuple((v, q) for v, s in index.terms if (q := dims.divide(s, divisor)) is not None)
        quotient = Index(whole or 0, terms)
        remainder = index + quotient * -divisor
        return (quotient, remainder) if remainder.is_below(divisor) else None

    def _divide(self, index: Index, divisor: Dim, above: Dim) -> tuple[Index, Index]:
        for resolved in (False, True):
            if exact := self._divide_exactly(index.current(resolved), divisor):
                return exact
        operands = tuple(Value("index", "int32", at=x) for x in (index, Index(divisor)))
        quotient = Index.of(Variable(above, Value("divide", "int32", operands)))
        return quotient, Index.of(Variable(divisor, Value("floor_mod", "int32", operands)))

    def unflatten(self, index: Index, shape: Sequence[Dim]) -> list[Index]:
        digits = []
        for axis in reversed(range(len(shape))):
            above = dims.product(shape[:axis])
            if shape[axis] == 1:
                digit = Index()
            elif above == 1:
                digit = index
            else:
                index, digit = self._divide(index, shape[axis], above)
            digits.append(digit)
        return digits[::-1]

    def restride(self, index: Index, shape: Sequence[Dim], strides: Sequence[Dim]) -> Index:
        """The flat index into a tensor of this shape, with other strides for its axes."""
        runs: list[tuple[Dim, Dim]] = []  # axes that stay together need not be told apart
        for extent, stride in zip(shape, strides, strict=True):
            if runs and runs[-1][1] == stride * extent:
                runs[-1] = runs[-1][0] * extent, stride
            elif extent != 1:
                runs.append((extent, stride))
        digits = self.unflatten(index, [extent for extent, _ in runs])
        return sum((digit * run[1] for digit, run in zip(digits, runs, strict=True)), Index())
