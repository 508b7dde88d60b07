"""Recognizes DeBERTa's terms: products of Q and K with a table, picked from by their distance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...graph import ops
from ...graph.ir import Node, in_order
from ...graph.kernels import base
from ...graph.pattern import matches
from ...support import dims
from ...support.dims import Shape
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


def _for_one_entry(table: Node, heads: int) -> np.ndarray | None:
    """[heads, size, columns], of a constant that is repeated for each entry of the batch."""
    nodes = in_order([table])
    if dims.symbols(dim for node in nodes for dim in node.shape[1:]):
        return None
    # The first axis is the only free one. Two entries show whether they are alike.
    sizes = dict.fromkeys(dims.symbols(dim for node in nodes for dim in node.shape), 2)
    if (value := ops.evaluate(nodes, lambda dim: dims.substitute(dim, sizes))) is None:
        return None
    matrices = value.reshape(-1, *value.shape[-2:])
    if len(matrices) == 1:
        return matrices.repeat(heads, 0)
    entries = matrices.reshape(-1, heads, *matrices.shape[1:])
    return entries[0] if (entries == entries[0]).all() else None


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
    if dims.product(table.shape[:-2]) not in (1, heads, batch * heads):
        return None
    columns = _columns_by_diagonal(index, length, dims.largest(table.shape[-1]))
    vectors = _for_one_entry(table, dims.largest(heads))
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
