"""Computes attention's Q, K and V in one GEMM, whose output the attention kernel reads in place."""

from dataclasses import replace

import numpy as np

from ..graph import ops
from ..graph.ir import Graph, Node, Origin
from ..graph.kernels import KernelCall, base, upgrade
from ..problems import Attention, Gemm
from ..strategy.selection import Strategy
from ..support import dims

_PER_COLUMN = ("b", "scale", "bias", "offset", "b_sums", "b_zero")


def _mergeable(graph: Graph, x: Node, attention: Node, width: int) -> KernelCall | None:
    if x.op != "output" or graph.readers(x) != [attention]:
        return None
    call = KernelCall.of(x.inputs[0])
    gemm = call.problem
    if not (isinstance(gemm, Gemm) and gemm.constant_b and gemm.batch == 1 and gemm.n == width):
        return None
    e = gemm.epilogue
    plain = not (e.steps or e.out_zero or e.range or e.table)
    return (
        call
        if plain and all(call.operands.get(n, call.operands["b"]).is_constant for n in _PER_COLUMN)
        else None
    )


def _side_by_side(origins: list[Origin | None], width: int) -> Origin | None:
    known = [origin for origin in origins if origin]
    if len(known) < len(origins):
        return None
    return Origin(
        ", ".join(origin.operator for origin in known),
        tuple(name for origin in known for name in origin.tensors),
        lambda values: np.concatenate([o.read(values).reshape(-1, width) for o in known], -1),
    )


def _merged(calls: list[KernelCall]) -> KernelCall:
    first = calls[0]
    assert isinstance(first.problem, Gemm)
    operands = dict(first.operands)
    for name in _PER_COLUMN:
        if name in operands:
            parts = [call.operands[name].value.ravel() for call in calls]
            operands[name] = ops.const(np.concatenate(parts))
    problem = replace(first.problem, n=first.problem.n * len(calls))
    return KernelCall(problem, operands, sum(call.int8_ops for call in calls), first.name)


def _read_slices_in_place(operands: dict[str, Node], layout: dict[str, tuple[int, int]]) -> None:
    """For files that had one projection already, and split its result."""
    for name in "qkv":
        x = operands[name]
        if x.op == "slice" and (x.attrs["axis"], x.attrs["step"]) == (x.rank - 1, 1):
            width, start = x.inputs[0].shape[-1], x.attrs["start"]
            if x.shape[-1] == layout[name][0] and not dims.symbols([width, start]):
                operands[name], layout[name] = x.inputs[0], (dims.largest(width), start)


def merge_projections(graph: Graph, strategy: Strategy) -> None:
    for kernel in graph.find("kernel"):
        call = KernelCall.of(kernel)
        if not isinstance(call.problem, Attention):
            continue
        width = call.problem.widths[0]
        operands = {name: base(x) for name, x in call.operands.items()}
        layout = dict.fromkeys("qkv", (width, 0))
        _read_slices_in_place(operands, layout)

        # The row sums of one tensor are equal, though each product made its own.
        alike: dict[object, dict[str, KernelCall]] = {}
        for name in "qkv":
            if part := _mergeable(graph, operands[name], kernel, width):
                key = (
                    part.problem,
                    base(part.operands["a"]),
                    part.operands.get("a_params"),
                    part.operands.get("a_scales"),
                )
                alike.setdefault(key, {})[name] = part
        for parts in alike.values():
            if len(parts) > 1 and strategy.takes((merged := _merged([*parts.values()])).problem):
                out = merged.outputs()["out"]
                out.adopt(_side_by_side([operands[name].origin for name in parts], width))
                for at, name in enumerate(parts):
                    operands[name], layout[name] = out, (len(parts) * width, at * width)

        widths, offsets = zip(*layout.values(), strict=True)
        problem = replace(call.problem, widths=widths, offsets=offsets)
        if problem != call.problem and strategy.takes(problem):
            upgrade(graph, kernel, replace(call, problem=problem, operands=operands))
