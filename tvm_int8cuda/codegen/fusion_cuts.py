"""Where TVM's fusion has to stop.

It writes a fused value out again for each use, so a row of diamonds or of pools would give an
expression that doubles, or worse, with each level.
"""

from ..graph.ir import Graph, Node
from ..problems.elementwise import ELEMENTWISE

_MOST_TERMS = 128
_INLINED = ("reshape", "transpose", "broadcast", "concat", "slice", "take", "pad")
_USES = {"take": 3} | {op: entry.uses for op, entry in ELEMENTWISE.items()}


def _uses(node: Node) -> int:
    """How often its expression may hold each operand."""
    return (
        min(node.attrs["window"].taps, 49) if node.op.endswith("_pool") else _USES.get(node.op, 1)
    )


def fusion_cuts(graph: Graph) -> set[Node]:
    """Nodes to be stored, so that no expression is much over _MOST_TERMS."""
    terms: dict[Node, int] = {}
    cuts: set[Node] = set()
    for node in graph.nodes():
        if node.op not in (*ELEMENTWISE, *_INLINED) and not node.op.endswith("_pool"):
            continue
        for operand in sorted(node.inputs, key=lambda x: -terms.get(x, 0)):
            if (
                terms.get(operand)
                and _uses(node) * sum(terms.get(x, 0) for x in node.inputs) > _MOST_TERMS
            ):
                cuts.add(operand)
                terms[operand] = 0
        terms[node] = _uses(node) * (1 + sum(terms.get(x, 0) for x in node.inputs))
    return cuts
