"""Moves norms and rotations into the GEMM before them, which saves a trip through memory."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, steps_of, substitute, upgrade, with_steps
from ...problems import Attention, Gemm, HeadedGemm, Norm, NormedGemm, PrepareHeads, Term
from ...problems.base import floats
from ...problems.epilogue import BoundStep
from ...problems.kinds.heads import PARTS, PartScalars
from ...problems.kinds.norm import NormScalars
from ...strategy.selection import Strategy
from ...support import dims
from ...support.dims import Dim


def _product_behind(tensor: Node, rows: Dim, width: int, ragged: bool) -> KernelCall | None:
    """The GEMM that stores this tensor, as floats and nothing else."""
    if tensor.op != "output" or tensor.dtype not in ("float16", "float32"):
        return None
    call = KernelCall.of(tensor.inputs[0])
    gemm = call.problem
    if type(gemm) is not Gemm or list(gemm.outputs) != ["out"] or gemm.epilogue.gate:
        return None
    alike = gemm.extents[:3] == (1, rows, width) and gemm.epilogue.ragged == ragged
    return call if alike else None


def _with_norm(graph: Graph, kernel: Node, nth: int) -> KernelCall | None:
    """The norm inside the GEMM of its nth term, with the other term as that GEMM's residual.

    A sole term that has other readers, such as a pre-norm model's stream, becomes its `sum`.
    """
    call = KernelCall.of(kernel)
    norm, tensor = call.problem, base(call.operands[f"data{nth}"])
    assert isinstance(norm, Norm)
    scalars = NormScalars.of(call.operands["scalars"].value)
    product = _product_behind(tensor, norm.rows, norm.width, norm.ragged)
    if not product or tuple(scalars.terms[nth]) != (1, 0):
        return None
    if graph.readers(tensor) != [kernel]:
        if len(norm.terms) > 1 or norm.sum_dtype or tensor.dtype != "float16":
            return None
        norm = replace(norm, sum_dtype=tensor.dtype)
    if len(norm.terms) == 2:
        residual = call.operands[f"data{1 - nth}"]
        if "residual" in product.operands or base(residual) is tensor:
            return None
        steps = [*steps_of(product)[0], BoundStep("residual", *scalars.terms[1 - nth])]
        product = with_steps(product, steps, 0, residual_dtype=residual.dtype)
        product = product.changed(product.problem, residual=residual)
    assert isinstance(product.problem, Gemm)
    gemm = product.problem.with_epilogue(out_dtype="float32")
    problem = NormedGemm(gemm, replace(norm, terms=(Term("float32", norm.rows),)))
    norm_scalars = ops.const(floats(scalars._replace(terms=[(1, 0)])))
    operands = {**call.operands, **product.operands, "norm_scalars": norm_scalars}
    return product.changed(problem, **operands)


def _is_faster_inside(norm: Norm) -> bool:
    """Timings show no gain for a norm whose result is also stored as floats."""
    plain = len(norm.terms) <= 2 and all(term == Term(term.dtype, norm.rows) for term in norm.terms)
    only_bytes = norm.outputs.keys() - {"sum"} == {"quantized"} and norm.sum_dtype != "float32"
    return plain and only_bytes and not (norm.smoothed or norm.rotation)


def _needs_all_blocks(gemm: Gemm) -> bool:
    """Few deep rows are faster split along K, over more blocks than can share a norm well."""
    return dims.largest(gemm.m) <= 128 and dims.largest(gemm.k) > 2048


def _join_norms(graph: Graph, strategy: Strategy) -> None:
    boards: dict[Dim, Node] = {}
    for tag, kernel in enumerate(graph.find("kernel"), 1):
        norm = kernel.attrs["problem"]
        if not (isinstance(norm, Norm) and _is_faster_inside(norm)):
            continue
        for nth in range(len(norm.terms)):
            if not (call := _with_norm(graph, kernel, nth)):
                continue
            assert isinstance(call.problem, NormedGemm)
            problem = replace(call.problem, opens_board=norm.rows not in boards)
            if _needs_all_blocks(problem.gemm) or not strategy.takes(problem):
                continue
            operands = {**call.operands, "tag": ops.const([tag], "int32")}
            if not problem.opens_board:
                operands["board"] = boards[norm.rows]
            outputs = upgrade(graph, kernel, replace(call, problem=problem, operands=operands))
            if problem.norm.sum_dtype != norm.sum_dtype:
                substitute(graph, base(call.operands["data0"]), outputs["sum"])
            if problem.opens_board:
                boards[norm.rows] = outputs["board"]
            break


def _with_heads(call: KernelCall) -> KernelCall | None:
    """PrepareHeads inside its projection, whose remaining columns pass through as one more part."""
    heads, tensor = call.problem, base(call.operands["x0"])
    assert isinstance(heads, PrepareHeads)
    width, scalars = heads.widths[0], call.operands["scalars"].value
    product = _product_behind(tensor, heads.batch * heads.length, width, heads.ragged)
    counts = heads.heads
    if rest := width // heads.head_size - sum(counts):
        counts, scalars = (*counts, rest), np.vstack([scalars, PartScalars()])
    *offsets, end = itertools.accumulate((n * heads.head_size for n in counts), initial=0)
    sources = {base(x) for name, x in call.operands.items() if name in PARTS}
    in_order = heads.offsets == tuple(offsets[: len(heads.heads)]) and end == width
    if not (product and in_order and sources == {tensor} and len(counts) <= len(PARTS)):
        return None
    gemm = product.problem
    assert isinstance(gemm, Gemm)
    layout: Any = {"heads": counts, "widths": (width,) * len(counts), "offsets": tuple(offsets)}
    heads = replace(heads, dtype="float32", **layout)
    problem = HeadedGemm(gemm.with_epilogue(out_dtype="float32"), heads)
    operands = {**call.operands, **product.operands, "head_scalars": ops.const(scalars, "float32")}
    return replace(product, problem=problem, operands=operands)


def _join_heads(graph: Graph, strategy: Strategy, kernel: Node) -> None:
    """The heads and the projection become one tensor, so only one attention may read them."""
    call = KernelCall.of(kernel)
    tensor, (prepared,) = base(call.operands["x0"]), graph.users(kernel)
    readers = {*graph.readers(tensor), *graph.readers(prepared)} - {kernel}
    if len(readers) != 1 or not (joined := _with_heads(call)) or not strategy.takes(joined.problem):
        return
    (reader,) = readers
    if not isinstance(attention := reader.attrs.get("problem"), Attention):
        return
    read, widths = KernelCall.of(reader), list(attention.widths)
    operands, (out,) = dict(read.operands), joined.outputs().values()
    for i, name in enumerate("qkv"):
        source = base(operands[name])
        if source is tensor and attention.offsets[i] < dims.largest(prepared.shape[-1]):
            return  # it wants these columns as they were
        if source in (tensor, prepared):
            operands[name], widths[i] = out, dims.largest(out.shape[-1])
    if out.shape == prepared.shape:
        out.adopt(prepared.origin)
    problem = replace(attention, widths=(widths[0], widths[1], widths[2]))
    upgrade(graph, reader, replace(read, problem=problem, operands=operands))


def join_tails(graph: Graph, strategy: Strategy) -> None:
    if "cutlass" not in strategy.allowed[:1]:
        return
    _join_norms(graph, strategy)
    for kernel in graph.find("kernel"):
        if isinstance(kernel.attrs["problem"], PrepareHeads):
            _join_heads(graph, strategy, kernel)
