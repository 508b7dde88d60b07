"""Sorts what is added to attention's scores into parts that are as small as can be.

A causal or sliding mask becomes a band, with one mask of the keys inside it and one outside. What
differs from head to head becomes a bias, so that it is not repeated for each entry of the batch.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import ops
from ...graph.ir import Node, in_order
from ...graph.kernels import base
from ...problems.elementwise import ELEMENTWISE
from ...problems.kinds.attention import UNBOUNDED
from ...support import dims
from ...support.dims import Shape
from ..analysis.intervals import Intervals
from ..analysis.lengths import Lengths
from ..match import keeps_matrix, shrink
from .diagonals import diagonals, distances
from .scores import ABSORBING, Added, Filled, UnfusableError

_MOST_RUNS = 8  # of diagonals that look alike; a band has three
_DEEPEST = 6  # sums and fills that are searched for a bias
_HIDDEN = 128  # a key that is this far behind gets a weight of exactly 0
_NEGLIGIBLE = 4850  # kNegligible in attention_rows.cuh, which is in units of log 2
_LOWEST = float(np.finfo("float32").min)


@dataclass(frozen=True)
class Masks:
    """Operands of the problem, and the fields that describe them."""

    operands: dict[str, Node]
    fields: dict[str, Any]


def _varies_by_query(node: Node) -> bool:
    return node.rank > 1 and node.shape[-2] != 1


def _in_frame(x: Node, frame: Shape, scores: Shape) -> Node:
    """With the four axes of `scores`, from something that broadcasts to `frame`."""
    x = ops.with_rank(shrink(x), len(frame))
    if dims.product(x.shape[:-2]) == 1:
        return ops.reshape(x, (1, 1, *x.shape[-2:]))
    if frame[0] == scores[0] and (len(frame) <= 4 or dims.product(x.shape[1:-2]) == 1):
        return ops.reshape(x, (x.shape[0], -1, *x.shape[-2:]))
    heads = x.shape[-3] if len(frame) > 3 and frame[-3] == scores[1] else None
    whole = ops.broadcast(x, (*frame[:-3], heads or frame[-3], 1, 1))
    whole = ops.reshape(whole, (scores[0], heads or scores[1], *x.shape[-2:]))
    return ops.with_rank(shrink(whole), 4)


def _repeats(masking: Added | Filled, scores: Shape) -> bool:
    """Whether it is added to [images, windows, heads, queries, keys], alike for every image."""
    if not isinstance(masking, Added) or len(masking.frame) != 5 or masking.frame[2] != scores[1]:
        return False
    shape = ops.with_rank(shrink(masking.mask), 5).shape
    return shape[0] == 1 != shape[1] and shape[3] != 1


def _spares_own_key(fill: Filled, scores: Shape) -> bool:
    """Whether no query's own position is filled, so that no row is filled throughout."""
    ahead = distances(*scores[2:])
    values = diagonals(fill.condition, ahead).get(fill.condition)
    is_square = scores[2] == scores[3]
    return is_square and values is not None and values[ahead == 0].item() != fill.where_true


def _absorbing(maskings: list[Added | Filled], scores: Shape) -> bool:
    """Whether fills that a score would show through are to be taken as the lowest float.

    A fill of -10000 hides a key just as well, if no other score can be nearly as low. But a row
    that is filled throughout shows what is added after the fill, which the lowest float swallows.
    """
    fills = [masking for masking in maskings if isinstance(masking, Filled)]
    if all(fill.value <= ABSORBING for fill in fills):
        return False
    first, lengths = fills[0], Lengths()
    filled = f"its scores are filled with {max(fill.value for fill in fills):g}"
    if any(fill.value != first.value for fill in fills):
        raise UnfusableError(f"{filled}, and masked another way")
    earlier, later = (
        sum(lengths.peak(masking.mask) for masking in part if isinstance(masking, Added))
        for part in (first.before.masks, maskings[maskings.index(first) :])
    )
    if first.before.largest(lengths) + earlier + 2 * later + _HIDDEN >= -first.value:
        raise UnfusableError(f"{filled}, and nothing keeps the others above that")
    shows = later > np.spacing(np.float32(-first.value)) / 4
    if shows and not all(_spares_own_key(fill, scores) for fill in fills):
        raise UnfusableError(f"{filled}, which does not swallow the bias that follows")
    return True


