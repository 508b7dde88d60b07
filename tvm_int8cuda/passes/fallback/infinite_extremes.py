"""Works around TVM's float maximum, which starts from the lowest finite number; its minimum likewise.

Of no values, or of nothing but -inf, the maximum is -inf. Our own kernels have that right.
"""

from ...graph import ops
from ...graph.ir import Graph
from ...graph.reference import extremes


def allow_infinite_extremes(graph: Graph) -> None:
    for node in graph.find("max", "min"):
        if "float" in node.dtype:
            infinity = extremes(node.dtype)[node.op == "min"]
            is_infinite = ops.cast(ops.elementwise("equal", node.inputs[0], infinity), "int32")
            not_all = ops.elementwise(
                "equal", ops.reduce("min", is_infinite, node.attrs["axes"]), 0
            )
            graph.replace(node, ops.elementwise("where", not_all, node, infinity))
