"""Whatever computes one byte from one other byte is a table of 256 entries.

That is how a file spells an activation when each of its operators is quantized.
"""

import numpy as np

from ...graph.ir import Graph, Node
from ...graph.reference import compute
from ...problems.base import BYTES
from ...problems.elementwise import ELEMENTWISE

_MOST_OPERATORS = 64


def furthest_table(graph: Graph, source: Node) -> tuple[Node, np.ndarray] | None:
    """The last tensor of bytes that depends on `source` alone, and through which all of its uses
    pass; and that tensor's value for each of the source's, from the lowest up."""
    limits = np.iinfo(source.dtype)
    values = {source: np.arange(limits.min, limits.max + 1).astype(source.dtype)}
    waiting, found = graph.users(source), None

    def is_ready(node: Node) -> bool:
        known = all(x in values or x.scalar is not None for x in node.inputs)
        return node.op in ELEMENTWISE and node.shape == source.shape and known

    while len(values) <= _MOST_OPERATORS and (node := next(filter(is_ready, waiting), None)):
        operands = [values[x] if x in values else x.value.reshape(()) for x in node.inputs]
        values[node] = compute(node, operands, size=lambda _: 0)
        waiting.remove(node)
        if not waiting and node.dtype in BYTES:
            found = node, values[node]
        waiting += [user for user in graph.users(node) if user not in waiting]
    return found
