"""Writes a graph as Relax: plain operators as themselves, kernels as calls to composite functions."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx

from ...backends.tir.shader import shader
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...graph.reference import reduced_in
from ...problems import Product, Program, Window
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS, extremes
from ...strategy.choice import Choice
from ...strategy.selection import Strategy
from ...support import dims
from ...support.dims import Symbol
from ...support.names import CHECKED_INDICES, NAME
from .. import dispatch
from ..fusion_cuts import fusion_cuts
from .provenance import variable_name

CHOICE = "int8cuda.choice"  # the attribute that tells the code generator what to build
REFERENCE = f"{NAME}.reference"  # see composite.py

R = relax.op
_RUN_IN_FP16 = ("transpose", "broadcast", "concat", "slice", "take", "pad", "where", "matmul")
_OPAQUE = 8


def _quantize(x: Any, scale: Any, zero: Any, dtype: str, divided_in: str) -> Any:
    limits, quotient = np.iinfo(dtype), R.divide(x, scale)
    if divided_in == "float16":
        quotient = R.astype(R.astype(quotient, divided_in), "float32")
    rounded = R.astype(R.round(quotient), "float32")
    shifted = R.add(rounded, R.astype(zero, "float32"))
    return R.astype(R.clip(shifted, float(limits.min), float(limits.max)), dtype)


def _centred(x: Any, zero: Any) -> Any:
    return R.subtract(R.astype(x, "int32"), R.astype(zero, "int32"))


def _dynamic_params(x: Any) -> Any:
    zero, one, levels = (relax.const(value, "float32") for value in (0, 1, 255))
    low, high = R.minimum(R.min(x), zero), R.maximum(R.max(x), zero)
    scale = R.where(R.equal(low, high), one, R.divide(R.subtract(high, low), levels))
    point = R.minimum(R.round(R.divide(R.negative(low), scale)), levels)
    return R.concat([R.reshape(scale, (1,)), R.reshape(point, (1,))])


def _layer_norm(x: Any, gamma: Any, beta: Any, epsilon: Any) -> Any:
    """TVM's own takes no float64."""
    centred = R.subtract(x, R.mean(x, -1, keepdims=True))
    variance = R.mean(R.multiply(centred, centred), -1, keepdims=True)
    return R.add(R.multiply(R.divide(centred, R.sqrt(R.add(variance, epsilon))), gamma), beta)


def _conv(x: Any, w: Any, window: Window, groups: int) -> Any:
    nchw = (R.permute_dims(each, (0, 3, 1, 2)) for each in (x, w))
    out = R.nn.conv2d(*nchw, window.stride, window.padding, window.dilation, groups)
    return R.permute_dims(out, (0, 2, 3, 1))


def _pooled(x: Any, node: Node, shape: list[Any]) -> Any:
    """Without a reduction axis, so that it is one simple kernel which its neighbours can join."""
    window, is_max = node.attrs["window"], node.op == "max_pool"
    lowest = tirx.const(extremes(str(x.dtype))[0] if is_max else 0, str(x.dtype))

    def element(n: Any, y: Any, x_: Any, c: Any) -> Any:
        def tap(i: Any, j: Any) -> Any:
            row = y * window.stride[0] + i * window.dilation[0] - window.padding[0]
            column = x_ * window.stride[1] + j * window.dilation[1] - window.padding[1]
            inside = tirx.all(row >= 0, row < x.shape[1], column >= 0, column < x.shape[2])
            return tirx.if_then_else(inside, x[n, row, column, c], lowest)

        if window.taps > 49:
            axes = [te.reduce_axis((0, extent)) for extent in window.size]
            return (te.max if is_max else te.sum)(tap(*axes), axes)
        taps = [tap(i, j) for i in range(window.size[0]) for j in range(window.size[1])]
        return functools.reduce(tirx.max if is_max else lambda a, b: a + b, taps)

    return te.compute(shape, element, "pool")


def _cumulative_sum(x: Any, axis: int) -> Any:
    j = te.reduce_axis((0, x.shape[axis]))
    zero = tirx.const(0, str(x.dtype))

    def element(*i: Any) -> Any:
        return te.sum(tirx.if_then_else(j <= i[axis], x(*i[:axis], j, *i[axis + 1 :]), zero), j)

    return te.compute(x.shape, element, "cumsum")


def _sliced(x: Any, start: Any, axis: int, step: int, shape: list[Any]) -> Any:
    return te.compute(
        shape, lambda *i: x(*i[:axis], start + step * i[axis], *i[axis + 1 :]), "slice"
    )


def _sizes(entries: list[Any], dtype: str) -> Any:
    def element(i: Any) -> Any:
        picked = (
            tirx.Select(i == at, tirx.const(1, "int64"), tirx.const(0, "int64")) * size
            for at, size in enumerate(entries)
        )
        return functools.reduce(operator.add, picked).astype(dtype)

    return te.compute((len(entries),), element, "sizes")