def _total(maskings: list[Added | Filled], scores: Shape, lowest: bool) -> Node:
    total = ops.const(0, "float32")
    for masking in maskings:
        if isinstance(masking, Added):
            added = _in_frame(masking.mask, masking.frame, scores)
            total = added if total.scalar == 0 else ops.add(total, added)
        else:
            fill = ops.const(_LOWEST if lowest else masking.value, "float32")
            branches = (fill, total) if masking.where_true else (total, fill)
            condition = _in_frame(masking.condition, masking.frame, scores)
            total = ops.elementwise("where", condition, *branches)
    return total


def _is_bias(node: Node) -> bool:
    return node.rank > 2 and node.shape[-3] != 1 and _varies_by_query(node)


def _is_swallowed(bias: Node) -> bool:
    """Whether adding it leaves an absorbing fill as it is. DeBERTa's terms are scores, which do."""
    return base(bias).attrs.get("name") == "scores" or Lengths().peak(bias) < -ABSORBING / 1e10


def _without_biases(node: Node, depth: int = _DEEPEST) -> tuple[Node, list[Node]]:
    """The rest, and what must be added to it."""
    node = shrink(node)
    if not _is_bias(node):
        return node, []
    if depth and node.op == "add":
        (a, some), (b, more) = (_without_biases(x, depth - 1) for x in node.inputs)
        if a.scalar != 0 or b.scalar != 0:
            return (b if a.scalar == 0 else a if b.scalar == 0 else ops.add(a, b)), some + more
    for kept in (1, 2) if depth and node.op == "where" and not _is_bias(node.inputs[0]) else ():
        fill = shrink(node.inputs[3 - kept])
        if (fill.scalar or 0) <= ABSORBING:
            rest, biases = _without_biases(node.inputs[kept], depth - 1)
            if all(map(_is_swallowed, biases)):
                branches = (rest, fill) if kept == 1 else (fill, rest)
                return ops.elementwise("where", node.inputs[0], *branches), biases
    return ops.const(0, node.dtype), [node]


class _Builder:
    """Makes each node once, so that equal expressions are the same node."""

    def __init__(self) -> None:
        self._made: dict[object, Node] = {}

    def once(self, node: Node) -> Node:
        if node.op in ("input", "output", "foreign") or (node.op == "const" and node.size != 1):
            return node
        if node.scalar is not None:
            return self._made.setdefault((node.scalar, node.dtype), ops.reshape(node, ()))
        return self._made.setdefault((node.op, node.inputs, node.shape, node.dtype), node)

    def like(self, node: Node, x: list[Node]) -> Node:
        """The same operator on other inputs, which may decide it."""
        if node.op == "broadcast":
            return x[0]
        if node.op == "reshape":
            if dims.product(x[0].shape[:-2]) == 1:
                return x[0] if x[0].rank <= 2 else self.once(ops.reshape(x[0], x[0].shape[-2:]))
            whole = self.once(ops.broadcast(x[0], (*node.inputs[0].shape[:-2], 1, 1)))
            return self.once(ops.reshape(whole, (*node.shape[:-2], *whole.shape[-2:])))
        if node.op == "where" and (x[0].scalar is not None or x[1] is x[2]):
            return x[1] if x[0].scalar else x[2]
        neutral = ELEMENTWISE[node.op].neutral
        for one, other in (x, x[::-1]) if neutral is not None else ():
            if one.scalar == neutral:
                return other
            if one.scalar is not None and node.dtype == "bool":
                return one
        shape = ops.broadcast_shape(*(each.shape for each in x))
        return self.once(ops.make(node.op, x, shape, node.dtype))


