"""Turns a quantized fp16 model into its fp32 twin, with casts only at the inputs and outputs.

Converters put casts around every Q and DQ, and inside norms. Without them each fusion sees the one
form that it knows, and narrow_floats decides afterwards which tensors are stored in fp16.
"""

from ...graph import ops
from ...graph.ir import VIEWS, Graph, Node
from ...problems.base import BYTES
from ...problems.elementwise import ELEMENTWISE

_JUMPS = [op for op, entry in ELEMENTWISE.items() if entry.jumps]


def _has_quantized_product(graph: Graph) -> bool:
    dequantizes = any(node.inputs[0].dtype in BYTES for node in graph.find("dequantize"))
    is_qdq = dequantizes and any(graph.find("matmul", "conv"))
    return is_qdq or any(graph.find("int_matmul", "int_conv"))


def _rounding_matters(graph: Graph) -> set[Node]:
    """The fp16 arithmetic that ends in a whole number, which another rounding could change."""
    stack = [x for x in graph.find("cast", *_JUMPS) if x.op != "cast" or "float" not in x.dtype]
    found = set(stack)
    while stack:
        for x in stack.pop().inputs:
            is_arithmetic = x.op in (*ELEMENTWISE, *VIEWS) and x.op != "dequantize"
            if x.dtype == "float16" and is_arithmetic and x not in found:
                found.add(x)
                stack.append(x)
    return found


def widen_fp16(graph: Graph) -> None:
    if not _has_quantized_product(graph):
        return
    kept, twins = _rounding_matters(graph), dict[Node, Node]()

    def wide(x: Node) -> Node:
        if x.dtype != "float16":
            return x
        if x.op == "cast" and x.inputs[0].dtype == "float32" and x not in kept:
            return x.inputs[0]
        if x not in twins:
            twins[x] = ops.cast(x, "float32")
        return twins[x]

    for node in graph.find():
        is_half = any(x.dtype == "float16" for x in (node, *node.inputs))
        if not is_half or node in kept or node.op in ("input", "const", "foreign"):
            continue
        inputs = [wide(x) for x in node.inputs]
        dtype = "float32" if node.dtype == "float16" else node.dtype
        if node.op == "cast":
            twin = ops.cast(inputs[0], dtype)
        else:
            twin = ops.make(node.op, inputs, node.shape, dtype, **node.attrs)
        twin.adopt(node.origin)
        graph.replace(node, ops.cast(twin, node.dtype))
