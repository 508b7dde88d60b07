"""Has a generated kernel check the indices of each lookup that is left to TVM, which would wrap them."""

from ...graph import ops
from ...graph.ir import Graph
from .generate_kernels import folded_nodes, refusal


def check_lookups(graph: Graph) -> None:
    folded = folded_nodes(graph)
    for node in [each for each in graph.find("take") if each not in folded and refusal(each)]:
        (table, indices), axis = node.inputs, node.attrs["axis"]
        if not refusal(rows := ops.take(ops.arange(table.shape[axis]), indices, 0)):
            graph.replace(node, ops.take(table, rows, axis))
