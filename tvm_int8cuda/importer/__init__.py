"""Reading an ONNX model, in any of its int8 dialects, into a graph."""

from collections import ChainMap, defaultdict
from collections.abc import MutableMapping
from operator import itemgetter

import onnx

from ..graph import ops
from ..graph.counts import Counts
from ..graph.ir import Graph, Node, Origin
from ..support.errors import Int8CudaError
from . import (  # noqa: F401 - they fill CONVERTERS
    arithmetic,
    attention,
    images,
    layers,
    layout,
    microsoft,
    microsoft_attention,
    quantized,
    resize,
)
from .caches import refuse_caches
from .derived import activations, einsum, recurrent, reductions  # noqa: F401 - likewise
from .indexing import sampling, scatter, selection  # noqa: F401 - likewise
from .indexing.padding import padded_graph
from .operator import CONVERTERS, TYPES, Operator, array_of, describe, key_of
from .shapes import Shapes, equated, input_nodes

Values = MutableMapping[str, Node]
_IF = ("", "If")


class ConverterCrashError(Int8CudaError):
    """Not a refusal: the converter met a node that it neither takes nor has a reason against."""


def _refusal(node: onnx.NodeProto, types: dict[str, int]) -> str | None:
    if key_of(node) not in CONVERTERS and key_of(node) != _IF:
        return f"operator {'.'.join(filter(None, key_of(node)))}"
    used = [types[name] for name in (*node.input, *node.output) if name in types]
    for attribute in node.attribute:
        if attribute.name in ("to", "output_dtype") and attribute.i:
            used.append(attribute.i)
        if attribute.type == onnx.AttributeProto.TENSOR:
            used.append(attribute.t.data_type)
    odd = next((code for code in used if code not in TYPES), None)
    names = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()}
    return None if odd is None else f"type {names.get(odd, odd)}"


def _check_supported(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    types |= {value.name: value.type.tensor_type.elem_type for value in graph.input}
    refused = defaultdict(list)
    for node in nodes:
        if reason := _refusal(node, types):
            refused[reason].append(describe(node))
    if refused:
        lines = []
        for reason, names in refused.items():
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            lines.append(f"  {reason}: {', '.join(names[:5])}{more}")
        cure = "Export the model without them; docs/operators.md lists what is supported."
        raise Int8CudaError("\n".join(["the model uses what is not supported:", *lines, cure]))


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its branches take from outside."""
    names = list(node.input)
    for branch in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in (*branch.input, *branch.initializer)}
        own |= {name for inner in branch.node for name in inner.output}
        read = [name for inner in branch.node for name in _reads(inner)]
        names += [name for name in (*read, *(v.name for v in branch.output)) if name not in own]
    return names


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
            stack += [(name, True), *((each, False) for each in _reads(nodes[producers[name]]))]
    return [nodes[i] for i in done]


def _constants(graph: onnx.GraphProto) -> dict[str, Node]:
    return {t.name: ops.const(array_of(t)) for t in graph.initializer if t.data_type in TYPES}


def _taken_branch(operator: Operator, values: Values) -> list[Node]:
    condition = ops.known_value(operator[0])
    if condition is None or condition.size != 1:
        raise ops.GraphError(
            "its condition is known only at run time, from the inputs' values or a free size"
        )
    branch = operator.attribute("then_branch" if condition.item() else "else_branch")
    inner = ChainMap(_constants(branch), values)
    _convert(branch, inner, operator.opset, operator.counts, is_branch=True)
    return [inner[value.name] for value in branch.output]


def _failure(proto: onnx.NodeProto, opset: int, error: Exception) -> Int8CudaError:
    start = f"cannot convert {describe(proto)}: "
    if isinstance(error, ops.SizeError):
        return Int8CudaError(
            f"{start}{error}. Check that --shapes or --max-shapes suit the model; else export it again."
        )
    if isinstance(error, ops.GraphError):
        return Int8CudaError(
            f"{start}{error}. Export the model without it; docs/operators.md lists what is refused."
        )
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {proto.domain: 1, "": opset}
    try:
        if key_of(proto) != _IF:  # out of its graph, a branch's outer names are unknown
            onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as invalid:
        reason = str(invalid).splitlines()[0].rstrip(".")
        return Int8CudaError(
            f"the model is damaged at {describe(proto)}: {reason}. Export it again."
        )
    return ConverterCrashError(
        f"the converter crashed on {describe(proto)} ({type(error).__name__}: {error}). "
        "If onnxruntime runs the model, this is a fault of tvm-int8cuda: please report it."
    )


def _convert(
    graph: onnx.GraphProto, values: Values, opset: int, counts: Counts, is_branch: bool = False
) -> None:
    """Adds to `values` all that the graph's outputs need."""
    given = {value.name for value in (*graph.input, *graph.initializer)}
    nodes = _in_dependency_order(graph, given | set(values))
    if is_branch:
        _check_supported(graph, nodes)
    read = {name for node in nodes for name in _reads(node)} | {v.name for v in graph.output}
    for original in nodes:
        proto = _without_unread_outputs(original, read)
        try:
            operands = [values[name] if name else None for name in proto.input]
            operator = Operator(proto, operands, opset, counts)
            if key_of(proto) == _IF:
                results = _taken_branch(operator, values)
            else:
                converted = CONVERTERS[key_of(proto)](operator)
                results = converted if isinstance(converted, list) else [converted]
            missing = proto.output[len(results) :]
            ops.require(not any(missing), "its optional outputs are not supported")
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            if counts.among(getattr(error, "unequal", ())):
                error = ops.GraphError(f"{error}, where a size depends on values")
            raise _failure(original, opset, error) from error
        for name, node in zip(proto.output, results, strict=False):
            values[name] = node
            node.inherit(proto.name or name)
            if name and not is_branch:  # onnxruntime cannot show `verify` what a branch computes
                node.adopt(Origin(describe(original), (name,), itemgetter(name)))


def _without_unread_outputs(node: onnx.NodeProto, read: set[str]) -> onnx.NodeProto:
    if read.issuperset(node.output):
        return node
    blanked = onnx.NodeProto()
    blanked.CopyFrom(node)
    blanked.output[:] = [name if name in read else "" for name in node.output]
    return blanked


def check_operators(model: onnx.ModelProto) -> None:
    """Refuses what can be refused with no shapes and no weights."""
    given = {value.name for value in (*model.graph.initializer, *model.graph.input)}
    needed = _in_dependency_order(model.graph, given)
    refuse_caches(model.graph, needed)
    _check_supported(model.graph, needed)


def import_onnx(model: onnx.ModelProto, shapes: Shapes = None, max_shapes: Shapes = None) -> Graph:
    check_operators(model)
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    declared = {tensor.name for tensor in model.graph.initializer}
    constants = _constants(model.graph)
    fed = [value for value in model.graph.input if value.name not in declared]
    inputs = input_nodes(fed, shapes, max_shapes)
    while True:
        values, counts = constants | inputs, Counts()
        try:
            _convert(model.graph, values, opset, counts)
            outputs = {value.name: values[value.name] for value in model.graph.output}
            return padded_graph(inputs, outputs, counts)
        except Int8CudaError as error:
            # Inputs may have their own names for one size, which shows only where they meet.
            if not (fewer := equated(inputs, getattr(error.__cause__, "unequal", ()))):
                raise
            inputs = fewer
