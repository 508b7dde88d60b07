"""Reads a model's signature off its graph."""

from ..graph.ir import Graph
from ..graph.kernels import KernelCall, base
from ..problems import Norm, Spec
from ..runtime.signature import Signature
from ..support import dims


def _table_limits(graph: Graph) -> dict[str, int]:
    """For each input that indexes a table, the rows of the smallest such table."""
    lookups = []
    for node in graph.find("take", "kernel"):
        if node.op == "take":
            lookups.append((node.inputs[1], dims.largest(node.inputs[0].shape[node.attrs["axis"]])))
        elif isinstance((call := KernelCall.of(node)).problem, Norm):
            tables = [(i, t) for i, t in enumerate(call.problem.terms) if t.index_dtype]
            lookups += [(call.operands[f"ids{i}"], term.table_rows) for i, term in tables]
    limits: dict[str, int] = {}
    for ids, rows in lookups:
        source = base(base(ids).inputs[0]) if base(ids).op == "cast" else base(ids)
        for name in (name for name, node in graph.inputs.items() if node is source):
            limits[name] = min(rows, limits.get(name, rows))
    return limits


def signature_of(graph: Graph) -> Signature:
    inputs, outputs = (
        {name: Spec(node.shape, node.dtype) for name, node in nodes.items()}
        for nodes in (graph.inputs, graph.outputs)
    )
    return Signature(inputs, outputs, _table_limits(graph), narrows=graph.narrows)
