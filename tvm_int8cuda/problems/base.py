"""What all problems have in common."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..support import dims
from ..support.dims import Dim, Polynomial, Shape, Symbol

Arrays = dict[str, np.ndarray]
BYTES = ("int8", "uint8")
RANGE_SLOTS = 512  # kRangeSlots in backends/include/range.cuh

P = TypeVar("P", bound="Problem")


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: str

    @property
    def largest_shape(self) -> tuple[int, ...]:
        return tuple(map(dims.largest, self.shape))

    @property
    def largest_bytes(self) -> int:
        return dims.largest(dims.product(self.shape)) * np.dtype(self.dtype).itemsize


# Pairs (minimum, maximum). Only the extremes over all pairs have a meaning.
RANGE = Spec((RANGE_SLOTS, 2), "float32")


@dataclass(frozen=True)
class Split:
    """Two problems that do the work of one, in calls where x > y for any (x, y) in `when`.

    They take its operands by name. The first one's only output is these `slots` of the second.
    """

    when: tuple[tuple[Dim, Dim], ...]
    first: Problem
    second: Problem
    slots: tuple[str, ...]
    renamed: Mapping[str, str]  # slots of the second that the whole has under another name

    @property
    def is_always(self) -> bool:
        return any(dims.bounds(x - y)[0] > 0 for x, y in self.when)


@dataclass(frozen=True)
class Problem(ABC):
    """Shapes, types and structure. Every number that a model learnt is in an operand."""

    op: ClassVar[str]
    slots: ClassVar[tuple[str, ...]]  # every tensor that a launcher can get

    @property
    @abstractmethod
    def inputs(self) -> dict[str, Spec]: ...

    @property
    @abstractmethod
    def outputs(self) -> dict[str, Spec]: ...

    @property
    @abstractmethod
    def sizes(self) -> dict[str, Dim]:
        """The launcher's numbers. CUDA reads them, and the slots, by these names."""

    @abstractmethod
    def evaluate(self, operands: Arrays) -> Arrays:
        """The reference. Operands have the shapes of `inputs`."""

    def sample(self, rng: np.random.Generator) -> Arrays:
        """Random operands that use the range of the output without always saturating it."""
        return {name: random_tensor(spec, rng) for name, spec in self.inputs.items()}

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    def operations(self) -> Dim:
        """Multiplications and additions on tensor cores."""
        return 0

    @property
    def traffic(self) -> int:
        """The fewest bytes to read and write, at the largest size."""
        return sum(spec.largest_bytes for spec in (*self.inputs.values(), *self.outputs.values()))

    @property
    def symbols(self) -> list[Symbol]:
        return dims.symbols(self.sizes.values())

    def at(self: P, values: Mapping[Symbol, int]) -> P:
        """The same problem with sizes in place of its symbols."""

        def bind(value: Any) -> Any:
            if isinstance(value, Polynomial):
                return dims.substitute(value, values)
            if isinstance(value, tuple):
                return tuple(map(bind, value))
            if dataclasses.is_dataclass(value):
                return type(value)(**{name: bind(v) for name, v in vars(value).items()})  # type: ignore[misc]
            return value

        return bind(self)

    def largest(self: P) -> P:
        return self.at({symbol: symbol.limit for symbol in self.symbols})

    def packed(self: P, rows: Dim) -> tuple[P, tuple[str, ...]] | None:
        """Its ragged form for that many tokens (see rows.py), and the inputs with a row for each."""
        return None

    @property
    def split(self) -> Split | None:
        """For a problem whose kernels suit only some of its sizes."""
        return None

    def typical_sizes(self: P) -> tuple[Dim, list[tuple[int, P]]]:
        """The size that matters most to the config, and the problem at a ladder of its values."""
        return 0, [(0, self.largest())]

    def ladder(self: P, field: str, values: Sequence[int]) -> tuple[Dim, list[tuple[int, P]]]:
        """`typical_sizes` for a problem whose config depends on one field."""
        size, top = getattr(self, field), self.largest()
        if not dims.symbols([size]):
            return 0, [(0, top)]
        return size, [(n, dataclasses.replace(top, **{field: n})) for n in rungs(size, values)]


def rungs(size: Dim, values: Sequence[int]) -> list[int]:
    return [*(value for value in values if value < dims.largest(size)), dims.largest(size)]


def store(values: np.ndarray, dtype: str, zero: float = 0) -> np.ndarray:
    """Floats as a kernel stores them. Bytes round ties to even, then shift, then saturate."""
    if dtype not in BYTES:
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    limits = np.iinfo(dtype)
    return np.clip(np.rint(np.nan_to_num(values)) + zero, limits.min, limits.max).astype(dtype)


def range_of(values: np.ndarray) -> np.ndarray:
    slots = np.zeros(RANGE.largest_shape, "float32")
    # As fminf and fmaxf do, these pass over NaN.
    slots[0] = [extreme.reduce(values, None, initial=0) for extreme in (np.fmin, np.fmax)]
    return slots


def random_tensor(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    if spec.dtype in BYTES:
        limits = np.iinfo(spec.dtype)
        return rng.integers(limits.min, limits.max + 1, spec.largest_shape, np.dtype(spec.dtype))
    return rng.standard_normal(spec.largest_shape, "float32").astype(spec.dtype)


def floats(numbers: Iterable[Any]) -> np.ndarray:
    """Named constants, and lists of them, as the one vector that a kernel reads."""
    return np.concatenate([np.ravel(each) for each in numbers]).astype("float32")


def enabled(**flags: object) -> list[str]:
    """The names of those that are set, for a problem's description."""
    return [name for name, is_set in flags.items() if is_set]


def middle(dtype: str) -> int:
    return 128 if dtype == "uint8" else 0
