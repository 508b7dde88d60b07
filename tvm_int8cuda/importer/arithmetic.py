"""Converters for elementwise operators and reductions."""

import functools

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..graph.reference import reduced_in
from ..problems.elementwise import ELEMENTWISE
from ..support import dims
from .layout import flip
from .operator import TYPES, Operator, converts

_SAME_MEANING = {entry.onnx: name for name, entry in ELEMENTWISE.items() if entry.onnx}


@converts(*_SAME_MEANING)
def _same_meaning(op: Operator) -> Node:
    return ops.elementwise(_SAME_MEANING[op.proto.op_type], *op.inputs)


@converts("Sign")
def _sign(op: Operator) -> Node:
    if op[0].dtype.startswith("uint"):  # TVM's sign has a -1, which no unsigned type holds
        return ops.elementwise("minimum", op[0], 1)
    return ops.elementwise("sign", op[0])


@converts("Greater", "GreaterOrEqual")
def _greater(op: Operator) -> Node:
    return ops.elementwise("less" if op.proto.op_type == "Greater" else "less_equal", op[1], op[0])


@converts("Xor")
def _xor(op: Operator) -> Node:
    return ops.elementwise("logical_not", ops.elementwise("equal", op[0], op[1]))


@converts("Min", "Max", "Sum", "Mean")
def _variadic(op: Operator) -> Node:
    name = {"Min": "minimum", "Max": "maximum"}.get(op.proto.op_type, "add")
    result = functools.reduce(functools.partial(ops.elementwise, name), op.inputs)
    return ops.divide(result, len(op.inputs)) if op.proto.op_type == "Mean" else result


@converts("Pow")
def _power(op: Operator) -> Node:
    if "float" in (dtype := op[0].dtype):
        return ops.elementwise("power", op[0], ops.cast(op[1], dtype))
    power = ops.elementwise("power", *(ops.cast(x, "float64") for x in op.inputs))
    # CUDA's pow can fall just short of a whole number, and the cast would then drop a whole one.
    whole = ops.elementwise("round", power)
    gap, size = (ops.elementwise("abs", x) for x in (ops.subtract(power, whole), power))
    is_whole = ops.elementwise("less_equal", gap, ops.multiply(size, 2.0**-50))
    return ops.cast(ops.elementwise("where", is_whole, whole, power), dtype)


@converts("Mod")
def _modulo(op: Operator) -> Node:
    """With the sign of the dividend if fmod is set, and else of the divisor."""
    dtype = op[0].dtype
    if "float" not in dtype:
        return ops.elementwise("mod" if op.attribute("fmod") else "floor_mod", op[0], op[1])
    # TVM's floor_mod of floats is a - b * floor(a / b), which is inexact, and NaN if b is infinite.
    a, b = (ops.cast(x, reduced_in(dtype)) for x in (op[0], op[1]))
    rest = ops.elementwise("mod", a, b)
    if not op.attribute("fmod"):
        differ = ops.elementwise("less", ops.multiply(rest, ops.elementwise("sign", b)), 0)
        rest = ops.elementwise("where", differ, ops.add(rest, b), rest)
    return ops.cast(rest, dtype)


@converts("Reciprocal")
def _reciprocal(op: Operator) -> Node:
    return ops.divide(1, op[0])


@converts("Identity")
def _identity(op: Operator) -> Node:
    return op[0]


@converts("Dropout")
def _dropout(op: Operator) -> list[Node]:
    ops.require(not any(op.numbers(2, default=[])), "training mode is not supported")
    return [op[0], ops.broadcast(ops.const(True), op[0].shape)]


@converts("Cast", "CastLike")
def _cast(op: Operator) -> Node:
    return ops.cast(op[0], op[1].dtype if op.optional(1) else TYPES[op.attribute("to")])


def clip(x: Node, low: Node | float | None, high: Node | float | None) -> Node:
    x = x if low is None else ops.elementwise("maximum", x, low)
    return x if high is None else ops.elementwise("minimum", x, high)


@converts("Clip")
def _clip(op: Operator) -> Node:
    return clip(op[0], op.optional(1) or op.attribute("min"), op.optional(2) or op.attribute("max"))


def leaky(x: Node, slope: Node | float) -> Node:
    return ops.elementwise("where", ops.elementwise("less", x, 0), ops.multiply(x, slope), x)


@converts("LeakyRelu", "PRelu")
def _leaky_relu(op: Operator) -> Node:
    return leaky(op[0], op.optional(1) or op.attribute("alpha", 0.01))


@converts("HardSigmoid", "HardSwish")
def _hard_sigmoid(op: Operator) -> Node:
    is_swish = op.proto.op_type == "HardSwish"
    slope = 1 / 6 if is_swish else op.attribute("alpha", 0.2)
    gate = clip(ops.add(ops.multiply(op[0], slope), op.attribute("beta", 0.5)), 0, 1)
    return ops.multiply(op[0], gate) if is_swish else gate


@converts("Swish")
def swish(op: Operator, default_alpha: float = 1.0) -> Node:
    gate = ops.elementwise("sigmoid", ops.multiply(op[0], op.attribute("alpha", default_alpha)))
    return ops.multiply(op[0], gate)


@converts("Gelu")
def gelu(op: Operator) -> Node:
    return ops.elementwise("gelu_tanh" if op.attribute("approximate") == "tanh" else "gelu", op[0])


@converts("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def _reduce(op: Operator) -> Node:
    x, axes, keep = op[0], op.numbers(1, "axes"), bool(op.attribute("keepdims", 1))
    if not axes and not op.attribute("noop_with_empty_axes"):
        axes = range(x.rank)
    return ops.reduce(op.proto.op_type[6:].lower(), x, axes, keep) if axes else x


@converts("CumSum")
def _cumulative_sum(op: Operator) -> Node:
    axis = ops.axis_of(op[0], op.numbers(1)[0])
    x = flip(op[0], axis) if op.attribute("reverse") else op[0]
    if op.attribute("exclusive"):  # subtracting each element again would lose the small ones
        widths = [(int(each == axis), 0) for each in range(x.rank)]
        x = ops.slice_(ops.pad(x, widths, 0), axis, 0, x.shape[axis])
    sums = ops.cast(ops.scan("cumsum", ops.cast(x, reduced_in(x.dtype)), axis), x.dtype)
    return flip(sums, axis) if op.attribute("reverse") else sums


@converts("Range")
def _range(op: Operator) -> Node:
    (start,), (limit,), (step,) = map(op.numbers, range(3))
    ops.require(step != 0, "its step is 0")
    if dims.symbols(x for x in (start, limit, step) if not isinstance(x, float)):
        ops.require_size(isinstance(step, int), "the step of a range must be fixed")
        length = dims.quotient((limit - start) * (1 if step > 0 else -1) + abs(step) - 1, abs(step))
    else:
        length = max(int(np.ceil((limit - start) / step)), 0)
    counted = ops.cast(ops.arange(length), op[0].dtype)
    counted = counted if step == 1 else ops.multiply(counted, step)
    return counted if start == 0 else ops.add(counted, ops.reshape(op[0], ()))
