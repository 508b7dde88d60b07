"""Recognizes GELU by what it computes, in whatever order an exporter wrote it.

The arithmetic around an erf or a tanh is one smooth function of one tensor. If that function
agrees with GELU at hundreds of points, near zero and far from it, it is GELU.
"""

import numpy as np

from ..graph import ops
from ..graph.ir import Graph, Node
from ..graph.reference import ELEMENTWISE
from .match import FLOAT_TYPES

_SMOOTH = ("add", "subtract", "multiply", "divide", "power", "erf", "tanh")
_POINTS = np.concatenate([np.linspace(-8, 8, 401), [-1000, -50, 50, 1000]])
_DEEPEST = 12


def _sources(node: Node) -> list[Node]:
    """The tensors, nearest first, of which `node` alone might be a function."""
    found, frontier = [], [node]
    for _ in range(_DEEPEST):
        frontier = [x for n in frontier if n.op in _SMOOTH for x in n.inputs if x.scalar is None]
        found += frontier
    return list(dict.fromkeys(found))


def _sample(node: Node, source: Node, depth: int = _DEEPEST) -> np.ndarray | None:
    """The node's values when `source` is _POINTS; None if it depends on anything else."""
    if node is source:
        return _POINTS
    if node.scalar is not None:
        return np.asarray(node.scalar, "float64")
    if node.op not in _SMOOTH or depth == 0:
        return None
    operands = []
    for each in node.inputs:
        if (values := _sample(each, source, depth - 1)) is None:
            return None
        operands.append(values)
    with np.errstate(all="ignore"):
        return ELEMENTWISE[node.op](*operands)


def find_gelu(graph: Graph) -> None:
    for curve in graph.find("erf", "tanh"):
        kind = "gelu" if curve.op == "erf" else "gelu_tanh"
        # Constants in fp16 are good to three digits only.
        tolerance = 1e-3 if curve.dtype == "float16" else 2e-5
        node, sources = graph.only_user(curve), _sources(curve)
        for _ in range(4 if curve.dtype in FLOAT_TYPES else 0):
            if node is None or node.op not in _SMOOTH:
                break
            for source in sources:
                values = _sample(node, source) if source.shape == node.shape else None
                expected = ELEMENTWISE[kind](_POINTS)
                if values is not None and np.allclose(values, expected, 1e-6, tolerance):
                    graph.replace(node, ops.elementwise(kind, source))
            node = graph.only_user(node)
