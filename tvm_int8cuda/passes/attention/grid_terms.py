"""Recognizes SAM's terms: Q times a vector for a key's distance along each axis of an image."""

import itertools
from dataclasses import dataclass

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ...graph.kernels import base
from ...problems.grid_terms import Grid, as_table, by_place
from ...support import dims
from ...support.dims import Shape
from ..analysis.strides import Strides, is_move, strides_through
from ..match import either_order, scaled, shrink
from ..precision.tolerances import fits_half
from .operands import OperandReader, without_gain
from .scores import Added, Filled


@dataclass(frozen=True)
class GridTerms:
    grid: Grid
    vectors: list[np.ndarray]  # for each axis, as `as_table` takes them

    def table(self, gain: float) -> Node | None:
        """For a kernel whose Q lacks the factor `gain`. None if fp16 does not hold it."""
        table = ops.const(as_table(self.vectors) * gain, "float32")
        return ops.cast(table, "float16") if fits_half(table) else None


def _source(node: Node) -> tuple[Node, list[Node], float]:
    """What it is moved and scaled from, the nodes on the way, and the factor."""
    chain, factor = list[Node](), 1.0
    while (found := scaled(node)) or is_move(node) or _is_float_cast(node):
        chain.insert(0, node)
        node, gain = found or (node.inputs[0], 1)
        factor *= gain
    return node, chain, factor


def _is_float_cast(node: Node) -> bool:
    return node.op == "cast" and "float" in node.dtype and "float" in node.inputs[0].dtype


def _along(term: Node, cells: Shape, axis: int) -> tuple[Node, np.ndarray] | None:
    """The tokens and the vectors, if `term` is [batch, heads, height, width, key along `axis`]."""
    (product, chain, factor), side = _source(term), dims.largest(cells[axis])
    if product.op != "matmul" or not product.size == term.size == dims.product((*cells, side)):
        return None
    tokens, weights = product.inputs[0], ops.known_value(product.inputs[1])
    size = dims.largest(tokens.shape[-1])
    if weights is None or weights.shape != (side, size, side) or tokens.shape[:-2] != (side,):
        return None
    matrices = weights.swapaxes(1, 2)
    vectors = np.concatenate([matrices[:0:-1, 0], matrices[0]])
    strides = strides_through(product, chain)
    if not strides or not np.array_equal(by_place(vectors, side), matrices):
        return None
    for others in itertools.permutations(set(range(4)) - {axis}):
        stored = [cells[i] for i in (axis, *others)]
        back = [*map((axis, *others).index, range(4)), 4]
        axes = Strides.of((*stored, side)).axes
        if strides.reshaped((*cells, side)) == Strides(0, tuple(axes[i] for i in back)):
            return ops.transpose(ops.reshape(tokens, (*stored, size)), back), vectors * factor
    return None


def _ratio(x: Node, q: Node, reader: OperandReader) -> float | None:
    """If x is q times a constant."""
    (one, gain), (other, q_gain) = (without_gain(reader.read(each, True)) for each in (x, q))
    places = {(base(p.source), p.offset, p.heads, p.width, p.scalings) for p in (one, other)}
    return gain / q_gain if len(places) == 1 else None


def find_grid_terms(
    maskings: tuple[Added | Filled, ...], q: Node, keys: dims.Dim, reader: OperandReader
) -> GridTerms | None:
    """If they are all that is added to the scores. q is [batch, heads, queries, size]."""
    if len(maskings) != 1 or not isinstance(maskings[0], Added) or q.shape[2] != keys:
        return None
    if dims.largest(q.shape[3]) % 16:
        return None
    total, chain, factor = _source(maskings[0].mask)
    if total.op != "add" or total.rank < 3 or total.size != dims.product((*q.shape[:3], keys)):
        return None
    height, width = total.shape[-2:]
    if not (isinstance(height, int) and isinstance(width, int)) or height * width != keys:
        return None
    if any(is_move(node) and node.op != "reshape" for node in chain):
        return None
    cells = (*q.shape[:2], height, width)
    for pair in either_order(total):
        terms = list(map(shrink, pair))
        if [x.shape[-2:] for x in terms] != [(height, 1), (1, width)]:
            continue
        vectors = []
        for axis, term in enumerate(terms, 2):
            if not (found := _along(term, cells, axis)) or base(found[0]).size != q.size:
                return None
            gain = _ratio(ops.reshape(found[0], q.shape), q, reader)
            if gain is None:
                return None
            vectors.append(found[1] * gain * factor)
        return GridTerms((height, width), vectors)
    return None
