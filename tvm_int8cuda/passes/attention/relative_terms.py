"""Recognizes DeBERTa's terms: products of Q and K with a table, picked from by their distance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...graph import ops
from ...graph.ir import Node, in_order
from ...graph.kernels import base
from ...graph.pattern import matches
from ...problems.elementwise import ELEMENTWISE
from ...support import dims
from ...support.dims import Shape
from ..analysis.strides import is_move, strides_through
from ..match import ROW_MAJOR_INDEX, is_same_matrix, is_zero, scaled
from .diagonals import diagonals, distances
from .scores import PRODUCTS

_DEEPEST = 12


@dataclass(frozen=True)
class Term:
    """factor * tokens[i]·table[j - i + length - 1] for query i and key j; or tokens[j], if `keyed`."""

    tokens: Node  # [batch, heads, length, size]
    table: np.ndarray  # [heads, diagonals, size]
    factor: float
    keyed: bool


def _addends(
    node: Node, factor: float = 1, swapped: bool = False, depth: int = _DEEPEST
) -> Iterator[tuple[Node, float, bool]]:
    """Each with its factor, and whether its last two axes are swapped."""
    x = node.inputs[0] if node.inputs and depth else None
    if x and node.op == "add" and x.shape == node.inputs[1].shape:
        for each in node.inputs:
            yield from _addends(each, factor, swapped, depth // 2)
    elif x and (found := scaled(node)):
        yield from _addends(found[0], factor * found[1], swapped, depth - 1)
    elif x and node.op == "transpose" and ops.swap_last(node) is x:
        yield from _addends(x, factor, not swapped, depth - 1)
    elif x and is_same_matrix(node):
        yield from _addends(x, factor, swapped, depth - 1)
    else:
        yield node, factor, swapped


def _columns_by_diagonal(index: Node, length: dims.Dim, width: int) -> np.ndarray | None:
    """If the index of entry (i, j) is i * width plus a column that depends only on j - i."""
    ahead = distances(length, length)
    if index.is_constant:
        columns = [ops.const(index.value - np.arange(dims.largest(length))[:, None] * width)]
    else:
        columns = [
            way["columns"]
            for way in matches(ROW_MAJOR_INDEX, index)
            if way["width"].scalar == width
            and base(rows := way["rows"]).op == "arange"
            and rows.shape[-1] == 1
        ]
    found = diagonals(columns[0], ahead).get(columns[0]) if columns else None
    return found if found is not None and ((found >= 0) & (found < width)).all() else None


def _is_repeated(table: Node) -> bool:
    """Whether each entry of a batch of any size reads the same elements of a fixed tensor."""
    chain = [table]
    while dims.symbols((node := chain[-1]).shape):
        tensors = [x for x in node.inputs if x.scalar is None]
        if len(tensors) != 1 or not (is_move(node) or node.op in ELEMENTWISE):
            return False
        chain += tensors
    if not (strides := strides_through(node, reversed(chain[:-1]))):
        return False
    within = [strides.offset, *(dim for axis in strides.axes[1:] for run in axis for dim in run)]
    return not dims.symbols(within) and all(stride == 0 for _, stride in strides.axes[0])


def _for_one_entry(table: Node, product: Node, batch: dims.Dim, heads: int) -> np.ndarray | None:
    """[heads, size, columns], of a constant that is the same for each entry of the batch."""
    table = ops.broadcast(table, (*product.shape[:-2], 1, 1))
    table = ops.reshape(table, (batch, heads, *table.shape[-2:]))
    nodes = in_order([table])
    free = dims.symbols(dim for node in nodes for dim in node.shape)
    fixed_parts = in_order(node for node in nodes if not dims.symbols(node.shape))
    if dims.symbols(dim for x in fixed_parts for dim in (*x.shape, x.attrs.get("start", 0))):
        return None
    if free and not _is_repeated(table):
        return None
    sizes = {symbol: symbol.least for symbol in free}
    entries = ops.evaluate(nodes, lambda dim: dims.substitute(dim, sizes))
    return entries[0] if entries is not None and (entries == entries[0]).all() else None


def _term(picked: Node, factor: float, keyed: bool, scores: Shape) -> Term | None:
    batch, heads, length, _ = scores
    if picked.op != "take" or picked.size != dims.product(scores):
        return None
    flat, index = picked.inputs
    if picked.attrs["axis"] != flat.rank - 1 or index.shape != (length, length):
        return None
    (product, inner, swapped), *more = _addends(base(flat))
    if more or swapped or product.op not in PRODUCTS or not all(map(is_zero, product.inputs[2:])):
        return None
    tokens, table = product.inputs[:2]
    if dims.symbols(table.shape[-2:]) or tokens.shape[-2] != length:
        return None
    if tokens.shape[:-2] != product.shape[:-2] or flat.shape[-1] != length * table.shape[-1]:
        return None
    columns = _columns_by_diagonal(index, length, dims.largest(table.shape[-1]))
    vectors = _for_one_entry(table, product, batch, dims.largest(heads))
    if columns is None or vectors is None or vectors.dtype != tokens.dtype:
        return None
    by_diagonal = vectors[..., columns[::-1] if keyed else columns].swapaxes(1, 2)
    return Term(ops.reshape(tokens, (*scores[:3], -1)), by_diagonal, factor * inner, keyed)


def relative_terms(added: Node, scores: Shape) -> list[Term] | None:
    """If that is all that is added to scores of the shape [batch, heads, length, length]."""
    if scores[2] != scores[3]:
        return None
    found = [_term(*addend, scores) for addend in _addends(added)]
    terms = sorted(filter(None, found), key=lambda term: term.keyed)
    return terms if len({term.keyed for term in terms}) == len(found) else None
