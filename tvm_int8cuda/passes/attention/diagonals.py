"""Recognizes matrices [queries, keys] whose entries depend only on how far the key is ahead.

They are worked out for one entry of each diagonal, so a long sequence costs no square.
"""

from typing import NamedTuple

import numpy as np

from ...graph.ir import Node, in_order
from ...graph.reference import compute
from ...problems.elementwise import ELEMENTWISE
from ...support import dims
from ..match import keeps_matrix

_COMPARISONS = ("less", "less_equal", "equal")
_EXACT = ("int32", "int64", "float32")  # they hold any position
_FOLLOWED = (*ELEMENTWISE, "reshape", "broadcast", "slice", "transpose")


class _Ramp(NamedTuple):
    """start + query * i + key * j."""

    start: float
    query: float = 0
    key: float = 0


def _along(node: Node, start: float, slope: float) -> _Ramp | None:
    """A vector's ramp, on the axis that holds it."""
    if node.size == 1 or node.shape[-1] == node.size:
        return _Ramp(start, 0, slope * (node.size != 1))
    return _Ramp(start, slope, 0) if node.shape[-2] == node.size else None


def _ramp(node: Node, ramps: dict[Node, _Ramp]) -> _Ramp | None:
    if node.dtype not in _EXACT:
        return None
    if node.op == "arange":
        return _Ramp(0, 0, 1)
    if node.is_constant and node.size in (1, *node.shape[-2:]):
        values = node.value.ravel().astype("float64")
        if not (np.abs(values) < 2**23).all() or (values % 1).any() or np.diff(values, 2).any():
            return None
        return _along(node, values[0], values[1] - values[0] if len(values) > 1 else 0)
    if not node.inputs or not all(x in ramps for x in node.inputs):
        return None
    a, b = ramps[node.inputs[0]], ramps[node.inputs[-1]]
    if node.op in ("cast", "broadcast") or (node.op == "reshape" and keeps_matrix(node)):
        return a
    if node.op == "reshape" and node.size in node.inputs[0].shape[-2:]:
        return _along(node, a.start, a.query + a.key)
    if node.op in ("add", "subtract"):
        return _Ramp(*(ELEMENTWISE[node.op].numpy(np.array(a), b)))
    return None


def _of_constant(value: np.ndarray, ahead: np.ndarray) -> np.ndarray | None:
    matrices = value.reshape(-1, *value.shape[-2:])
    matrix = matrices[0]
    rows, columns = np.maximum(-ahead, 0), np.maximum(ahead, 0)
    if rows.max() >= len(matrix) or columns.max() >= matrix.shape[1]:
        return None
    alike = np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]) and (matrices[1:] == matrix).all()
    return matrix[rows, columns] if alike else None


def _derived(node: Node, x: list[np.ndarray], ahead: np.ndarray) -> np.ndarray | None:
    if node.op in ELEMENTWISE:
        return compute(node, x)
    if node.op == "slice":
        # A lone row or column will be broadcast, and then it is the same on other diagonals too.
        reach = {node.rank - 2: ahead[0], node.rank - 1: ahead[-1]}.get(node.attrs["axis"])
        is_lone = reach and node.shape[node.attrs["axis"]] == 1
        return x[0] if (node.attrs["start"], node.attrs["step"]) == (0, 1) and not is_lone else None
    if node.op == "transpose":
        is_swap = node.attrs["axes"][-2:] == (node.rank - 1, node.rank - 2)
        is_square = is_swap and node.shape[-1] == node.shape[-2] and ahead[0] == -ahead[-1]
        return x[0][::-1] if is_square and x[0].ndim else None
    return x[0] if node.op == "broadcast" or keeps_matrix(node) else None


def distances(queries: dims.Dim, keys: dims.Dim) -> np.ndarray:
    """How far the key is ahead on each diagonal, at the largest size."""
    return np.arange(1 - dims.largest(queries), dims.largest(keys))


def diagonals(root: Node, ahead: np.ndarray) -> dict[Node, np.ndarray]:
    """Such matrices among what `root` is made of, with their values at those distances."""
    ramps: dict[Node, _Ramp] = {}
    found: dict[Node, np.ndarray] = {}
    for node in in_order([root], skip=lambda x: bool(x.inputs) and x.op not in _FOLLOWED):
        values = None
        if ramp := _ramp(node, ramps):
            ramps[node] = ramp
        if node.scalar is not None:
            values = node.value.reshape(())
        elif ramp and ramp.query == -ramp.key:
            values = (ramp.start + ramp.key * ahead).astype(node.dtype)
        elif node.is_constant and node.rank > 1:
            values = _of_constant(node.value, ahead)
        elif node.inputs and all(x in found for x in node.inputs):
            values = _derived(node, [found[x] for x in node.inputs], ahead)
        elif node.op in _COMPARISONS and all(x in ramps for x in node.inputs):
            start, query, key = np.subtract(ramps[node.inputs[0]], ramps[node.inputs[1]])
            values = ELEMENTWISE[node.op].numpy(start + key * ahead, 0) if query == -key else None
        if values is not None:
            found[node] = values
    return {node: np.broadcast_to(values, ahead.shape) for node, values in found.items()}
