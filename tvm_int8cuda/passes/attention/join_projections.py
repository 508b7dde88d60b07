"""Moves the GEMM that makes Q, K and V into their attention, so that they never reach memory."""

from collections.abc import Mapping

import numpy as np

from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, upgrade
from ...problems import Attention, Gemm, HeadedGemm, PrepareHeads, ProjectedAttention
from ...problems.kinds.heads import PartScalars
from ...problems.kinds.projected_attention import RENAMED
from ...strategy.selection import Strategy

_COLUMNS = "b", "scale", "bias", "offset"


def _turns_q_and_k(call: KernelCall, attention: Attention) -> bool:
    assert isinstance(call.problem, HeadedGemm)
    heads, parts = (
        call.problem.heads,
        (PartScalars(*x) for x in call.operands["head_scalars"].value),
    )
    is_alike = heads.heads == (attention.heads,) * 3 and heads.length == attention.keys
    is_v_last = heads.changed == 2 and attention.offsets[2] == max(attention.offsets)
    return is_alike and is_v_last and not any(part.zero or part.out_zero for part in parts)


def _constant_tables(operands: Mapping[str, Node]) -> list[np.ndarray] | None:
    tables = [x.value for name in ("cos", "sin") if (x := operands.get(name)) and x.is_constant]
    return tables if len(tables) == 2 else None


def _may_overflow(gemm: Gemm, heads: PrepareHeads | None, operands: Mapping[str, Node]) -> bool:
    """Whether any bytes could give a value that is too large for fp16."""
    if gemm.epilogue.row_scales or gemm.epilogue.a_params:
        return True
    columns = (operands[name] for name in _COLUMNS if name in gemm.inputs)
    weights, scale, bias, *offset = (np.abs(x.value.astype("float32")) for x in columns)
    sums = 255 * weights.reshape(scale.size, -1).sum(1) + sum(x.ravel() for x in offset)
    largest = (sums * scale.ravel() + bias.ravel()).max()
    if heads:
        if not (tables := _constant_tables(operands)):
            return True
        gains = [PartScalars(*part).gain for part in operands["head_scalars"].value]
        largest *= np.abs(tables).sum(0).max(initial=1) * np.abs(gains).max()
    return not largest < np.finfo("float16").max / 2


def _shares_angles(heads: PrepareHeads | None, operands: Mapping[str, Node]) -> bool:
    if not heads or heads.interleaved or not (tables := _constant_tables(operands)):
        return False
    cos, sin = (each.reshape(-1, 2, heads.head_size // 2) for each in tables)
    return np.array_equal(cos[:, 0], cos[:, 1]) and np.array_equal(sin[:, 0], -sin[:, 1])


def _joined(projection: KernelCall, call: KernelCall) -> KernelCall | None:
    attention, gemm, heads = call.problem, projection.problem, None
    assert isinstance(attention, Attention)
    if isinstance(gemm, HeadedGemm) and _turns_q_and_k(projection, attention):
        heads, gemm = gemm.heads, gemm.gemm
    if type(gemm) is not Gemm or list(gemm.outputs) != ["out"]:
        return None
    if gemm.epilogue.steps or gemm.epilogue.residual_dtype:
        return None
    # The kernel reads these before the kernels ahead of it have ended.
    if not all(projection.operands[name].is_constant for name in _COLUMNS if name in gemm.inputs):
        return None
    width = attention.heads * attention.head_size
    is_whole = gemm.extents[:3] == (1, attention.batch * attention.keys, 3 * width)
    is_split = sorted(attention.offsets) == [0, width, 2 * width] and attention.group == 1
    is_alike = attention.queries == attention.keys and attention.ragged == gemm.epilogue.ragged
    if not (is_whole and is_split and is_alike):
        return None
    may_overflow = attention.dtype == "float16" and _may_overflow(gemm, heads, projection.operands)
    operands = {**projection.operands, **{RENAMED.get(n, n): x for n, x in call.operands.items()}}
    shared_angles = _shares_angles(heads, projection.operands)
    problem = ProjectedAttention(gemm, attention, may_overflow, heads, shared_angles)
    if problem.split and problem.split.is_always:
        return None
    return KernelCall(problem, operands, projection.int8_ops + call.int8_ops, call.name)


def join_projections(graph: Graph, strategy: Strategy) -> None:
    if "cutlass" not in strategy.allowed[:1]:
        return
    for kernel in graph.find("kernel"):
        call = KernelCall.of(kernel)
        if not isinstance(call.problem, Attention):
            continue
        tensor, *others = {base(call.operands[name]) for name in "qkv"}
        if others or tensor.op != "output" or graph.readers(tensor) != [kernel]:
            continue
        joined = _joined(KernelCall.of(tensor.inputs[0]), call)
        if joined and strategy.takes(joined.problem):
            upgrade(graph, kernel, joined)
