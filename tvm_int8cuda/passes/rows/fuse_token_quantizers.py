"""Has the kernel that makes a tensor find its tokens' scales too, or else one kernel after it."""

from dataclasses import replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, substitute, upgrade
from ...problems import Gemm, Norm, QuantizeRows
from ...problems.rows import GROUP
from ...strategy.selection import Strategy
from ...support import dims
from ..canonical.find_token_scales import RowScale, row_scales
from ..match import is_zero, unsmoothed


def _in_producer(
    graph: Graph, strategy: Strategy, call: KernelCall, quantize: Node
) -> dict[str, Node] | None:
    """`call` is the kernel that would do it alone."""
    alone, source = call.problem, base(call.operands["x"])
    assert isinstance(alone, QuantizeRows)
    if source.op != "output" or source.attrs["name"] != "out":
        return None
    producer = KernelCall.of(source.inputs[0])
    problem = producer.problem
    more = {name: x for name, x in call.operands.items() if name != "x"}
    if isinstance(problem, Norm) and problem.width == alone.group == alone.width:
        if problem.quantized_dtype:
            return None
        problem = replace(problem, quantized_dtype="int8", row_scales=True, smoothed=alone.smoothed)
        if _is_only_quantized(graph, source, quantize):
            problem = replace(problem, out_dtype=None)
        outputs = upgrade(graph, source.inputs[0], producer.changed(problem, **more))
        return {"out": outputs["quantized"], "scales": outputs["scales"]}
    if not isinstance(problem, Gemm) or alone.group != GROUP or alone.smoothed:
        return None
    width = problem.outputs["out"].shape[-1]
    has_whole_groups = isinstance(width, int) and width % GROUP == 0
    if not (has_whole_groups and _is_only_quantized(graph, source, quantize)):
        return None
    fused = problem.with_epilogue(out_dtype="int8", out_scales=True)
    if strategy.candidates(fused)[:1] != strategy.candidates(problem)[:1]:
        return None
    outputs = producer.changed(fused, **more).outputs()
    return {"out": outputs["out"], "scales": outputs["out_scales"]}


def _is_only_quantized(graph: Graph, source: Node, quantize: Node) -> bool:
    x = base(quantize.inputs[0])
    others = [each for each in graph.readers(x) if each is not quantize]
    only_for_scale = [each.op for each in others] == ["abs"] and graph.only_user(others[0])
    return bool(only_for_scale) and (x is source or graph.readers(source) == [x])


def _alone(scale: RowScale, quantize: Node) -> KernelCall | None:
    x, operands = unsmoothed(quantize.inputs[0])
    if dims.symbols([quantize.shape[-1]]):
        return None
    group = dims.largest(quantize.shape[-1])
    width = operands["factors"].value.size if operands else _token_width(quantize.inputs[0])
    if width % group:
        x, operands, width = quantize.inputs[0], {}, group
    rows = dims.divide(x.size, width)
    assert rows is not None
    rule = ops.const(np.array([scale.floor, scale.gain], "float32"))
    problem = QuantizeRows(rows, width, group, x.dtype, smoothed=bool(operands))
    return KernelCall(problem, {"x": x, "rule": rule, **operands}, name=quantize.name)


def _token_width(x: Node) -> int:
    """A token's columns, of which the last axis may be only a group."""
    widths = [each for each in (base(x).shape[-1], x.shape[-1]) if isinstance(each, int)]
    return next(each for each in widths if each % widths[-1] == 0)


def fuse_token_quantizers(graph: Graph, strategy: Strategy) -> None:
    scales = row_scales(graph)
    # Last first, so that no scale's x is replaced before its turn.
    for quantize in reversed(list(graph.find("quantize"))):
        x, divisor, zero = quantize.inputs
        divisor = base(divisor) if divisor.size == 1 else divisor  # a lone scale has lost its shape
        scale = scales.get(divisor)
        if not (scale and scale.x is x and scale.power == 1 and quantize.dtype == "int8"):
            continue
        call = _alone(scale, quantize) if is_zero(zero) else None
        if call and strategy.takes(call.problem):
            outputs = _in_producer(graph, strategy, call, quantize) or call.outputs()
            substitute(graph, quantize, outputs["out"])
            substitute(graph, divisor, outputs["scales"])
