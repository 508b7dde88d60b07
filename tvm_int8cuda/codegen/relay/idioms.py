"""Recognizes quantization that a Relay front end, or emit.py, has spelled out in arithmetic."""

import numpy as np

from ...graph import ops
from ...graph.ir import VIEWS, Node
from ...graph.pattern import Op, rule
from ...graph.reading import NotLiftedError, zero_as
from ...problems.base import BYTES
from ...support import dims

_WIDE = ("int32", "int64")


def _name(node: Node) -> str:
    """Relay's, for an operator that the graph has no equal of."""
    return node.attrs["name"] if node.op == "foreign" else node.op


def _same(one: Node, other: Node) -> bool:
    if one is other or (one.scalar is not None and one.scalar == other.scalar):
        return True
    alike = one.inputs and one.op != "foreign" and (one.op, one.attrs) == (other.op, other.attrs)
    return (
        bool(alike)
        and (one.shape, one.dtype) == (other.shape, other.dtype)
        and all(map(_same, one.inputs, other.inputs))
    )


def clipped(x: Node, low: float, high: float) -> Node:
    limits = np.finfo(x.dtype) if "float" in x.dtype else np.iinfo(x.dtype)
    raised = ops.elementwise("maximum", x, low) if low > float(limits.min) else x
    return ops.elementwise("minimum", raised, high) if high < float(limits.max) else raised


def is_move(x: Node) -> bool:
    """A view, but not the one that gives a batched product its leading axes back."""
    return x.op in VIEWS and not (x.op == "reshape" and x.inputs[0].op.endswith("matmul"))


def _widens_bytes(x: Node) -> bool:
    """Into a type that holds them and their differences. Arithmetic in the others wraps."""
    return x.op == "cast" and x.inputs[0].dtype in BYTES and x.dtype in ("int16", *_WIDE)


def as_float(x: Node, plus: float = 0) -> Node:
    """Integers plus a number, made float right after their product, where an epilogue can do it."""
    first, second = (*x.inputs, x, x)[:2]
    if is_move(x):
        return ops.same_view(as_float(first, plus), x)
    if _widens_bytes(x):
        floats = ops.dequantize(first, ops.const(1, "float32"), ops.const(0, first.dtype))
        return ops.add(floats, plus) if plus else floats
    if x.op == "cast" and first.dtype == "int32" and x.dtype == "int64":
        return as_float(first, plus)
    if x.op == "relu":
        return ops.elementwise("maximum", as_float(first, plus), plus)
    if x.op in ("maximum", "minimum") and second.is_constant and x.shape == first.shape:
        bound = np.unique(second.value)
        if bound.size == 1:
            return ops.elementwise(x.op, as_float(first, plus), bound.item() + plus)
    if x.op == "multiply" and second.scalar and x.dtype in _WIDE:
        return ops.multiply(as_float(first, plus / second.scalar), second.scalar)
    if x.op == "add" and x.dtype in _WIDE and not (first.is_constant or second.is_constant):
        return ops.add(as_float(first, plus), as_float(second))
    return ops.add(ops.cast(x, "float32"), plus) if plus else ops.cast(x, "float32")


def _quantization(x: Node) -> tuple[Node, Node, Node] | None:
    """Floats, scale and zero point, if x is their quantization before it saturates."""
    zero = ops.const(0, "int32")
    if x.op == "quantize":
        return x.inputs[0], x.inputs[1], x.inputs[2]
    if _name(x) == "fixed_point_multiply":
        attrs = x.attrs["attributes"]
        scale = 2.0 ** (31 - attrs.shift) / attrs.multiplier
        return as_float(x.inputs[0]), ops.const(scale, "float32"), zero
    if _name(x) == "right_shift" and x.inputs[0].op == "add" and (bits := x.inputs[1].scalar):
        sums, half = x.inputs[0].inputs
        if half.scalar == 2 ** (bits - 1):  # ties go up, and half a unit more leaves none
            return as_float(sums, 0.5), ops.const(2**bits, "float32"), zero
    if x.op == "add" and x.dtype == "float32":
        x, zero = x.inputs
    if _name(x) != "round" or x.dtype != "float32":
        return None
    ratio = x.inputs[0]
    if ratio.op == "divide" and ratio.inputs[0].shape == x.shape:
        return ratio.inputs[0], ratio.inputs[1], zero
    if ratio.op == "multiply" and (ratio.inputs[1].scalar or 0) > 0:
        return ratio.inputs[0], ops.const(1 / ratio.inputs[1].scalar, "float32"), zero
    return ratio, ops.const(1, "float32"), zero


