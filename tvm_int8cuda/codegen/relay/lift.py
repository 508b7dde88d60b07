"""Reads a Relay function into a graph. What it does not know stays as it was."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import relay

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.reading import NotLiftedError, ints
from ...importer.operator import TYPES
from ...problems.base import BYTES
from ...support.errors import Int8CudaError
from .rules import ITEM_RULES, RULES

PRODUCTS = tuple(
    f"{dialect}.{op}"
    for dialect in ("nn", "qnn")
    for op in ("dense", "matmul", "batch_matmul", "conv2d", "conv2d_transpose", "conv1d", "conv3d")
)


def operands_of(expr: Any) -> Sequence[Any]:
    if isinstance(expr, relay.TupleGetItem):
        return [expr.tuple_value]
    return getattr(expr, "args", None) or getattr(expr, "fields", ())


def name_of(expr: Any) -> str:
    """The operator's, if it is a call of one."""
    return expr.op.name if isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op) else ""


def _free_axes(ty: Any) -> list[int]:
    shape = getattr(ty, "shape", ())
    return [axis for axis, dim in enumerate(shape) if not isinstance(dim, tvm.tir.IntImm)]


def _typed(ty: Any) -> Node:
    """A placeholder. What is no tensor of a fixed shape gets the type "other"."""
    if isinstance(ty, relay.TensorType) and ty.dtype in TYPES.values() and not _free_axes(ty):
        return ops.placeholder(ints(ty.shape), ty.dtype)
    return ops.placeholder((), "other")


def _rebuilder(expr: Any) -> Callable[[list[Any]], Any]:
    if isinstance(expr, relay.Call):
        return lambda x: relay.Call(expr.op, x, expr.attrs, span=expr.span)
    if isinstance(expr, relay.TupleGetItem):
        return lambda x: relay.TupleGetItem(x[0], expr.index)
    if isinstance(expr, relay.Tuple | relay.Constant):
        return relay.Tuple if isinstance(expr, relay.Tuple) else lambda x: expr
    raise Int8CudaError(
        f"cannot partition a function that has {type(expr).__name__} in it. "
        "relay.transform.ToGraphNormalForm removes a Let; anything else builds unpartitioned."
    )


class _Reader:
    def __init__(self, params: Sequence[Any]) -> None:
        self.nodes = {param: _typed(param.checked_type) for param in params}
        self._params = params

    def read(self, root: Any) -> Node:
        """Not recursive: graphs are deep."""
        stack = [root]
        while stack:
            expr = stack[-1]
            if waiting := [operand for operand in operands_of(expr) if operand not in self.nodes]:
                stack += waiting
            elif stack.pop() not in self.nodes:
                self.nodes[expr] = self._node(expr)
        return self.nodes[root]

    def _tensors(self, call: Any) -> list[Node]:
        groups = (x.fields if isinstance(x, relay.Tuple) else [x] for x in call.args)
        found = [self.nodes[each] for group in groups for each in group]
        if any(each.dtype == "other" for each in found):
            raise NotLiftedError
        return found

    def _known(self, expr: Any, out: Node) -> Node:
        if isinstance(expr, relay.Constant):
            return ops.const(expr.data.numpy())
        if isinstance(expr, relay.TupleGetItem):
            whole = expr.tuple_value
            if isinstance(whole, relay.Tuple):
                return self.nodes[whole.fields[expr.index]]
            if rule := ITEM_RULES.get(name_of(whole)):
                outs = list(map(_typed, whole.checked_type.fields))
                return rule(self._tensors(whole), whole.attrs, outs, expr.index)
        if name_of(expr) not in RULES:
            raise NotLiftedError
        return RULES[name_of(expr)](self._tensors(expr), expr.attrs, out)

    def _node(self, expr: Any) -> Node:
        out, rebuild, name = _typed(expr.checked_type), _rebuilder(expr), name_of(expr)
        if name in PRODUCTS and _free_axes(expr.checked_type):
            self._refuse_free_sizes(name)
        with contextlib.suppress(NotLiftedError, ops.GraphError):
            node = self._known(expr, out) if out.dtype != "other" else out
            if node is not out and (node.shape, node.dtype) == (out.shape, out.dtype):
                return node
        x = tuple(self.nodes[operand] for operand in operands_of(expr))
        if name and x and out.dtype != "other" and all(each.is_constant for each in x):
            constants = [relay.const(each.value, each.dtype) for each in x]
            folded = relay.transform.FoldConstantExpr(rebuild(constants), tvm.IRModule())
            if isinstance(folded, relay.Constant):
                return ops.const(folded.data.numpy())
        attrs = {"rebuild": rebuild, "name": name, "attributes": name and expr.attrs}
        attrs["is_tuple"] = isinstance(expr, relay.Tuple)
        return Node("foreign", x, out.shape, out.dtype, attrs)

    def _refuse_free_sizes(self, operator: str) -> None:
        free = (
            f"axis {axis} of input {param.name_hint!r}"
            for param in self._params
            for axis in _free_axes(param.checked_type)
        )
        raise Int8CudaError(
            f"{next(free, f'a dimension of {operator}')} is free, and under TVM 0.19 our kernels need "
            "fixed sizes. Import the model with fixed shapes, and apply DynamicToStatic."
        )


def lift_outputs(params: Sequence[Any], outputs: Mapping[str, Any]) -> Graph:
    reader = _Reader(params)
    inputs = {str(i): node for i, node in enumerate(reader.nodes.values())}
    graph = Graph(inputs, {name: reader.read(expr) for name, expr in outputs.items()})
    left = (node for node in graph.find("foreign") if node.attrs["name"] in PRODUCTS)
    for name in dict.fromkeys(node.attrs["name"] for node in left if node.inputs[0].dtype in BYTES):
        graph.notes.append(f"an int8 {name} is left to TVM: no kernel of ours takes its form")
    return graph


def lift(function: Any) -> Graph:
    return lift_outputs(function.params, {"result": function.body})
