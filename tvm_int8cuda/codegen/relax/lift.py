"""Reads a run of Relax bindings into a graph. What it does not know stays as it was."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from ...graph import ops
from ...graph.ir import Node
from ...graph.reading import NotLiftedError, convolution, ints, max_pool, zero_as, zeros_for
from ...importer.operator import TYPES
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS
from ...support import dims
from ...support.dims import Dim, Symbol

DEFAULT_LIMIT = 32768  # for a symbolic size that has no tir_var_upper_bound


def _layer_norm(x: list[Node], attrs: Any, out: Node) -> Node:
    if ints(attrs.axes) not in ((-1,), (out.rank - 1,)) or not (attrs.center and attrs.scale):
        raise NotLiftedError
    return ops.layer_norm(x[0], x[1], x[2], attrs.epsilon)


def _rms_norm(x: list[Node], attrs: Any, out: Node) -> Node:
    if ints(attrs.axes) not in ((-1,), (out.rank - 1,)):
        raise NotLiftedError
    return ops.layer_norm(x[0], x[1], ops.const(0, out.dtype), attrs.epsilon, "rms_norm")


def _quantize(x: list[Node], attrs: Any, out: Node) -> Node:
    scale, zero = (ops.along(each, int(attrs.axis), x[0]) for each in x[1:])
    return ops.quantize(x[0], scale, zero_as(zero, out.dtype))


def _dequantize(x: list[Node], attrs: Any, out: Node) -> Node:
    scale, zero = (ops.along(each, int(attrs.axis), x[0]) for each in x[1:])
    return ops.cast(ops.dequantize(x[0], scale, zero_as(zero, x[0].dtype)), out.dtype)


def _take(x: list[Node], attrs: Any, out: Node) -> Node:
    if attrs.axis is None or attrs.mode != "fast":
        raise NotLiftedError
    return ops.take(x[0], x[1], int(attrs.axis))


def _reshape(x: list[Node], attrs: Any, out: Node) -> Node:
    return ops.reshape(x[0], out.shape)


# Each takes the tensor operands, the attributes, and a placeholder of the result's type.
_RULES: dict[str, Callable[[list[Node], Any, Node], Node]] = {
    **dict.fromkeys(("reshape", "squeeze", "expand_dims", "flatten"), _reshape),
    "astype": lambda x, attrs, out: ops.cast(x[0], out.dtype),
    "permute_dims": lambda x, attrs, out: ops.transpose(x[0], attrs.axes or range(out.rank)[::-1]),
    "broadcast_to": lambda x, attrs, out: ops.broadcast(x[0], out.shape),
    "matmul": lambda x, attrs, out: ops.matmul(*x, *zeros_for(x, out)),
    "softmax": lambda x, attrs, out: ops.scan("softmax", x[0], int(attrs.axis)),
    "square": lambda x, attrs, out: ops.multiply(x[0], x[0]),
    "rsqrt": lambda x, attrs, out: ops.divide(1, ops.elementwise("sqrt", x[0])),
    "conv2d": lambda x, attrs, out: convolution(x[0], x[1], attrs, zeros_for(x, out)),
    "max_pool2d": lambda x, attrs, out: max_pool(x[0], attrs),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "take": _take,
}


class Lifter:
    def __init__(self, upper_bounds: Mapping[str, Any]) -> None:
        self.symbols: dict[Symbol, Any] = {}
        self.inputs: dict[Any, Node] = {}  # variables from outside the run
        self.nodes: dict[Any, Node] = {}
        self._upper_bounds = upper_bounds

    def _dim(self, expr: Any) -> Dim:
        if isinstance(expr, tirx.IntImm):
            return int(expr)
        if isinstance(expr, tirx.Add | tirx.Mul):
            a, b = self._dim(expr.a), self._dim(expr.b)
            return a + b if isinstance(expr, tirx.Add) else a * b
        if not isinstance(expr, tvm.ir.Var):
            raise NotLiftedError
        symbol = next((s for s, known in self.symbols.items() if known.same_as(expr)), None)
        if symbol is None:
            limit = int(self._upper_bounds.get(expr.name, DEFAULT_LIMIT))
            symbol = Symbol(len(self.symbols), limit)
            self.symbols[symbol] = expr
        return dims.variable(symbol)

    def _typed(self, ty: Any) -> Node:
        """A placeholder. What is no tensor of a known type and shape gets the type "other"."""
        if isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr):
            try:
                if str(ty.dtype) in TYPES.values():
                    return ops.placeholder(tuple(map(self._dim, ty.shape.values)), str(ty.dtype))
            except NotLiftedError:
                pass
        return ops.placeholder((), "other")

    def _operand(self, expr: Any) -> Node:
        if isinstance(expr, relax.Var):
            if expr not in self.nodes:
                self.nodes[expr] = self.inputs[expr] = self._typed(expr.ty)
            return self.nodes[expr]
        if isinstance(expr, tvm.ir.GenericConst) and self._typed(expr.ty).dtype != "other":
            return ops.const(np.asarray(expr.value.numpy()))
        raise NotLiftedError

    def _known(self, value: Any, out: Node) -> Node:
        if not isinstance(value, relax.Call):
            return self._operand(value)
        name = getattr(value.op, "name", "").removeprefix("relax.").removeprefix("nn.")
        x = [self._operand(arg) for arg in value.args if isinstance(arg.ty, relax.TensorType)]
        if not isinstance(value.op, tvm.ir.Op) or any(each.dtype == "other" for each in (*x, out)):
            raise NotLiftedError
        if name in _RULES:
            return _RULES[name](x, value.attrs, out)
        if name in REDUCTIONS:
            axes = ints(value.attrs.axis) if value.attrs.axis is not None else range(x[0].rank)
            return ops.reduce(name, x[0], axes, bool(value.attrs.keepdims))
        if name == "clip" and all(hasattr(bound, "value") for bound in value.args[1:]):
            low, high = (bound.value for bound in value.args[1:])
            if "float" in out.dtype:
                return ops.elementwise("minimum", ops.elementwise("maximum", x[0], low), high)
        is_native = name in ELEMENTWISE and "relax" not in ELEMENTWISE[name].lacking_in
        if is_native and len(x) == len(value.args):
            return ops.elementwise(name, *x)
        raise NotLiftedError

    def add(self, binding: Any) -> None:
        out = self._typed(binding.var.ty)
        try:
            node = self._known(binding.value, out)
            if (node.shape, node.dtype) != (out.shape, out.dtype):
                raise NotLiftedError
        except (NotLiftedError, ops.GraphError):
            free = relax.analysis.free_vars(binding.value)
            reads = [v for v in free if not isinstance(v.ty, tvm.ir.PrimType)]
            attrs = {"binding": binding, "reads": reads}
            attrs["is_tuple"] = isinstance(binding.value, relax.Tuple)
            node = Node("foreign", tuple(map(self._operand, reads)), out.shape, out.dtype, attrs)
        self.nodes[binding.var] = node
