"""Reading an ONNX model, in any of its int8 dialects, into a graph."""

from collections import defaultdict

import onnx

from ..graph import ops
from ..graph.ir import Graph, Node, Origin
from ..support.errors import Int8CudaError
from . import arithmetic, layers, layout, microsoft, quantized  # noqa: F401 - they fill CONVERTERS
from .operator import CONVERTERS, TYPES, Operator, array_of, describe, key_of
from .shapes import Shapes, input_nodes


def _refusal(node: onnx.NodeProto, types: dict[str, int]) -> str | None:
    if key_of(node) not in CONVERTERS:
        return f"operator {'.'.join(filter(None, key_of(node)))}"
    used = [types[name] for name in (*node.input, *node.output) if name in types]
    for attribute in node.attribute:
        if attribute.name == "block_size" and attribute.i:
            return f"{node.op_type} with blocked quantization"
        if attribute.name in ("to", "output_dtype") and attribute.i:
            used.append(attribute.i)
        if attribute.type == onnx.AttributeProto.TENSOR:
            used.append(attribute.t.data_type)
    odd = next((code for code in used if code not in TYPES), None)
    names = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()}
    return None if odd is None else f"type {names.get(odd, odd)}"


def _check_supported(graph: onnx.GraphProto) -> None:
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    types |= {value.name: value.type.tensor_type.elem_type for value in graph.input}
    refused = defaultdict(list)
    for node in graph.node:
        if reason := _refusal(node, types):
            refused[reason].append(describe(node))
    if refused:
        lines = [
            f"  {reason}: {', '.join(nodes[:5])}{f' and {len(nodes) - 5} more' * (len(nodes) > 5)}"
            for reason, nodes in refused.items()
        ]
        cure = "Export the model without them; docs/operators.md lists what is supported."
        raise Int8CudaError("\n".join(["the model uses what is not supported:", *lines, cure]))


def _in_dependency_order(graph: onnx.GraphProto, known: set[str]) -> list[onnx.NodeProto]:
    """The nodes that an output needs. Some tools leave them unsorted."""
    nodes = list(graph.node)
    producers = {name: i for i, node in enumerate(nodes) for name in node.output}
    done: dict[int, None] = {}
    open_: set[int] = set()
    stack = [(value.name, False) for value in graph.output]
    while stack:
        name, expanded = stack.pop()
        if name in known or not name or producers.get(name) in done:
            continue
        if name not in producers or (not expanded and producers[name] in open_):
            raise Int8CudaError(
                f"the model is damaged: nothing computes {name!r}. Export it again."
            )
        if expanded:
            done[producers[name]] = None
        else:
            open_.add(producers[name])
            stack += [(name, True), *((each, False) for each in nodes[producers[name]].input)]
    return [nodes[i] for i in done]


def import_onnx(model: onnx.ModelProto, shapes: Shapes = None, max_shapes: Shapes = None) -> Graph:
    _check_supported(model.graph)
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    values: dict[str, Node] = {
        tensor.name: ops.const(array_of(tensor))
        for tensor in model.graph.initializer
        if tensor.data_type in TYPES
    }
    inputs = input_nodes([v for v in model.graph.input if v.name not in values], shapes, max_shapes)
    values |= inputs
    for proto in _in_dependency_order(model.graph, set(values)):
        operator = Operator(proto, [values[name] if name else None for name in proto.input], opset)
        try:
            converted = CONVERTERS[key_of(proto)](operator)
            results = converted if isinstance(converted, list) else [converted]
            ops.require(
                not any(proto.output[len(results) :]), "its optional outputs are not supported"
            )
        except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError) as error:
            raise Int8CudaError(
                f"cannot convert {describe(proto)}: {error}. "
                "Check that --shapes or --max-shapes suit the model; else export it again."
            ) from error
        for name, node in zip(proto.output, results, strict=False):
            values[name] = node
            node.inherit(proto.name or name)
            node.adopt(Origin(describe(proto), (name,), lambda found, name=name: found[name]))  # type: ignore[misc]
    return Graph(inputs, {value.name: values[value.name] for value in model.graph.output})
