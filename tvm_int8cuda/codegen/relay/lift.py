"""Reads a Relay function into a graph. What it does not know stays as it was."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm
from tvm import relay

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.reading import NotLiftedError, convolution, ints, max_pool, zero_as, zeros_for
from ...graph.reference import ELEMENTWISE, REDUCTIONS
from ...importer.operator import TYPES
from ...support.errors import Int8CudaError


def _zeros(x: list[Node], out: Node, weight_axes: int = 0) -> list[Node]:
    if len(x) == 2:
        return zeros_for(x, out)
    a, b = (zero_as(zero, values.dtype) for values, zero in zip(x[:2], x[2:4], strict=True))
    return [ops.reshape(a, ()), ops.reshape(b, () if b.size == 1 else (-1, *(1,) * weight_axes))]


def _batch_matmul(x: list[Node], attrs: Any, out: Node) -> Node:
    a = ops.swap_last(x[0]) if attrs.transpose_a else x[0]
    return ops.matmul(a, x[1] if not attrs.transpose_b else ops.swap_last(x[1]), *_zeros(x, out))


def _quantize(x: list[Node], attrs: Any, out: Node) -> Node:
    scale, zero = (ops.along(each, int(attrs.axis), x[0]) for each in x[-2:])
    return ops.quantize(x[0], scale, zero_as(zero, out.dtype))


def _dequantize(x: list[Node], attrs: Any, out: Node) -> Node:
    scale, zero = (ops.along(each, int(attrs.axis), x[0]) for each in x[1:3])
    if x[0].dtype == "int32":  # sums, whose conversion belongs in the product's epilogue
        return ops.multiply(
            ops.cast(ops.add(x[0], ops.elementwise("negative", zero)), "float32"), scale
        )
    return ops.dequantize(x[0], scale, zero_as(zero, x[0].dtype))


def _clip(x: list[Node], attrs: Any, out: Node) -> Node:
    limits: Any = np.finfo(out.dtype) if "float" in out.dtype else np.iinfo(out.dtype)
    raised = ops.elementwise("maximum", x[0], attrs.a_min) if attrs.a_min > limits.min else x[0]
    return ops.elementwise("minimum", raised, attrs.a_max) if attrs.a_max < limits.max else raised


def _cast(x: list[Node], attrs: Any, out: Node) -> Node:
    """Front ends requantize to int32, clip, and only then narrow: that is one quantization."""
    source, bounds = x[0], {}
    while source.op in ("minimum", "maximum") and source.inputs[1].scalar is not None:
        bounds[source.op], source = source.inputs[1].scalar, source.inputs[0]
    if source.op == "quantize" and len(bounds) == 2 and out.dtype in ("int8", "uint8"):
        limits, low, high = np.iinfo(out.dtype), bounds["maximum"], bounds["minimum"]
        if limits.min <= low <= high <= limits.max and source is x[0].inputs[0].inputs[0]:
            narrow = ops.quantize(
                source.inputs[0], source.inputs[1], zero_as(source.inputs[2], out.dtype)
            )
            return _clip([narrow], SimpleNamespace(a_min=low, a_max=high), out)
    return ops.cast(x[0], out.dtype)


def _layer_norm(x: list[Node], attrs: Any, out: Node) -> Node:
    if int(attrs.axis) not in (-1, out.rank - 1) or not (attrs.center and attrs.scale):
        raise NotLiftedError
    return ops.layer_norm(x[0], x[1], x[2], attrs.epsilon)


def _take(x: list[Node], attrs: Any, out: Node) -> Node:
    if attrs.axis is None or attrs.mode == "clip" or int(attrs.batch_dims):
        raise NotLiftedError
    return ops.take(x[0], x[1], int(attrs.axis))


def _dense(x: list[Node], attrs: Any, out: Node) -> Node:
    return ops.matmul(x[0], ops.swap_last(x[1]), *_zeros(x, out))


def _conv(x: list[Node], attrs: Any, out: Node) -> Node:
    return convolution(x[0], x[1], attrs, _zeros(x, out, weight_axes=3))


# Each takes the operands, the attributes, and a placeholder of the result's type.
_RULES: dict[str, Callable[[list[Node], Any, Node], Node]] = {
    **dict.fromkeys(
        ("reshape", "squeeze", "expand_dims", "nn.batch_flatten"),
        lambda x, attrs, out: ops.reshape(x[0], out.shape),
    ),
    **dict.fromkeys(("nn.dense", "qnn.dense"), _dense),
    **dict.fromkeys(("nn.batch_matmul", "qnn.batch_matmul"), _batch_matmul),
    **dict.fromkeys(("nn.conv2d", "qnn.conv2d"), _conv),
    "qnn.quantize": _quantize,
    "qnn.dequantize": _dequantize,
    "qnn.requantize": lambda x, attrs, out: _quantize(
        [_dequantize(x, attrs, out), *x[3:]], attrs, out
    ),
    "nn.bias_add": lambda x, attrs, out: ops.add(x[0], ops.along(x[1], int(attrs.axis), x[0])),
    "nn.relu": lambda x, attrs, out: ops.elementwise("relu", x[0]),
    "nn.softmax": lambda x, attrs, out: ops.scan("softmax", x[0], int(attrs.axis)),
    "nn.max_pool2d": lambda x, attrs, out: max_pool(x[0], attrs),
    "nn.layer_norm": _layer_norm,
    "transpose": lambda x, attrs, out: ops.transpose(x[0], attrs.axes or range(out.rank)[::-1]),
    "broadcast_to": lambda x, attrs, out: ops.broadcast(x[0], out.shape),
    "cast": _cast,
    "clip": _clip,
    "take": _take,
}


def _typed(ty: Any) -> Node:
    """A placeholder. What is no tensor of a fixed shape gets the type "other"."""
    if isinstance(ty, relay.TensorType) and ty.dtype in TYPES.values():
        if all(isinstance(dim, tvm.tir.IntImm) for dim in ty.shape):
            return ops.placeholder(ints(ty.shape), ty.dtype)
    return ops.placeholder((), "other")


def _known(call: Any, x: list[Node], out: Node) -> Node:
    name, attrs = getattr(call.op, "name", ""), call.attrs
    if any(each.dtype == "other" for each in (*x, out)):
        raise NotLiftedError
    if name in _RULES:
        return _RULES[name](x, attrs, out)
    if name in REDUCTIONS and not attrs.exclude:
        return ops.reduce(name, x[0], ints(attrs.axis or range(x[0].rank)), bool(attrs.keepdims))
    if name in ELEMENTWISE and name != "round":  # Relay's rounds ties away from zero
        return ops.elementwise(name, *x)
    raise NotLiftedError


def _lift(expr: Any, nodes: dict[Any, Node]) -> Node:
    out = _typed(expr.checked_type)
    if isinstance(expr, relay.Constant) and out.dtype != "other":
        return ops.const(expr.data.numpy())
    rebuild: Callable[[list[Any]], Any]
    if isinstance(expr, relay.Call):
        operands, rebuild = expr.args, lambda x: relay.Call(expr.op, x, expr.attrs, span=expr.span)
    elif isinstance(expr, relay.Tuple):
        operands, rebuild = expr.fields, relay.Tuple
    elif isinstance(expr, relay.TupleGetItem):
        operands, rebuild = [expr.tuple_value], lambda x: relay.TupleGetItem(x[0], expr.index)
    elif isinstance(expr, relay.Constant):
        operands, rebuild = [], lambda x: expr
    else:
        raise Int8CudaError(
            f"cannot partition a function that has {type(expr).__name__} in it. "
            "Apply relay.transform.ToGraphNormalForm, or build it without partitioning."
        )
    x = [nodes[operand] for operand in operands]
    try:
        node = _known(expr, x, out) if isinstance(expr, relay.Call) else out
        if node is not out and (node.shape, node.dtype) == (out.shape, out.dtype):
            return node
    except (NotLiftedError, ops.GraphError):
        pass
    return Node("foreign", tuple(x), out.shape, out.dtype, {"rebuild": rebuild})


def lift(function: Any) -> Graph:
    nodes = {param: _typed(param.checked_type) for param in function.params}
    inputs = {str(i): node for i, node in enumerate(nodes.values())}
    stack = [function.body]
    while stack:
        expr = stack[-1]
        operands = (
            [expr.tuple_value]
            if isinstance(expr, relay.TupleGetItem)
            else getattr(expr, "args", None) or getattr(expr, "fields", ())
        )
        if waiting := [operand for operand in operands if operand not in nodes]:
            stack += waiting
        elif stack.pop() not in nodes:
            nodes[expr] = _lift(expr, nodes)
    return Graph(inputs, {"result": nodes[function.body]})
