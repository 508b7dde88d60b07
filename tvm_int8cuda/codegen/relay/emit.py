"""Writes a graph as Relay: int8 products as QNN operators, kernels as calls to our functions."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tvm
from tvm import relay

from ...graph import ops
from ...graph.ir import Graph, Node, in_order
from ...graph.reference import reduced_in
from ...passes.match import shrink
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS
from ...strategy.selection import Strategy
from ...support import dims
from ...support.errors import Int8CudaError
from ...support.names import NAME
from . import codegen, tasks
from .regions import Region, runs_of_kernels


def _number(value: float, dtype: str = "float32") -> Any:
    return relay.const(value, dtype)


def _reshape(x: Any, shape: Any) -> Any:
    return relay.reshape(x, list(shape), allowzero=True)


def _round(x: Any) -> Any:
    """Ties to even, where Relay's own `round` sends them away from zero: so it corrects those."""
    tie = relay.equal(x - relay.floor(x), _number(0.5))
    return relay.where(tie, relay.round(x * _number(0.5)) * _number(2), relay.round(x))


def _centred(x: Any, zero: Any) -> Any:
    return relay.cast(x, "int32") - relay.cast(zero, "int32")


def _rms_norm(x: Any, gamma: Any, beta: Any, epsilon: float, dtype: str) -> Any:
    wide = relay.cast(x, reduced_in(dtype))
    squares = relay.mean(wide * wide, -1, keepdims=True) + _number(epsilon, reduced_in(dtype))
    return relay.cast(wide / relay.sqrt(squares), dtype) * gamma + beta


def _dynamic_params(x: Any) -> Any:
    low, high = relay.minimum(relay.min(x), _number(0)), relay.maximum(relay.max(x), _number(0))
    scale = relay.where(relay.equal(low, high), _number(1), (high - low) / _number(255))
    return relay.stack([scale, relay.minimum(_round(relay.negative(low) / scale), _number(255))], 0)


def _window(node: Node) -> dict[str, Any]:
    window = node.attrs["window"]
    return {"strides": window.stride, "padding": window.padding, "dilation": window.dilation}