def _padded(x: Any, widths: Any, value: float) -> Any:
    return tvm.topi.nn.pad(x, *zip(*widths, strict=True), pad_value=tirx.const(value, str(x.dtype)))


def _prologue_first(graph: Graph) -> list[Node]:
    """What reads a model's inputs stays outside the CUDA graph, and would cut it in two."""
    late: set[Node] = set()
    for node in graph.nodes():
        is_heavy = node.op == "kernel" and not isinstance(node.attrs["problem"], Program)
        if is_heavy or not late.isdisjoint(node.inputs):
            late.add(node)
    return sorted(graph.nodes(), key=lambda node: node in late)


class Emitter:
    """Emits into the builder's current block. `values` starts with the graph's inputs."""

    def __init__(
        self,
        builder: Any,
        strategy: Strategy,
        symbols: dict[Symbol, Any],
        functions: dict[Any, Any],
    ) -> None:
        self.builder, self.strategy, self.symbols = builder, strategy, symbols
        self.functions = functions  # those made so far for this module
        self.values: dict[Node, Any] = {}
        # TVM simplifies a size that has a quotient, and would then copy to reshape it to ours.
        self._declared: dict[Any, dims.Shape] = {}

    def shape(self, shape: dims.Shape, symbols: dict[Symbol, Any] | None = None) -> list[Any]:
        sizes = [dims.substitute(dim, symbols or self.symbols, tirx.max) for dim in shape]
        if not self.strategy.gpu.is_vulkan:
            return sizes
        # TVM's fusion fails where one operator has 1 + n and the next n + 1.
        return [n if isinstance(n, int) else tvm.sym.Analyzer().simplify(n) for n in sizes]

    def emit(self, graph: Graph, foreign: Callable[[Node], Any] | None = None) -> None:
        names = {node: variable_name(place) for place, node in enumerate(graph.nodes())}
        cuts = fusion_cuts(graph)
        for node in _prologue_first(graph):
            if node.op == "foreign" and foreign:
                self.values[node] = foreign(node)
            elif node.is_constant:
                self.values[node] = self._constant(node)
            elif node.op == "kernel":
                self.values[node] = self._kernel(graph, node, names[node])
            elif node.op == "output":
                self.values[node] = self.values[node.inputs[0]][node.attrs["name"]]
            elif node.op != "input":
                value = self._operator(node)
                value = self._apart(value) if node in cuts else value
                self.values[node] = self.builder.emit(value, names[node])
                if node.op == "reshape":
                    self._declared[self.values[node]] = node.shape

    def value(self, node: Node) -> Any:
        value = self.values[node]
        if node.dtype == "other":
            return value
        return self.builder.normalize(self._shaped(value, node.shape))

    def result(self, node: Node) -> Any:
        """In memory of its own, so that it is no view of an input or a weight."""
        if base(node).op in ("input", "const"):
            return self.builder.emit_te(tvm.topi.identity, self.value(node))
        return self.value(node)

    @staticmethod
    def _constant(node: Node) -> Any:
        return relax.const(np.asarray(node.value, order="C"), node.dtype)

    def _shaped(self, value: Any, shape: dims.Shape) -> Any:
        """A kernel's output may have been declared with the shape that a later reshape gives it."""
        wanted = relax.ShapeExpr(self.shape(shape))
        has_shape = self._declared.get(value) == shape or tvm_ffi.structural_equal(
            value.ty.shape, wanted
        )
        return value if has_shape else R.reshape(value, wanted)

    def _operator(self, node: Node) -> Any:
        if node.op == "reshape":
            return self._shaped(self.values[node.inputs[0]], node.shape)
        x = [self.value(each) for each in node.inputs]
        if node.op in _RUN_IN_FP16 or all(n.dtype != "float16" for n in (node, *node.inputs)):
            return self._computed(node, x)
        # CUDA lacks some of the fp16 functions that TVM calls, and others are inexact.
        wide = [
            self.builder.emit(R.astype(value, "float32")) if each.dtype == "float16" else value
            for value, each in zip(x, node.inputs, strict=True)
        ]
        dtype = "float32" if node.dtype == "float16" else node.dtype
        return R.astype(self._computed(dataclasses.replace(node, dtype=dtype), wide), node.dtype)

    def _apart(self, value: Any) -> Any:
        """A copy that TVM fuses with nothing."""
        value = self.builder.emit(value)
        return self.builder.call_te(
            tvm.topi.identity, value, primfunc_attrs={"op_pattern": _OPAQUE}
        )

    def _computed(self, node: Node, x: list[Any]) -> Any:
        op, attrs, shape, te_op = node.op, node.attrs, self.shape(node.shape), self.builder.call_te
        if op == "const":
            entries = self.shape(tuple(node.value.flat))
            return R.reshape(te_op(_sizes, entries, node.dtype, primfunc_name_hint="sizes"), shape)
        if op == "equal" and node.inputs[0].dtype == "bool":  # TVM would compare them as floats
            x = [R.astype(each, "int8") for each in x]
        if op in REDUCTIONS:
            wide = R.astype(x[0], reduced_in(node.dtype))
            return R.astype(getattr(R, op)(wide, list(attrs["axes"]), keepdims=True), node.dtype)
        special: dict[str, Callable[[], Any]] = {
            "cast": lambda: R.astype(x[0], node.dtype),
            "quantize": lambda: _quantize(x[0], x[1], x[2], node.dtype, node.inputs[0].dtype),
            "dequantize": lambda: R.astype(
                R.multiply(R.astype(_centred(x[0], x[2]), "float32"), R.astype(x[1], "float32")),
                node.dtype,
            ),
            "dynamic_params": lambda: _dynamic_params(x[0]),
            "transpose": lambda: R.permute_dims(x[0], attrs["axes"]),
            "broadcast": lambda: R.broadcast_to(x[0], shape),
            "concat": lambda: R.concat(x, attrs["axis"]),
            "slice": lambda: te_op(
                _sliced,
                x[0],
                *self.shape((attrs["start"],)),
                attrs["axis"],
                attrs["step"],
                shape,
                primfunc_name_hint="slice",
            ),
            # TVM checks no bounds, and wrapping at least stays inside the table.
            "take": lambda: R.take(x[0], self._indices(node, x[1]), attrs["axis"], mode="wrap"),
            "pad": lambda: te_op(_padded, x[0], **attrs, primfunc_name_hint="pad"),
            "arange": lambda: R.arange(0, shape[0], 1, "int64"),
            "cumsum": lambda: te_op(
                _cumulative_sum, x[0], attrs["axis"], primfunc_name_hint="cumsum"
            ),
            "argmax": lambda: R.argmax(x[0], attrs["axis"], keepdims=True),
            "softmax": lambda: R.astype(
                R.nn.softmax(R.astype(x[0], reduced_in(node.dtype)), attrs["axis"]), node.dtype
            ),
            "layer_norm": lambda: (
                _layer_norm(x[0], x[1], x[2], relax.const(attrs["epsilon"], "float64"))
                if node.dtype == "float64"
                else R.nn.layer_norm(*x, axes=-1, epsilon=attrs["epsilon"])
            ),
            "matmul": lambda: R.astype(R.matmul(*x, out_dtype=reduced_in(node.dtype)), node.dtype),
            "int_matmul": lambda: R.matmul(_centred(x[0], x[2]), _centred(x[1], x[3])),
            "conv": lambda: R.astype(
                _conv(*(R.astype(v, reduced_in(node.dtype)) for v in x), **attrs), node.dtype
            ),
            "int_conv": lambda: _conv(_centred(x[0], x[2]), _centred(x[1], x[3]), **attrs),
        }
        if op.endswith("_pool"):
            return te_op(lambda a, size: _pooled(a, node, size), x[0], shape, primfunc_name_hint=op)
        if op in ELEMENTWISE and "relax" in ELEMENTWISE[op].lacking_in:
            return ELEMENTWISE[op].write_out(R, lambda value: relax.const(value, node.dtype), *x)
        return special[op]() if op in special else (getattr(R, op, None) or getattr(R.nn, op))(*x)

    def _indices(self, take: Node, indices: Any) -> Any:
        """Under Vulkan the host checks them. Under CUDA a kernel of ours has."""
        rows, given = take.inputs[0].shape[take.attrs["axis"]], take.inputs[1]
        least = dims.bounds(rows)[0]
        is_safe = given.is_constant and ((-least <= given.value) & (given.value < least)).all()
        if is_safe or not self.strategy.gpu.is_vulkan:
            return indices
        count = tirx.const(0, "int64") + self.shape((rows,))[0]
        return relax.call_pure_packed(CHECKED_INDICES, indices, count, ty_args=indices.ty)

    def _kernel(self, graph: Graph, kernel: Node, variable: str) -> dict[str, Any]:
        choice = self.strategy.choose(kernel.attrs["problem"])
        inputs = dispatch.arguments(choice, kernel)
        values = [self.values[x] if x in self.values else self._constant(x) for x in inputs]
        # An output is declared in the shape that its readers want, which saves TVM a copy.
        results = {
            name: (spec.shape, spec.dtype) for name, spec in dispatch.results(choice).items()
        }
        for output in graph.users(kernel):
            views = [user for user in graph.users(output) if user.op == "reshape"]
            views.sort(key=lambda view: view not in graph.outputs.values())
            if views and set(dims.symbols(views[0].shape)) <= set(choice.problem.symbols):
                results[output.attrs["name"]] = views[0].shape, output.dtype
        sizes = [self.symbols[s] for s in choice.problem.symbols]
        if choice.gpu.is_vulkan:
            call = self._shader_call(choice, values, sizes, *results["out"])
            return {"out": self.builder.emit(call, variable)}
        key = choice.problem, tuple(str(v.ty) for v in values), tuple(results.values())
        if key not in self.functions:
            self.functions[key] = self._function(choice, values, list(results.values()))
        arguments = [relax.ShapeExpr(sizes), *values] if sizes else values
        call = self.builder.emit(self.functions[key](*arguments), variable)
        outputs = {
            name: call if len(results) == 1 else self.builder.emit(call[i])
            for i, name in enumerate(results)
        }
        self._declared |= {outputs[name]: shape for name, (shape, _) in results.items()}
        return outputs

    def _function(self, choice: Choice, values: list[Any], results: list[Any]) -> Any:
        """The two levels that TVM's BYOC expects: a composite function inside one for the codegen."""

        def function(body: Callable[[list[Any], list[Any]], Any]) -> Any:
            symbols = {s: tvm.ir.Var(str(s), "int64") for s in choice.problem.symbols}
            params = [relax.Var("sizes", relax.ShapeType([*symbols.values()]))] if symbols else []
            for i, value in enumerate(values):
                fixed = all(isinstance(dim, tirx.IntImm) for dim in value.ty.shape)
                known = {"shape": value.ty.shape} if fixed else {"ndim": value.ty.ndim}
                params.append(relax.Var(f"x{i}", relax.TensorType(dtype=value.ty.dtype, **known)))
            types = [
                relax.TensorType(self.shape(shape, symbols), dtype) for shape, dtype in results
            ]
            builder = relax.BlockBuilder()
            with builder.function("f", params, private=True):
                builder.emit_func_output(body(params, types))
            return builder.get()["f"]

        def reference(params: list[Any], types: list[Any]) -> Any:
            return relax.call_dps_packed(
                REFERENCE, [tvm.ir.StringImm(choice.dumps()), *params], types
            )

        composite = function(reference).with_attr("Composite", f"{NAME}.{choice.problem.op}")
        name = f"{dispatch.name_of(choice)}_{len(self.functions)}"
        outer = function(lambda params, _: relax.Call(composite, params))
        attrs = {"Codegen": NAME, "global_symbol": name, CHOICE: choice.dumps()}
        return self.builder.add_func(outer.with_attr(attrs), name)

    def _shader_call(
        self, choice: Choice, values: list[Any], sizes: list[Any], shape: dims.Shape, dtype: str
    ) -> Any:
        """Vulkan has no launchers: TVM builds the kernel with the rest of the module."""
        problem, out = choice.problem, relax.TensorType(self.shape(shape), dtype)
        assert isinstance(problem, Product)
        shapes = {
            name: tuple(int(n) if isinstance(n, tirx.IntImm) else None for n in ty.shape)
            for name, ty in zip(
                [*problem.inputs, "out"], [*(v.ty for v in values), out], strict=True
            )
        }
        if (key := (problem, *shapes.values())) not in self.functions:
            configs: dict[int, Any] = {each.up_to: each.config for each in choice.variants}
            function = shader(problem, configs, choice.size, shapes)
            self.functions[key] = self.builder.add_func(
                function.with_attr({"op_pattern": _OPAQUE, CHOICE: choice.dumps()}),
                dispatch.name_of(choice),
            )
        return relax.call_tir(self.functions[key], [*values, *sizes], out)


def to_module(graph: Graph, strategy: Strategy) -> Any:
    """Parameters are numbered, as their names would reach generated code."""
    found = dims.symbols(dim for node in graph.inputs.values() for dim in node.shape)
    builder = relax.BlockBuilder()
    emitter = Emitter(builder, strategy, {s: tvm.ir.Var(str(s), "int64") for s in found}, {})
    for i, node in enumerate(graph.inputs.values()):
        emitter.values[node] = relax.Var(
            f"input{i}", relax.TensorType(emitter.shape(node.shape), node.dtype)
        )
    with builder.function("main", list(emitter.values.values()), {"num_input": len(graph.inputs)}):
        with builder.dataflow():
            emitter.emit(graph)
            outputs = [emitter.result(node) for node in graph.outputs.values()]
            if len(outputs) == 1:  # TVM gives the last call this name in place of its own
                last = graph.nodes().index(base(*graph.outputs.values()))
                result = builder.emit_output(outputs[0], variable_name(last))
            else:
                result = builder.emit_output(relax.Tuple(outputs))
        builder.emit_func_output(result)
    module = builder.get()
    module["main"] = module["main"].with_attr(
        "tir_var_upper_bound", {str(s): s.limit for s in found}
    )
    return module
