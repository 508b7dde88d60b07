"""Works around TVM's float maximum, which starts from the lowest finite number; its minimum likewise.

Of no values, or of nothing but -inf, the maximum is -inf. Our own kernels have that right.
"""

import math

from ...graph import ops
from ...graph.ir import Graph


def allow_infinite_extremes(graph: Graph) -> None:
    for node in graph.find("max", "min"):
        if "float" in node.dtype:
            infinity = math.inf if node.op == "min" else -math.inf
            is_infinite = ops.cast(ops.elementwise("equal", node.inputs[0], infinity), "int32")
            all_are = ops.reduce("min", is_infinite, node.attrs["axes"])
            not_all = ops.elementwise("equal", all_are, 0)
            graph.replace(node, ops.elementwise("where", not_all, node, infinity))