def _banded(mask: Node, scores: Shape) -> tuple[Node, Node, tuple[int, int]] | None:
    """The masks of the keys inside and outside a band, if that is all that the queries change."""
    ahead = distances(*scores[2:])
    known = diagonals(mask, ahead)
    inner = in_order([mask], skip=lambda x: x in known or not _varies_by_query(x))
    others = (x for x in inner if x.op not in (*ELEMENTWISE, "broadcast"))
    if not all(x.op == "reshape" and keeps_matrix(x) for x in others):
        return None
    leaves = [x for x in (mask, *(x for node in inner for x in node.inputs)) if x in known]
    changes = [np.flatnonzero(known[x][1:] != known[x][:-1]) + 1 for x in leaves]
    starts = np.unique(np.concatenate([[0], *changes])).tolist()
    if len(starts) > _MOST_RUNS:
        return None
    builder = _Builder()

    def on_diagonal(at: int) -> Node:
        made = {x: builder.once(ops.const(known[x][at])) for x in leaves}
        for node in inner:
            made[node] = builder.like(node, [made.get(x, x) for x in node.inputs])
        return made[mask]

    groups = itertools.groupby(starts, on_diagonal)
    runs = [(int(ahead[next(members)]), node) for node, members in groups]
    middle = sum(first <= 0 for first, _ in runs) - 1
    earlier, later = runs[:middle], runs[middle + 1 :]
    if len({node for _, node in earlier + later}) > 1:
        return None
    band = -runs[middle][0] if earlier else UNBOUNDED, later[0][0] - 1 if later else UNBOUNDED
    return runs[middle][1], (earlier + later + runs)[0][1], band


def _may_skip(outside: Node, maskings: list[Added | Filled], biases: list[Node]) -> bool:
    """Whether no score can lift a key outside the band so far that the kernel would miss it."""
    _, highest = Intervals(lambda *_: (0, 1)).of(outside) or (0, 0)  # inputs are padding masks here
    if highest <= ABSORBING:
        return True
    scores, lengths = next(masking.before for masking in maskings if masking.before), Lengths()
    largest = scores.largest(lengths) + sum(map(lengths.peak, biases))
    return largest + _HIDDEN < max(_NEGLIGIBLE, -highest / 2)


def sort_masks(maskings: list[Added | Filled], scores: Shape) -> Masks:
    """For scores of the shape [batch, heads, queries, keys]."""
    periodic = [masking for masking in maskings[-1:] if _repeats(masking, scores)]
    total = _total(maskings[: len(maskings) - len(periodic)], scores, _absorbing(maskings, scores))
    mask, biases = _without_biases(total)
    for masking in periodic:
        assert isinstance(masking, Added)
        windows = ops.with_rank(shrink(masking.mask), 5)
        if all(ops.with_rank(bias, 4).shape[0] == 1 for bias in biases):
            biases.append(ops.reshape(windows, windows.shape[1:]))
        else:
            biases.append(_in_frame(windows, masking.frame, scores))
    operands, fields = {}, dict[str, Any]()
    if biases:
        operands["bias"] = ops.broadcast(functools.reduce(ops.add, biases), (1, 1, *scores[2:]))
        fields["bias"] = operands["bias"].shape[:2]
    parts = {"mask": mask}
    if _varies_by_query(mask) and (found := _banded(mask, scores)):
        inside, outside, band = found
        if band == (UNBOUNDED, UNBOUNDED):
            parts = {"mask": inside}
        elif _may_skip(outside, maskings, biases):
            parts, fields["band"] = {"mask": inside, "outside": outside}, band
    if len(parts) > 1 or parts["mask"].scalar != 0:
        shape = ops.broadcast_shape((1, 1, 1, scores[3]), *(x.shape for x in parts.values()))
        operands |= {name: ops.broadcast(x, shape) for name, x in parts.items()}
        fields["mask"] = shape[:3]
    return Masks(operands, fields)
