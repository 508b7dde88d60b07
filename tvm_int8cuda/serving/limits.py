"""Which shapes to compile for, given those that calls have had."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

Sizes = dict[str, int]  # by the name of a free dimension

# Small inputs, such as tokens, get at least this room along their first axis and along the others.
_LEAST_BATCH, _LEAST_LENGTH, _SMALL = 32, 128, 1 << 16
_MOST_GROWTH = 16  # limits that cover two shapes hold at most this many times the larger
_MOST_CEILINGS = 3


@dataclass(frozen=True)
class Limits:
    fixed: Sizes
    most: Sizes

    def covers(self, sizes: Sizes) -> bool:
        return all(
            size == self.fixed[name] if name in self.fixed else size <= self.most.get(name, 0)
            for name, size in sizes.items()
        )

    def includes(self, other: "Limits") -> bool:
        fixed_here_only = any(other.most.get(name, 1) > 1 for name in self.fixed)
        return self.covers(other.most | other.fixed) and not fixed_here_only

    @property
    def volume(self) -> int:
        return math.prod(self.fixed.values()) * math.prod(self.most.values())

    def __str__(self) -> str:
        parts = [f"{name}={size}" for name, size in self.fixed.items()]
        parts += [f"{name} up to {size}" for name, size in self.most.items()]
        return ", ".join(parts) or "its fixed shapes"


def _roomy(sizes: Sizes, batches: Collection[str], elements: int) -> Sizes:
    rounded = {name: 1 << (size - 1).bit_length() for name, size in sizes.items()}
    least = {
        name: max(size, _LEAST_BATCH if name in batches else _LEAST_LENGTH)
        for name, size in rounded.items()
    }
    grown = elements * math.prod(least.values()) // math.prod(sizes.values())
    return least if grown <= _SMALL else rounded


def _joined(wanted: Sizes, earlier: Mapping[str, int]) -> Sizes:
    both = {name: max(size, earlier.get(name, 1)) for name, size in wanted.items()}
    larger = max(math.prod(wanted.values()), math.prod(earlier.values()))
    return both if math.prod(both.values()) <= _MOST_GROWTH * larger else wanted


def candidates(
    sizes: Sizes,
    elements: int,
    batches: Collection[str],
    table_lengths: Collection[int],
    given: Limits,
    latest: Limits,
) -> Iterator[Limits]:
    """Limits that cover a call, the roomiest first. A model may refuse any but the last.

    `elements` is the size of the call's largest input, and `batches` are the inputs' first axes.
    """
    free = {name: size for name, size in sizes.items() if name not in given.fixed}
    roomy = _roomy(free, batches, elements)
    roomy |= {name: most for name, most in given.most.items() if most >= free.get(name, most + 1)}
    roomy = _joined(roomy, latest.most)
    yield Limits(given.fixed, roomy)

    # A table of positions bounds the length: CLIP's has 77 rows.
    lengths = {name: size for name, size in free.items() if name not in batches}
    low, high = max(lengths.values(), default=0), max(map(roomy.__getitem__, lengths), default=0)
    ceilings = sorted((rows for rows in table_lengths if low < rows < high), reverse=True)
    for ceiling in ceilings[:_MOST_CEILINGS]:
        yield Limits(given.fixed, roomy | {name: min(roomy[name], ceiling) for name in lengths})
    yield Limits(given.fixed, roomy | lengths)
    yield Limits(given.fixed | lengths, {n: size for n, size in roomy.items() if n not in lengths})
    yield Limits(given.fixed | free, {})
