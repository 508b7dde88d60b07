"""Recognizes GELU by what it computes, in whatever order an exporter wrote it.

The arithmetic around an erf or a tanh is one smooth function of one tensor. If that function
agrees with GELU at hundreds of points, near zero and far from it, it is GELU.
"""

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node, in_order
from ...problems.elementwise import ELEMENTWISE
from ..match import FLOAT_TYPES

_SMOOTH = ("add", "subtract", "multiply", "divide", "power", "erf", "tanh")
_POINTS = np.concatenate([np.linspace(-8, 8, 401), [-1000, -50, 50, 1000]])
_DEEPEST = 12
_MOST_SOURCES = 24


def _sources(node: Node) -> list[Node]:
    """The tensors, nearest first, of which `node` alone might be a function."""
    found, frontier = [], [node]
    for _ in range(_DEEPEST):
        below = (x for n in frontier if n.op in _SMOOTH for x in n.inputs if x.scalar is None)
        frontier = [x for x in dict.fromkeys(below) if x not in found]
        found += frontier
    return found[:_MOST_SOURCES]


def _sample(node: Node, source: Node, known: set[Node]) -> np.ndarray | None:
    """The node's values when `source` is _POINTS; None if it depends on anything else."""
    values = {source: _POINTS}
    for each in in_order([node], skip=lambda x: x is source or x not in known):
        operands = [values.get(x, x.scalar) for x in each.inputs]
        if each.op not in _SMOOTH or any(operand is None for operand in operands):
            return None
        with np.errstate(all="ignore"):
            values[each] = ELEMENTWISE[each.op].numpy(*(np.asarray(x, "float64") for x in operands))
    return values[node]


def find_gelu(graph: Graph) -> None:
    for curve in graph.find("erf", "tanh"):
        kind = "gelu" if curve.op == "erf" else "gelu_tanh"
        # Constants in fp16 are good to three digits only.
        tolerance = 1e-3 if curve.dtype == "float16" else 2e-5
        node, sources = graph.only_user(curve), _sources(curve)
        for _ in range(4 if curve.dtype in FLOAT_TYPES else 0):
            if node is None or node.op not in _SMOOTH:
                break
            near, expected = {node, *_sources(node), *sources}, ELEMENTWISE[kind].numpy(_POINTS)
            for source in sources:
                values = _sample(node, source, near) if source.shape == node.shape else None
                if values is not None and np.allclose(values, expected, 1e-6, tolerance):
                    graph.replace(node, ops.elementwise(kind, source))
            node = graph.only_user(node)
