"""Recognizes GELU by what it computes, in whatever order an exporter wrote it."""

from ...graph import ops
from ...graph.ir import Graph, Node, in_order
from ...problems.steps import gelu, gelu_tanh
from ..analysis.normal_form import computes
from ..match import FLOAT_TYPES

_SMOOTH = ("add", "subtract", "multiply", "divide", "power", "erf", "tanh")
_KINDS = {"erf": gelu, "tanh": gelu_tanh}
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


def _is_gelu(node: Node, source: Node, curve: Node) -> bool:
    near = {node, *_sources(node), *_sources(curve)}
    inner = in_order([node], skip=lambda x: x is source or x not in near)
    leaves = {x for each in inner for x in each.inputs if x not in inner and x.scalar is None}
    if source.shape != node.shape or leaves != {source}:
        return False
    # Exporters cut constants to five digits or so, and in fp16 they are good to three.
    tolerance = 1e-3 if curve.dtype == "float16" else 1e-4
    return computes(node, source, lambda math, x: _KINDS[curve.op](x, math), tolerance)


def find_gelu(graph: Graph) -> None:
    for curve in graph.find(*_KINDS):
        node = graph.only_user(curve)
        for _ in range(4 if curve.dtype in FLOAT_TYPES else 0):
            if node is None or node.op not in _SMOOTH:
                break
            if source := next((x for x in _sources(curve) if _is_gelu(node, x, curve)), None):
                graph.replace(node, ops.elementwise(_KINDS[curve.op].__name__, source))
            node = graph.only_user(node)
