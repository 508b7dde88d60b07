"""Recognizes rotary positions by what they compute: each column from itself and one partner.

However a model slices, joins and negates, the result is linear in the head. The walk follows each
column back through those operators, until all paths meet in one tensor.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...problems.elementwise import ELEMENTWISE
from ...problems.kinds.heads import partners
from ...support import dims
from ..match import FLOAT_TYPES, either_order, shrink, static_params

Order = tuple[int, ...]  # which of a tensor's first three axes are its batch, heads and tokens
_LONGEST_WALK = 64


def by_head(x: Node, order: Order) -> Node:
    """As [batch, heads, tokens, columns]."""
    return ops.transpose(ops.reshape(x, (*x.shape[:3], -1)), (*order, 3))


@dataclass(frozen=True)
class Rotation:
    cos: Node
    sin: Node
    size: int
    interleaved: bool


@dataclass(frozen=True, eq=False)
class _Term:
    """Column c of the result gets factors[c] * table[c] * column columns[c] of some tensor."""

    order: Order
    columns: np.ndarray
    factors: np.ndarray
    table: tuple[Node, Order, tuple[int, ...]] | None = None
    dequantize: Node | None = None


def _numbered(x: Node) -> np.ndarray:
    """A number for each column, in the shape of the axes past the first three."""
    shape = tuple(map(dims.largest, x.shape[3:]))
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def _moved(node: Node, term: _Term) -> _Term | None:
    x, axis = node.inputs[0], node.attrs.get("axis", 0) - 3
    if node.op == "reshape" and x.shape[:3] == node.shape[:3]:
        return term
    if node.op == "transpose" and max((axes := node.attrs["axes"])[:3]) == 2:
        picked = _numbered(x).transpose([each - 3 for each in axes[3:]])
        term = replace(term, order=tuple(axes[each] for each in term.order))
    elif node.op == "slice" and axis >= 0 and isinstance(start := node.attrs["start"], int):
        offsets = np.arange(dims.largest(node.shape[axis + 3])) * node.attrs["step"]
        picked = _numbered(x).take(start + offsets, axis)
    elif node.op == "take" and axis >= 0 and node.inputs[1].is_constant:
        picked = _numbered(x).take(node.inputs[1].value, axis)
    else:
        return None
    return replace(term, columns=picked.ravel()[term.columns])


def _joined(node: Node, term: _Term) -> list[tuple[Node, _Term]]:
    axis, numbers = node.attrs["axis"] - 3, [_numbered(x) for x in node.inputs]
    columns = np.concatenate(numbers, axis).ravel()[term.columns]
    owners = np.concatenate([0 * each + i for i, each in enumerate(numbers)], axis)
    owned = [owners.ravel()[term.columns] == i for i in range(len(numbers))]
    return [
        (x, replace(term, columns=columns * mine, factors=term.factors * mine))
        for x, mine in zip(node.inputs, owned, strict=True)
        if (term.factors * mine).any()
    ]


def _multiplied(node: Node, factor: Node, term: _Term) -> _Term | None:
    factor = ops.with_rank(shrink(factor), node.rank)
    columns = np.broadcast_to(_numbered(factor), _numbered(node).shape).ravel()[term.columns]
    if factor.is_constant and factor.shape[:3] == (1, 1, 1):
        return replace(term, factors=term.factors * factor.value.ravel()[columns])
    if term.table or factor.shape[term.order[1]] != 1:
        return None
    return replace(term, table=(factor, term.order, tuple(columns.tolist())))


class RotationFinder:
    """Layers that turn by the same angles get the same tables."""

    def __init__(self, graph: Graph) -> None:
        self._places = {node: i for i, node in enumerate(graph.nodes())}
        self._tables: dict[object, Node] = {}
        self._activations: set[Node] = set()
        for node in self._places:
            is_product = node.op.endswith("matmul") and node.inputs[0].shape[-1] != 1
            if is_product or not self._activations.isdisjoint(node.inputs):
                self._activations.add(node)

    def _back(self, node: Node, term: _Term) -> list[tuple[Node, _Term]] | None:
        if node.rank < 4 or dims.symbols(node.shape[3:]) or not node.inputs:
            return None
        if term.dequantize and node.op in ELEMENTWISE:  # arithmetic on bytes wraps or rounds
            return None
        x, negated = node.inputs[0], replace(term, factors=-term.factors)
        if node.op in ("add", "subtract") and x.shape == node.inputs[1].shape:
            return [(x, term), (node.inputs[1], term if node.op == "add" else negated)]
        if node.op == "negative" or (node.op == "cast" and x.dtype in FLOAT_TYPES):
            return [(x, term if node.op == "cast" else negated)]
        if node.op == "dequantize" and static_params(node):
            return [(x, replace(term, dequantize=node))]
        if node.op == "concat":
            return _joined(node, term) if node.attrs["axis"] >= 3 else None
        if node.op == "multiply":
            pairs = [pair for pair in either_order(node) if shrink(pair[0]).shape == node.shape]
            pairs.sort(key=lambda pair: (pair[0] not in self._activations, pair[0].is_constant))
            found = _multiplied(node, pairs[0][1], term) if pairs else None
            return [(pairs[0][0], found)] if found else None
        found = _moved(node, term) if x.rank >= 4 and not dims.symbols(x.shape[3:]) else None
        return [(x, found)] if found else None

    def _common_source(self, result: Node, order: Order) -> tuple[Node, list[_Term]] | None:
        columns = _numbered(result).ravel()
        paths = [(result, _Term(order, columns, np.ones(len(columns))))]
        for _ in range(_LONGEST_WALK):
            if len({node for node, _ in paths}) == 1 < len(paths):
                return paths[0][0], [term for _, term in paths]
            latest = max(paths, key=lambda path: self._places.get(path[0], -1))
            if not (earlier := self._back(*latest)):
                return None
            paths = [path for path in paths if path is not latest] + earlier
        return None

    def _table(self, terms: list[_Term], wanted: np.ndarray) -> Node:
        """[batch or 1, tokens or 1, columns]: what each column takes of the column `wanted`."""
        parts = [(t.table, f) for t in terms if (f := t.factors * (t.columns == wanted)).any()]
        key = tuple(
            (table and (base(table[0]), table[0].shape, *table[1:]), *factors)
            for table, factors in parts
        )
        addends = []
        for table, factors in parts:
            addend = ops.const(factors.reshape(1, 1, -1), "float32")
            if table:
                rows = by_head(ops.cast(table[0], "float32"), table[1])
                rows = ops.reshape(rows, ops.resized(rows.shape, 1))
                if table[2] != tuple(range(dims.largest(rows.shape[2]))):
                    rows = ops.take(rows, ops.const(table[2], "int64"), 2)
                addend = rows if (factors == 1).all() else ops.multiply(rows, addend)
            addends.append(addend)
        total = functools.reduce(ops.add, addends or [ops.const([[[0] * len(wanted)]], "float32")])
        if total.is_constant:
            return self._tables.setdefault((total.shape, total.value.tobytes()), total)
        return self._tables.setdefault(key, total)

    def find(self, result: Node, order: Order) -> tuple[Node, Rotation] | None:
        """The heads before their rotation, as `by_head` gives them."""
        if result.dtype not in FLOAT_TYPES or not (met := self._common_source(result, order)):
            return None
        x, terms = met
        if len({(t.order, t.dequantize and static_params(t.dequantize)) for t in terms}) > 1:
            return None
        size = len(terms[0].columns)
        first = min(int(t.columns[t.factors != 0].min(initial=2**31)) for t in terms)
        own = first + np.arange(size)
        crossed = np.any([(t.factors != 0) & (t.columns != own) for t in terms], 0)
        turned = int(crossed.sum())
        if not turned or turned % 2 or first + size > _numbered(x).size:
            return None
        for interleaved in (False, True):
            other = first + partners(size, turned, interleaved)
            if all(
                ((t.columns == own) | (t.columns == other))[t.factors != 0].all() for t in terms
            ):
                if dequantize := terms[0].dequantize:
                    x = ops.dequantize(x, *dequantize.inputs[1:])
                cos, sin = self._table(terms, own), self._table(terms, np.where(crossed, other, -1))
                heads = ops.slice_(by_head(x, terms[0].order), 3, first, size)
                return heads, Rotation(cos, sin, turned, interleaved)
        return None
