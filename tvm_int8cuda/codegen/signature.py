"""Reads a model's signature off its graph."""

from dataclasses import replace
from typing import Any

import onnx

from ..graph.ir import Graph
from ..graph.kernels import KernelCall, base
from ..problems import Norm, Program, Spec
from ..runtime.signature import Signature
from ..support import dims
from ..support.names import COUNTS


def _table_limits(graph: Graph) -> dict[str, int]:
    """For each input that indexes a table, the rows of the smallest such table."""
    lookups = []
    for node in graph.find("take", "kernel"):
        if node.op == "take":
            lookups.append((node.inputs[1], dims.largest(node.inputs[0].shape[node.attrs["axis"]])))
        elif isinstance((call := KernelCall.of(node)).problem, Norm):
            tables = [(i, t) for i, t in enumerate(call.problem.terms) if t.index_dtype]
            lookups += [(call.operands[f"ids{i}"], term.table_rows) for i, term in tables]
        elif isinstance(call.problem, Program):
            lookups += [(call.operands[slot], rows) for slot, rows in call.problem.tables()]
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
    counted = graph.counted if COUNTS in outputs else ()
    return Signature(inputs, outputs, _table_limits(graph), narrows=graph.narrows, counted=counted)


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        "version": model.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }


def with_words_of(model: onnx.ModelProto, signature: Signature) -> Signature:
    """Adds what the graph does not keep: the names of free dimensions, and the metadata."""
    dimensions = {
        declared.dim_param: symbol.index
        for value in model.graph.input
        if (spec := signature.inputs.get(value.name))
        for declared, dim in zip(value.type.tensor_type.shape.dim, spec.shape, strict=False)
        for symbol in dims.symbols([dim])
        if declared.dim_param.strip("?")
    }
    return replace(signature, dimensions=dimensions, metadata=metadata_of(model))