class Emitter:
    def __init__(self, strategy: Strategy | None, use_qnn: bool) -> None:
        """QNN's quantize can be partitioned later, but rounds ties away from zero if it is not."""
        self.strategy, self.use_qnn = strategy, use_qnn
        self.values: dict[Node, Any] = {}
        self._places: dict[Node, int] = {}
        self._functions: dict[Any, Any] = {}

    def value(self, node: Node) -> Any:
        """Also of a node that is only being looked at, and is in no graph."""
        if node not in self.values:
            self.values[node] = self._operator(node, [self.value(each) for each in node.inputs])
        return self.values[node]

    def emit(self, graph: Graph, merge: bool = True) -> list[Any]:
        """Without `merge` each kernel has a function of its own, which a profile can time."""
        self._places = {node: place for place, node in enumerate(graph.nodes())}
        for kernels in runs_of_kernels(graph) if merge else ([k] for k in graph.find("kernel")):
            if not self.strategy:
                raise Int8CudaError(
                    f"Relay has no operator for the {kernels[0].attrs['problem'].op} of "
                    f"{kernels[0].name!r}. Use tvm_int8cuda.compile, which has."
                )
            region = Region(graph, kernels, self.strategy, tasks.workspace_of)
            self._emit_nodes(region.inputs)
            self._emit_region(region)
        self._emit_nodes(graph.outputs.values())
        return [self.values[node] for node in graph.outputs.values()]

    def _emit_nodes(self, roots: Iterable[Node]) -> None:
        for node in in_order(roots, skip=self.values.__contains__):
            value = self.value(node)
            if isinstance(value, relay.Call) and node.op != "foreign" and node in self._places:
                self.values[node] = self._marked(value, node)

    def _marked(self, call: Any, node: Node) -> Any:
        """Its span's line is the node's place in the graph, which tells `inspect` its name."""
        span = tvm.ir.Span(tvm.ir.SourceName(NAME), self._places[node], 0, 0, 0)
        return relay.Call(call.op, call.args, call.attrs, span=span)

    def _operator(self, node: Node, x: list[Any]) -> Any:
        op, attrs, dtype, shape = node.op, node.attrs, node.dtype, node.shape
        if op in REDUCTIONS:
            wide = relay.cast(x[0], reduced_in(node.dtype))
            return relay.cast(getattr(relay, op)(wide, list(attrs["axes"]), keepdims=True), dtype)
        special: dict[str, Callable[[], Any]] = {
            "const": lambda: relay.const(tvm.nd.array(np.asarray(node.value, order="C"))),
            "foreign": lambda: attrs["rebuild"](x),
            "output": lambda: x[0][attrs["name"]],
            "cast": lambda: relay.cast(x[0], dtype),
            "round": lambda: relay.cast(_round(relay.cast(x[0], "float32")), dtype),
            "relu": lambda: relay.nn.relu(x[0]),
            "quantize": lambda: self._quantize(node, x),
            "dequantize": lambda: self._dequantize(node, x),
            "dynamic_params": lambda: _dynamic_params(x[0]),
            # Fused with taking a tuple's item, a reshape would become a copy.
            "reshape": lambda: _reshape(
                relay.annotation.stop_fusion(x[0]) if node.inputs[0].op == "output" else x[0], shape
            ),
            "transpose": lambda: relay.transpose(x[0], attrs["axes"]),
            "broadcast": lambda: relay.broadcast_to(x[0], shape),
            "concat": lambda: relay.concatenate(x, attrs["axis"]),
            "slice": lambda: self._slice(node, x[0]),
            "take": lambda: relay.take(*x, attrs["axis"], mode="wrap"),
            "pad": lambda: relay.nn.pad(x[0], attrs["widths"], _number(attrs["value"], dtype)),
            "arange": lambda: relay.const(np.arange(dims.largest(shape[0])), dtype),
            "cumsum": lambda: relay.cumsum(x[0], attrs["axis"]),
            "argmax": lambda: relay.cast(relay.argmax(x[0], attrs["axis"], keepdims=True), dtype),
            "softmax": lambda: relay.nn.softmax(x[0], attrs["axis"]),
            "layer_norm": lambda: relay.nn.layer_norm(*x, epsilon=attrs["epsilon"]),
            "rms_norm": lambda: _rms_norm(x[0], x[1], x[2], attrs["epsilon"], dtype),
            "max_pool": lambda: relay.nn.max_pool2d(
                x[0], attrs["window"].size, layout="NHWC", **_window(node)
            ),
            "sum_pool": lambda: (
                relay.nn.avg_pool2d(
                    x[0],
                    attrs["window"].size,
                    layout="NHWC",
                    count_include_pad=True,
                    **_window(node),
                )
                * _number(np.prod(attrs["window"].size), dtype)
            ),
            **dict.fromkeys(("matmul", "int_matmul"), lambda: self._matmul(node)),
            **dict.fromkeys(("conv", "int_conv"), lambda: self._conv(node)),
        }
        if op in special:
            return special[op]()
        if op in ELEMENTWISE and "relay" in ELEMENTWISE[op].lacking_in:
            return ELEMENTWISE[op].write_out(relay, lambda value: _number(value, dtype), *x)
        if op not in ELEMENTWISE or not hasattr(relay, op):
            raise Int8CudaError(
                f"{node.name or 'the model'} needs the operator {op}, which TVM 0.19 is not given. "
                "Use TVM 0.27."
            )
        return getattr(relay, op)(*x)

    @staticmethod
    def _slice(node: Node, x: Any) -> Any:
        axis, start, step = (node.attrs[key] for key in ("axis", "start", "step"))
        end = start + step * node.shape[axis]
        return relay.strided_slice(x, [start], [end if end >= 0 else -(2**31)], [step], axes=[axis])

    def _as_qnn(self, node: Node, x: list[Any]) -> list[Any] | None:
        """The operands of qnn.quantize or qnn.dequantize, if one scale serves all elements."""
        _, scale, zero = node.inputs
        if scale.rank or zero.rank or scale.dtype != "float32" or not self.use_qnn:
            return None
        return [x[0], x[1], self.value(ops.cast(zero, "int32"))]

    def _quantize(self, node: Node, x: list[Any]) -> Any:
        if operands := self._as_qnn(node, x):
            return relay.qnn.op.quantize(*operands, out_dtype=node.dtype)
        limits = np.iinfo(node.dtype)
        rounded = _round(relay.cast(x[0] / x[1], "float32")) + relay.cast(x[2], "float32")
        return relay.cast(relay.clip(rounded, limits.min, limits.max), node.dtype)

    def _dequantize(self, node: Node, x: list[Any]) -> Any:
        if operands := self._as_qnn(node, x):
            return relay.qnn.op.dequantize(*operands)
        values = relay.cast(_centred(x[0], x[2]), "float32") * relay.cast(x[1], "float32")
        return relay.cast(values, node.dtype)

    def _qnn_params(self, node: Node) -> list[Any] | None:
        """Zero points and scales for a QNN operator, if it can take them."""
        zeros = [shrink(zero) for zero in node.inputs[2:]]
        if not zeros or any(zero.size != 1 for zero in zeros):
            return None
        scalars = [self.value(ops.cast(ops.reshape(zero, ()), "int32")) for zero in zeros]
        return [*scalars, _number(1), _number(1)]

    def _widened(self, node: Node) -> list[Node]:
        if len(node.inputs) == 2:
            return list(node.inputs)
        return [ops.centred(node.inputs[i], node.inputs[i + 2]) for i in (0, 1)]

    def _matmul(self, node: Node) -> Any:
        params, dense = self._qnn_params(node), node.inputs[1].rank == 2
        if params and not dense and not all(zero.is_constant for zero in node.inputs[2:]):
            params = None
        a, b = node.inputs[:2] if params else self._widened(node)
        b = ops.swap_last(b)
        if dense:
            operands = self.value(ops.reshape(a, (-1, a.shape[-1]))), self.value(b)
            if params:
                return _reshape(
                    relay.qnn.op.dense(*operands, *params, units=b.shape[0]), node.shape
                )
            out = relay.nn.dense(*operands)
        else:
            stacked = (ops.broadcast(x, (*node.shape[:-2], *x.shape[-2:])) for x in (a, b))
            batches = [self.value(ops.reshape(x, (-1, *x.shape[-2:]))) for x in stacked]
            multiply = relay.qnn.op.batch_matmul if params else relay.nn.batch_matmul
            out = multiply(*batches, *params or ())
        return _reshape(out, node.shape)

    def _conv(self, node: Node) -> Any:
        how = {
            **_window(node),
            "groups": node.attrs["groups"],
            "channels": node.shape[3],
            "kernel_size": node.attrs["window"].size,
        }
        params = self._qnn_params(node)
        if params and node.attrs["groups"] == 1:
            x, w = map(self.value, (node.inputs[0], ops.transpose(node.inputs[1], (1, 2, 3, 0))))
            return relay.qnn.op.conv2d(
                x, w, *params, data_layout="NHWC", kernel_layout="HWIO", **how
            )
        x, w = (self.value(ops.to_nchw(each)) for each in self._widened(node))
        return relay.transpose(relay.nn.conv2d(x, w, **how), (0, 2, 3, 1))

    def _emit_region(self, region: Region) -> None:
        name = codegen.name_of(region)
        if name not in self._functions:
            self._functions[name] = codegen.function_for(region)
        call = relay.Call(self._functions[name], [self.value(x) for x in region.inputs])
        call = self._marked(call, region.kernels[0])
        self.values.update({kernel: {} for kernel in region.kernels})
        for i, (kernel, output) in enumerate(region.results):
            self.values[kernel][output] = relay.TupleGetItem(call, i)


def to_module(
    graph: Graph, strategy: Strategy | None = None, names: list[str] | None = None
) -> Any:
    """Its parameters have these names, or the graph's own."""
    emitter = Emitter(strategy, use_qnn=strategy is None)
    for name, node in zip(names or graph.inputs, graph.inputs.values(), strict=True):
        emitter.values[node] = relay.var(name, shape=node.shape, dtype=node.dtype)
    params, outputs = list(emitter.values.values()), emitter.emit(graph, merge=False)
    main = relay.Function(params, outputs[0] if len(outputs) == 1 else relay.Tuple(outputs))
    return relay.transform.InferType()(tvm.IRModule.from_expr(main))
