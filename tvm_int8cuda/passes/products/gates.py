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
from ...problems.epilogue import BoundStep
from ...support import dims
from ..match import FLOAT_TYPES
from .epilogue_builder import Fusion, best_fusion, empty_fusion, follow


@dataclass(frozen=True)
class Gate:
    product: Node  # not in the graph
    fusion: Fusion
    replaces: int  # of the model's products


@dataclass(frozen=True)
class _Side:
    """One factor of the gate: some columns of a product, and what they go through."""

    product: Node
    columns: np.ndarray
    fusion: Fusion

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
    whole = follow(graph, empty_fusion(product))[-1]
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
    p, q, s, t = one.product, other.product, one.fusion, other.fusion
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


def _joined(even: Fusion, odd: Fusion, after: Fusion) -> Fusion | None:
    """None if one epilogue cannot do all three."""
    odd = odd.copy()
    is_plain = not (after.bias.any() or after.residual or after.uses_gain or after.has("bias"))
    if not (is_plain and odd.scale_columns(after.scale)):
        return None
    is_late = even.has("bias") or odd.has("bias")
    late = [BoundStep("bias")] if is_late else []
    first, second = (t.steps if t.has("bias") else late + t.steps for t in (even, odd))
    vectors: dict[str, Any] = {
        name: _interleaved(getattr(even, name), getattr(odd, name)) for name in Fusion.VECTORS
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
class SidePair:
    """Two sides, and the node that multiplies them."""

    node: Node
    sides: list[_Side]


def gate_at(graph: Graph, pair: SidePair) -> Gate | None:
    # A factor that follows is folded into the odd side, so that should be the plainer one.
    even, odd = sorted(pair.sides, key=lambda side: -len(side.fusion.steps))
    chain = follow(graph, empty_fusion(pair.node))
    chain = list(takewhile(lambda after: _joined(even.fusion, odd.fusion, after), chain))
    fusion = _joined(even.fusion, odd.fusion, best_fusion(graph, chain))
    if fusion is None:
        return None
    operands = list(even.product.inputs)
    for at in range(1, len(operands), 2):  # the weights, and their zero points
        sides = (side.by_column(side.product.inputs[at]) for side in (even, odd))
        operands[at] = ops.const(_interleaved(*sides))
    product = ops.matmul(*operands)
    product.name, product.origin = even.product.name, even.product.origin
    return Gate(product, fusion, len({even.product, odd.product}))


def _multiplies(user: Node | None, fusion: Fusion) -> bool:
    if user is None or user.op != "multiply" or user.dtype not in FLOAT_TYPES:
        return False
    return user.shape == fusion.node.shape and user.shape[-1:] == (fusion.columns,)


def find_side_pairs(graph: Graph, products: list[Node]) -> dict[Node, SidePair]:
    """For each product that is a side of a gate."""
    found: dict[Node, list[_Side]] = defaultdict(list)
    for product in products:
        is_fixed = all(each.is_constant and each.rank <= 2 for each in product.inputs[1::2])
        for side in _sides(graph, product) if is_fixed else ():
            if _multiplies(user := graph.only_user(side.fusion.node), side.fusion):
                assert user
                found[user].append(side)
    pairs = (SidePair(*each) for each in found.items() if len(each[1]) == 2 and _can_pair(*each[1]))
    return {side.product: pair for pair in pairs for side in pair.sides}