def narrowed(x: Node, dtype: str) -> Node:
    """A cast to bytes. After a rounding and a clip, all three are one quantization."""
    source, limits = x, np.iinfo(dtype)
    low, high = -np.inf, np.inf
    while source.op == "cast" and source.dtype in _WIDE:
        source = source.inputs[0]
    if source.op == "minimum" and source.inputs[1].scalar is not None:
        source, high = source.inputs[0], source.inputs[1].scalar
    if source.op == "maximum" and source.inputs[1].scalar is not None:
        source, low = source.inputs[0], source.inputs[1].scalar
    fits = limits.min <= low <= high <= limits.max and low % 1 == high % 1 == 0
    if not (fits and (found := _quantization(source))):
        return ops.cast(x, dtype)
    floats, scale, zero = found
    return clipped(ops.quantize(floats, scale, zero_as(zero, dtype)), low, high)


def saturated(x: Node, low: float, high: float) -> Node:
    """A clip. relay.quantize leaves many of its bytes in the wide type that they were rounded in."""
    plain = clipped(x, low, high)
    if x.op == "quantize" or not -128 <= low < 0 < high <= 127 or not _quantization(x):
        return plain
    try:
        return ops.cast(narrowed(plain, "int8"), x.dtype) if low % 1 == high % 1 == 0 else plain
    except NotLiftedError:  # the zero point does not fit
        return plain


@rule(Op("multiply", Op("dequantize", "values", 1, "zero", named="floats"), "scale"))
def _dequantization(node: Node, floats: Node, values: Node, zero: Node, scale: Node) -> Node | None:
    fits = floats.shape == node.shape and floats.dtype == "float32"
    return ops.dequantize(values, scale, zero) if fits else None


def product(a: Node, b: Node) -> Node:
    """Bytes, less a zero point, times a scale, are a dequantization."""
    return _dequantization(plain := ops.multiply(a, b)) or plain


def to_float(x: Node) -> Node:
    """A cast of integers."""
    wide, zero = x.inputs if x.op == "subtract" else (x, ops.const(0, x.dtype))
    values = wide.inputs[0] if _widens_bytes(wide) else x if wide is x else None
    if values and values.dtype in BYTES and values.shape == x.shape and not values.is_constant:
        return ops.dequantize(values, ops.const(1, "float32"), zero_as(zero, values.dtype))
    return as_float(x)


def choice(condition: Node, yes: Node, no: Node) -> Node:
    """A `where`, which may be rounding with ties to even."""
    if _name(no) == "round" and yes.op == "multiply" and _name(yes.inputs[0]) == "round":
        x = no.inputs[0]
        tie = ops.elementwise("equal", ops.subtract(x, ops.elementwise("floor", x)), 0.5)
        halved = _same(yes.inputs[0].inputs[0], ops.multiply(x, 0.5))
        if halved and yes.inputs[1].scalar == 2 and _same(condition, tie):
            return ops.elementwise("round", x)
    return ops.elementwise("where", condition, yes, no)


def dynamic_params(scale: Node, zero: Node) -> Node | None:
    """If these two are what DynamicQuantizeLinear computes from some tensor."""
    x = zero
    while x.inputs and x.op != "min":
        x = x.inputs[0]
    if x.op != "min" or (x := x.inputs[0]).dtype != "float32":
        return None
    low, high = (
        ops.elementwise(bound, ops.reduce(bound[:3], x, range(x.rank), keep=False), 0)
        for bound in ("minimum", "maximum")
    )
    spread = ops.divide(ops.subtract(high, low), 255)
    unit = ops.elementwise("where", ops.elementwise("equal", low, high), 1, spread)
    shift = ops.elementwise("round", ops.divide(ops.elementwise("negative", low), unit))
    if _same(scale, unit) and _same(zero, ops.elementwise("minimum", shift, 255)):
        return ops.make("dynamic_params", [x], (2,), "float32")
    return None


def lookup(table: Node, indices: Node, axis: int) -> Node:
    """A `take` that clips. from_onnx first turns negative indices round, which ours does itself."""
    rows = dims.largest(table.shape[axis])
    if indices.op == "where":
        given = indices.inputs[2]
        negative = ops.elementwise("less", given, 0)
        if _same(indices, ops.elementwise("where", negative, ops.add(given, rows), given)):
            return ops.take(table, given, axis)
    return ops.take(table, clipped(indices, 0, rows - 1), axis)
