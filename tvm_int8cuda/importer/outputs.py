"""Reading --only-outputs, and cutting a model down to what those tensors need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx

from ..support.errors import Int8CudaError, unknown_name
from .shapes import Shapes, parse_shapes

# Tensors of the model, as a list or with commas between them.
OutputNames = str | Sequence[str] | None


@dataclass(frozen=True)
class Cut:
    model: onnx.ModelProto
    unused_inputs: Sequence[onnx.ValueInfoProto] = ()

    def applicable(self, shapes: Shapes) -> Shapes:
        """`shapes`, less what concerns only the unused inputs."""
        if not self.unused_inputs:
            return shapes
        given = parse_shapes(shapes)
        kept = {
            name for value in self.model.graph.input for name in (value.name, *_dimensions(value))
        }
        for value in self.unused_inputs:
            sizes = dict(zip(_dimensions(value), given.pop(value.name, ()), strict=False))
            for name in filter(None, _dimensions(value)):
                if name not in kept:
                    given.pop(name, None)
                elif name in sizes:
                    given.setdefault(name, (sizes[name],))
        return given


def _dimensions(value: onnx.ValueInfoProto) -> list[str]:
    return [dim.dim_param for dim in value.type.tensor_type.shape.dim]


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs name."""
    yield from node.input
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from (value.name for value in graph.output)
            yield from (name for inner in graph.node for name in _read_by(inner))


def _parse(names: str | Sequence[str], graph: onnx.GraphProto) -> list[str]:
    known = {name for node in graph.node for name in node.output if name}
    known |= {value.name for value in (*graph.input, *graph.initializer)}
    if isinstance(names, str):
        names = [names] if names in known else [n.strip() for n in names.split(",") if n.strip()]
    if not names:
        raise Int8CudaError("--only-outputs is empty. Name a tensor, or leave the option out.")
    for name in (name for name in names if name not in known):
        if node := next((node for node in graph.node if node.name == name), None):
            raise Int8CudaError(f"{name!r} is a node. Name its output, {node.output[0]!r}.")
        error = unknown_name(name, [value.name for value in graph.output], "output or tensor")
        raise Int8CudaError(f"{error} An inner tensor's name will do too.")
    return list(dict.fromkeys(names))


def keep_only(model: onnx.ModelProto, names: OutputNames) -> Cut:
    """Unlike onnx's Extractor, this needs no types for inner tensors, nor nodes that it knows."""
    if names is None:
        return Cut(model)
    graph = model.graph
    names = _parse(names, graph)
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) and name not in needed:
            needed.add(name)
            waiting += _read_by(producers[name]) if name in producers else []
    declared = {value.name: value for value in (*graph.value_info, *graph.output)}
    smaller = onnx.helper.make_graph(
        [node for node in graph.node if not needed.isdisjoint(node.output)],
        graph.name,
        [value for value in graph.input if value.name in needed],
        [declared.get(name, onnx.ValueInfoProto(name=name)) for name in names],
        [tensor for tensor in graph.initializer if tensor.name in needed],
    )
    cut = onnx.helper.make_model(
        smaller, opset_imports=model.opset_import, ir_version=model.ir_version
    )
    cut.metadata_props.extend(model.metadata_props)
    not_free = needed | {tensor.name for tensor in graph.initializer}
    return Cut(cut, [value for value in graph.input if value.name not in not_free])
