"""Computes attention's Q, K and V in one GEMM, whose output the next kernels read in place."""

import itertools
from dataclasses import replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, upgrade
from ...problems import Gemm
from ...problems.kinds.heads import ReadsColumns
from ...strategy.selection import Strategy
from ...support import dims
from .operands import side_by_side

_PER_COLUMN = ("b", "scale", "bias", "gain", "offset", "b_sums", "b_zero")


def _reads_columns(reader: Node, x: Node) -> bool:
    if reader.op != "kernel" or not isinstance(problem := reader.attrs["problem"], ReadsColumns):
        return False
    operands = KernelCall.of(reader).operands.items()
    slots = reader.attrs["problem"].slots[: len(problem.widths)]
    widths = dict(zip(slots, problem.widths, strict=True))
    return all(widths.get(name) == x.shape[-1] for name, each in operands if base(each) is x)


def _likeness(graph: Graph, x: Node) -> object | None:
    """Equal for the outputs of GEMMs that can be merged."""
    call = KernelCall.of(x.inputs[0])
    gemm = call.problem
    if not (isinstance(gemm, Gemm) and gemm.constant_b and gemm.batch == 1):
        return None
    e = gemm.epilogue
    if len(gemm.outputs) > 1 or e.residual_dtype or e.table or e.gate:
        return None
    if not all(call.operands[name].is_constant for name in _PER_COLUMN if name in call.operands):
        return None
    if not all(_reads_columns(reader, x) for reader in graph.readers(x)):
        return None
    # The row sums of one tensor are equal, though each product made its own.
    rest = [each for name, each in call.operands.items() if name not in (*_PER_COLUMN, "a_sums")]
    shared = (each.value.tobytes() if each.is_constant else base(each) for each in rest)
    return replace(gemm, n=0), *shared


def _merged(calls: list[KernelCall], width: int) -> KernelCall:
    first = calls[0]
    assert isinstance(first.problem, Gemm)
    operands = dict(first.operands)
    for name in _PER_COLUMN:
        if name in operands:
            parts = [call.operands[name].value.ravel() for call in calls]
            operands[name] = ops.const(np.concatenate(parts))
    problem = replace(first.problem, n=width)
    return KernelCall(problem, operands, sum(call.int8_ops for call in calls), first.name)


def _reading(call: KernelCall, starts: dict[Node, int], merged: Node) -> KernelCall:
    problem, operands = call.problem, dict(call.operands)
    assert isinstance(problem, ReadsColumns)
    widths, offsets = list(problem.widths), list(problem.offsets)
    for i, name in enumerate(call.problem.slots[: len(widths)]):
        if (start := starts.get(base(operands[name]))) is not None:
            operands[name], widths[i] = merged, dims.largest(merged.shape[-1])
            offsets[i] += start
    layout = {"widths": tuple(widths), "offsets": tuple(offsets)}
    return replace(call, problem=replace(call.problem, **layout), operands=operands)


def _merge(graph: Graph, strategy: Strategy, parts: list[Node]) -> None:
    widths = [dims.largest(x.shape[-1]) for x in parts]
    gemm = _merged([KernelCall.of(x.inputs[0]) for x in parts], sum(widths))
    if not strategy.takes(gemm.problem):
        return
    out = gemm.outputs()["out"]
    out.adopt(side_by_side([(x.origin, width) for x, width in zip(parts, widths, strict=True)]))
    starts = dict(zip(parts, itertools.accumulate(widths, initial=0), strict=False))
    readers = dict.fromkeys(reader for x in parts for reader in graph.readers(x))
    if all(strategy.takes(_reading(KernelCall.of(r), starts, out).problem) for r in readers):
        for reader in readers:
            upgrade(graph, reader, _reading(KernelCall.of(reader), starts, out))


def merge_projections(graph: Graph, strategy: Strategy) -> None:
    alike: dict[object, list[Node]] = {}
    for x in graph.find("output"):
        if likeness := _likeness(graph, x):
            alike.setdefault(likeness, []).append(x)
    for parts in alike.values():
        if len(parts) > 1:
            _merge(graph, strategy, parts)
