"""Says which large tensors are left to TVM's default schedules, why, and what the user can change."""

from ...graph.ir import Graph, Node
from ...strategy.selection import Strategy
from ...support import dims
from .generate_kernels import folded_nodes, refusal

LARGE = 2**16  # elements in the result or in an operand
_NO_LAUNCH = ("const", "input", "reshape", "kernel", "output", "foreign")
_PRODUCTS = ("matmul", "int_matmul", "conv", "int_conv")


def _why_and_cure(node: Node, strategy: Strategy) -> str:
    if not strategy.gpu.has_int8_tensor_cores:
        return "our kernels need sm_75 or later. Compile for a later GPU"
    if node.op in _PRODUCTS:
        return (
            "no backend takes this product. Quantize it with constant weights and a scale for "
            "each tensor or output channel, and allow all --backends"
        )
    return refusal(node) or "it could not be written as a kernel. Please report this model"


def note_leftovers(graph: Graph, strategy: Strategy) -> None:
    if strategy.gpu.is_vulkan:  # where one note of the report says that nothing else is fused
        graph.notes[:] = [note for note in graph.notes if " is not fused: " not in note]
        return
    folded, seen = folded_nodes(graph), set[str]()
    for node in graph.nodes():
        elements = max(dims.largest(each.size) for each in (node, *node.inputs))
        if node.op in _NO_LAUNCH or node in folded or elements < LARGE or node.name in seen:
            continue
        seen |= {node.name} - {""}
        graph.notes.append(
            f"{repr(node.name) if node.name else 'a node'} ({node.op}, {elements:,} elements) runs "
            f"on TVM's default schedule: {_why_and_cure(node, strategy)}."
        )
