"""Einsum as transposes and matrix products, so that it gets int8 and attention's fusion."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...graph import ops
from ...graph.ir import Node
from ...support import dims
from ..operator import Operator, converts

_FIRST_HIDDEN = 0x100  # the axes behind an ellipsis get labels that no equation has


class Pairing(NamedTuple):
    """The labels of two operands, by the part that each has in their product."""

    batch: str
    rows: str
    columns: str
    summed: str

    @staticmethod
    def of(left: str, right: str, kept: str) -> "Pairing":
        both = [label for label in left if label in right]
        return Pairing(
            "".join(label for label in both if label in kept),
            "".join(label for label in left if label not in both),
            "".join(label for label in right if label not in both),
            "".join(label for label in both if label not in kept),
        )


def parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and of the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    ops.require(len(terms) == len(ranks), f"the equation {equation!r} is for other operands")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    hidden = "".join(chr(_FIRST_HIDDEN + i) for i in range(max(counts)))
    if not arrow:
        seen = Counter(filter(str.isalpha, given))
        result = "..." + "".join(sorted(label for label in seen if seen[label] == 1))
    terms = [
        term.replace("...", hidden[len(hidden) - count :])
        for term, count in zip(terms, counts, strict=True)
    ]
    result = result.replace("...", hidden)
    fits = [*map(len, terms)] == [*ranks] and set(result) <= set("".join(terms))
    ops.require(fits and len(set(result)) == len(result), f"the equation {equation!r} does not fit")
    return terms, result


def order(labels: str, wanted: str) -> list[int]:
    return [labels.index(label) for label in wanted]


def _diagonals(x: Node, labels: str) -> tuple[Node, str]:
    """With each label once."""
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = labels.index(twice), labels.rindex(twice)
        rest = [axis for axis in range(x.rank) if axis not in pair]
        x = ops.transpose(x, [*rest, *pair])
        ops.require_equal(x.shape[-2:], f"the axes of the label {twice!r} differ")
        ops.require_size(isinstance(side := x.shape[-1], int), "a diagonal's length must be fixed")
        flat = ops.reshape(x, (*x.shape[:-2], side * side))
        x = ops.slice_(flat, flat.rank - 1, 0, side, dims.largest(side) + 1)
        labels = "".join(labels[axis] for axis in rest) + twice
    return x, labels


def _summed(x: Node, labels: str, kept: str) -> tuple[Node, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    rest = "".join(label for label in labels if label in kept)
    return ops.reduce("sum", x, axes, keep=False) if axes else x, rest


def _product(a: Node, left: str, b: Node, right: str, kept: str) -> tuple[Node, str]:
    batch, rows, columns, summed = Pairing.of(left, right, kept)
    extents = dict(zip(left + right, a.shape + b.shape, strict=True))
    for label in summed:  # an axis of 1 is broadcast, even where it is summed
        (extents[label],) = ops.broadcast_shape(
            (a.shape[left.index(label)],), (b.shape[right.index(label)],)
        )

    def matrices(x: Node, labels: str, first: str, second: str) -> Node:
        x = ops.transpose(x, order(labels, batch + first + second))
        lead = x.shape[: len(batch)]
        x = ops.broadcast(x, (*lead, *(extents[label] for label in first + second)))
        sides = (dims.product(extents[label] for label in side) for side in (first, second))
        return ops.reshape(x, (*lead, *sides))

    a, b = matrices(a, left, rows, summed), matrices(b, right, summed, columns)
    y = ops.matmul(a, b) if summed else ops.multiply(a, b)
    shape = *y.shape[:-2], *(extents[label] for label in rows + columns)
    return ops.reshape(y, shape), batch + rows + columns


@converts("Einsum")
def _einsum(op: Operator) -> Node:
    terms, result = parse(op.attribute("equation", ""), [x.rank for x in op.inputs])
    waiting = list(map(_diagonals, op.inputs, terms))
    if len(waiting) == 2 and ops.known_value(op[0]) is not None:
        waiting.reverse()  # kernels want the weights second
    x, labels = waiting.pop(0)
    while waiting:
        other = waiting.pop(0)
        kept = result + "".join(later for _, later in waiting)
        first, second = _summed(x, labels, kept + other[1]), _summed(*other, kept + labels)
        x, labels = _product(*first, *second, kept)
    x, labels = _summed(x, labels, result)
    return ops.transpose(x, order(labels, result))
