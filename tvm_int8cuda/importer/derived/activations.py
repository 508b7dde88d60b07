"""Converters for elementwise operators that take a few of the graph's."""

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ..arithmetic import gelu, swish
from ..operator import Operator, converts


def _below(x: Node | float, y: Node | float, then: Node | float, otherwise: Node | float) -> Node:
    return ops.elementwise("where", ops.elementwise("less", x, y), then, otherwise)


@converts("Elu", "Selu", "Celu")
def _exponential_linear(op: Operator) -> Node:
    x, kind = op[0], op.proto.op_type
    alpha = op.attribute("alpha", 1.6732632423543772 if kind == "Selu" else 1.0)
    curve = ops.elementwise("expm1", ops.divide(x, alpha) if kind == "Celu" else x)
    y = _below(x, 0, ops.multiply(curve, alpha), x)
    return ops.multiply(y, op.attribute("gamma", 1.0507009873554805)) if kind == "Selu" else y


@converts("Mish")
def _mish(op: Operator) -> Node:
    return ops.multiply(op[0], ops.elementwise("tanh", ops.elementwise("softplus", op[0])))


@converts("Softsign")
def _softsign(op: Operator) -> Node:
    return ops.divide(op[0], ops.add(ops.elementwise("abs", op[0]), 1))


@converts("ThresholdedRelu")
def _thresholded_relu(op: Operator) -> Node:
    return _below(op.attribute("alpha", 1.0), op[0], op[0], 0)


@converts("Shrink")
def _shrink(op: Operator) -> Node:
    x = op[0] if "float" in op[0].dtype else ops.cast(op[0], "float64")
    bias, limit = op.attribute("bias", 0.0), op.attribute("lambd", 0.5)
    y = _below(x, -limit, ops.add(x, bias), _below(limit, x, ops.subtract(x, bias), 0))
    return ops.cast(y, op[0].dtype)


@converts("SwiGLU", "GeGLU")
def _gated(op: Operator) -> Node:
    return ops.multiply(swish(op) if op.proto.op_type == "SwiGLU" else gelu(op), op[1])


@converts("IsInf")
def _is_infinite(op: Operator) -> Node:
    above, below = (
        ops.elementwise("equal", op[0], value if op.attribute(f"detect_{side}", 1) else np.nan)
        for side, value in (("positive", np.inf), ("negative", -np.inf))
    )
    return ops.elementwise("logical_or", above, below)


def complement(x: Node) -> Node:
    """Every bit flipped, which turns the order of integers around."""
    return ops.subtract(np.iinfo(x.dtype).max if x.dtype.startswith("uint") else -1, x)


@converts("BitwiseNot")
def _bitwise_not(op: Operator) -> Node:
    return complement(op[0])


@converts("BitShift")
def _shift(op: Operator) -> Node:
    """By a power of two, as CUDA and TVM leave a shift past the type's width undefined."""
    bits = np.iinfo(op[0].dtype).bits
    ops.require(bits < 64, "shifts of int64 are not supported")
    x, places = (ops.cast(each, "int64") for each in op.inputs)
    places = _below(places, 0, bits, ops.elementwise("minimum", places, bits))
    factor = ops.take(ops.const(2 ** np.arange(bits + 1)), places, 0)
    if op.attribute("direction") == "LEFT":
        return ops.cast(ops.multiply(x, factor), op[0].dtype)
    whole = ops.subtract(x, ops.elementwise("floor_mod", x, factor))
    return ops.cast(ops.divide(whole, factor), op[0].dtype)


@converts("OneHot")
def _one_hot(op: Operator) -> Node:
    (depth,), indices = op.numbers(1), ops.cast(op[0], "int64")
    depth, axis = int(depth), op.attribute("axis", -1) % (indices.rank + 1)
    indices = _below(indices, 0, ops.add(indices, depth), indices)
    indices = ops.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    is_hot = ops.elementwise("equal", indices, ops.along(ops.arange(depth), axis, indices))
    off, on = (ops.reshape(ops.slice_(op[2], 0, place, 1), ()) for place in (0, 1))
    return ops.elementwise("where", is_hot, on, off)
