"""Finds gated feed-forwards, f(x·W) * g(x·V), with W and V apart or in one packed matrix.

They become one product in which each column of W lies beside its partner of V.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...support import dims
from ..match import FLOAT_TYPES
from .epilogue_builder import Step, Tail, best_tail, empty_tail, follow


@dataclass(frozen=True)
class Gate:
    product: Node  # not in the graph
    tail: Tail
    replaces: int  # of the model's products


@dataclass(frozen=True)
class _Side:
    """One factor of the gate: some columns of a product, and what they go through."""

    product: Node
    columns: np.ndarray
    tail: Tail

    def by_column(self, operand: Node) -> np.ndarray:
        """Its share of the weights, or of their zero points."""
        values, width = np.atleast_2d(operand.value), dims.largest(self.product.shape[-1])
        return np.broadcast_to(values, (len(values), width))[:, self.columns]


def _picked_columns(part: Node) -> np.ndarray | None:
    if part.op != "slice" or part.attrs["axis"] != part.rank - 1:
        return None
    start, count = part.attrs["start"], part.shape[-1]
    if dims.symbols([start, count]):
        return None
    return start + part.attrs["step"] * np.arange(dims.largest(count))


def _sides(graph: Graph, product: Node) -> Iterator[_Side]:
    whole = follow(graph, empty_tail(product))[-1]
    if whole.node.shape[-1:] != (whole.columns,):
        return
    if graph.only_user(whole.node):
        yield _Side(product, np.arange(whole.columns), whole)
    for part in parts if len(parts := graph.users(whole.node)) == 2 else ():
        if (columns := _picked_columns(part)) is not None:
            yield _Side(product, columns, follow(graph, whole.narrowed(part, columns))[-1])


def _is_same(x: Node | None, y: Node | None) -> bool:
    return (x and base(x)) is (y and base(y))


def _can_pair(one: _Side, other: _Side) -> bool:
    p, q, s, t = one.product, other.product, one.tail, other.tail
    return (
        (p is q or all(len(side.columns) == side.product.shape[-1] for side in (one, other)))
        and (p.inputs[1].dtype, p.shape[:-1], s.columns)
        == (q.inputs[1].dtype, q.shape[:-1], t.columns)
        and all(map(_is_same, p.inputs[::2], q.inputs[::2]))  # the operand a, and its zero point
        and _is_same(s.runtime_scale, t.runtime_scale)
        and _is_same(s.row_scales, t.row_scales)
        and not (s.residual or t.residual)
    )


def _interleaved(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    return np.stack([even, odd], -1).reshape(*even.shape[:-1], -1)


def _joined(even: Tail, odd: Tail, after: Tail) -> Tail | None:
    """None if one epilogue cannot do all three."""
    odd = odd.copy()
    is_plain = not (after.bias.any() or after.residual or after.uses_gain or after.has("bias"))
    if not (is_plain and odd.scale_columns(after.scale)):
        return None
    is_late = even.has("bias") or odd.has("bias")
    first, second = (
        [Step("bias")] * (is_late and not t.has("bias")) + t.steps for t in (even, odd)
    )
    vectors: dict[str, Any] = {
        name: _interleaved(getattr(even, name), getattr(odd, name)) for name in Tail.VECTORS
    }
    return replace(
        even,
        node=after.node,
        columns=2 * even.columns,
        **vectors,
        steps=[*first, *second, *after.steps],
        gate=(len(first), len(first) + len(second)),
        out_zero=after.out_zero,
        table=after.table,
    )


@dataclass(frozen=True)
class Meeting:
    """The multiplication of two sides."""

    node: Node
    sides: list[_Side]


def gate_at(graph: Graph, meeting: Meeting) -> Gate | None:
    # A factor that follows is folded into the odd side, so that should be the plainer one.
    even, odd = sorted(meeting.sides, key=lambda side: -len(side.tail.steps))
    chain = follow(graph, empty_tail(meeting.node))
    chain = list(takewhile(lambda after: _joined(even.tail, odd.tail, after), chain))
    tail = _joined(even.tail, odd.tail, best_tail(graph, chain))
    if tail is None:
        return None
    operands = list(even.product.inputs)
    for at in range(1, len(operands), 2):  # the weights, and their zero points
        halves = (side.by_column(side.product.inputs[at]) for side in (even, odd))
        operands[at] = ops.const(_interleaved(*halves))
    product = ops.matmul(*operands)
    product.name, product.origin = even.product.name, even.product.origin
    return Gate(product, tail, len({even.product, odd.product}))


def _meets(user: Node | None, tail: Tail) -> bool:
    if user is None or user.op != "multiply" or user.dtype not in FLOAT_TYPES:
        return False
    return user.shape == tail.node.shape and user.shape[-1:] == (tail.columns,)


def find_meetings(graph: Graph, products: list[Node]) -> dict[Node, Meeting]:
    """For each product that is a side of a gate."""
    found: dict[Node, list[_Side]] = defaultdict(list)
    for product in products:
        is_fixed = all(each.is_constant and each.rank <= 2 for each in product.inputs[1::2])
        for side in _sides(graph, product) if is_fixed else ():
            if _meets(user := graph.only_user(side.tail.node), side.tail):
                assert user
                found[user].append(side)
    pairs = (Meeting(*each) for each in found.items() if len(each[1]) == 2 and _can_pair(*each[1]))
    return {side.product: meeting for meeting in pairs for side in meeting.sides}
