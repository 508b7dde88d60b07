"""Has the kernel that makes a tensor do as much of its quantization as can be done there."""

from dataclasses import replace

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, substitute, upgrade
from ...problems import Attention, DynamicQuantize, FindRange, Norm, Problem, Product
from ...problems.base import floats
from ...problems.kinds.attention import AttentionScalars
from ...problems.kinds.norm import NormScalars
from ...strategy.selection import Strategy
from ..match import FLOAT_TYPES, params_source, static_params, unsmoothed


def fuse_static_quantizers(graph: Graph) -> None:
    """Into norms and attention. Products take theirs with the rest of their epilogue."""
    for quantize in graph.find("quantize"):
        x, factors = unsmoothed(quantize.inputs[0])
        source, params = base(x), static_params(quantize)
        if source.op != "output" or source.attrs["name"] != "out" or params is None:
            continue
        kernel, (scale, zero) = source.inputs[0], params
        call, rounded = KernelCall.of(kernel), base(quantize.inputs[0])
        if not isinstance(call.problem, Norm | Attention):
            continue
        alone = graph.readers(rounded) == [quantize]
        alone &= not factors or graph.readers(source) == [rounded]
        problem, vector = call.problem, call.operands["scalars"].value
        if factors and not (isinstance(problem, Norm) and problem.width == x.shape[-1]):
            continue
        if isinstance(problem, Norm) and not problem.quantized_dtype:
            name = "quantized"
            scalars = floats(NormScalars.of(vector)._replace(gain=1 / scale, zero=zero))
            kept = None if alone else problem.out_dtype
            problem = replace(problem, out_dtype=kept, smoothed=bool(factors))
            problem = replace(problem, quantized_dtype=quantize.dtype, out_zero=zero != 0)
        elif isinstance(problem, Attention) and alone:
            name, old = "out", AttentionScalars.of(vector)
            scalars = floats(old._replace(out_scale=old.out_scale / scale, out_zero=zero))
            problem = replace(problem, out_dtype=quantize.dtype, out_zero=zero != 0)
        else:
            continue
        call = call.changed(problem, **factors, scalars=ops.const(scalars))
        outputs = call.outputs() if name == "out" else upgrade(graph, kernel, call)
        substitute(graph, quantize, outputs[name])


def _gathering(problem: Problem) -> Problem | None:
    if isinstance(problem, Product):
        return problem.with_epilogue(range=True)
    return replace(problem, range=True) if isinstance(problem, Norm | Attention) else None


def _range_of(graph: Graph, strategy: Strategy, x: Node) -> Node | None:
    if x.op == "output" and x.attrs["name"] == "out":
        call = KernelCall.of(x.inputs[0])
        problem = _gathering(call.problem)
        # Gathering a range must not cost a product the backend that would have been chosen.
        if problem and strategy.candidates(problem)[:1] == strategy.candidates(call.problem)[:1]:
            return upgrade(graph, x.inputs[0], replace(call, problem=problem))["range"]
    alone = FindRange(x.size, x.dtype)
    return KernelCall(alone, {"x": x}).outputs()["range"] if strategy.takes(alone) else None


def fuse_dynamic_quantizers(graph: Graph, strategy: Strategy) -> None:
    def tensor(params: Node) -> Node:
        x = base(params.inputs[0])
        return base(x.inputs[0]) if x.op == "cast" and x.inputs[0].dtype in FLOAT_TYPES else x

    for quantize in graph.find("quantize"):
        params = params_source(*quantize.inputs[1:])
        if not params or params.op != "dynamic_params" or quantize.dtype != "uint8":
            continue
        problem = DynamicQuantize(quantize.size, tensor(params).dtype)
        if base(quantize.inputs[0]) is base(params.inputs[0]) and strategy.takes(problem):
            slots = _range_of(graph, strategy, tensor(params))  # this may replace the tensor's node
            if slots is None:
                continue
            outputs = KernelCall(problem, {"x": tensor(params), "range": slots}).outputs()
            substitute(graph, quantize, outputs["out"])
            graph.replace(params, outputs["params"])
