"""Recognizes a model that generates with a key-value cache, before its sizes are asked for."""

import onnx

from ..support.errors import Int8CudaError
from .operator import MICROSOFT, key_of

# Where each operator takes its past keys.
_PAST = {
    ("", "Attention"): 4,
    (MICROSOFT, "Attention"): 4,
    (MICROSOFT, "QAttention"): 8,
    (MICROSOFT, "MultiHeadAttention"): 6,
    (MICROSOFT, "GroupQueryAttention"): 3,
}


def _pasts(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> list[str]:
    by_head = {v.name for v in graph.input if len(v.type.tensor_type.shape.dim) == 4}
    returned = {value.name for value in graph.output}
    returned |= {n.input[0] for n in nodes if n.op_type == "Identity" and n.output[0] in returned}
    used = {name for node in nodes if node.op_type != "Identity" for name in node.input}
    attends = any(node.op_type == "Softmax" or key_of(node) in _PAST for node in nodes)
    found: list[str] = []
    for node in nodes:
        if (at := _PAST.get(key_of(node))) is not None:
            found += filter(None, node.input[at : at + 1])
        elif attends and node.op_type == "Concat" and len(node.input) == 2:
            # A cache written out: this call's tokens join an input, which is used and returned.
            along_tokens = any(a.name == "axis" and a.i in (2, -2) for a in node.attribute)
            past, new = node.input
            if along_tokens and past in by_head and new not in by_head:
                if node.output[0] in returned and node.output[0] in used:
                    found.append(past)
    return found


def refuse_caches(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    if pasts := _pasts(graph, nodes):
        raise Int8CudaError(
            f"the model generates with a key-value cache ({pasts[0]!r}), which is not supported. "
            "Export it without one: use_cache=False, or a task with no -with-past."
        )
