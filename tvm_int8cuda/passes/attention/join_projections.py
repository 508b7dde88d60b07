"""Moves the GEMM that makes Q, K and V into their attention, so that they never reach memory."""

import numpy as np

from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, upgrade
from ...problems import Attention, Gemm, ProjectedAttention
from ...strategy.selection import Strategy

_COLUMNS = "b", "scale", "bias", "offset"


def _projection(graph: Graph, kernel: Node, attention: Attention) -> KernelCall | None:
    """The GEMM whose columns are Q, K and V, if nothing else reads them."""
    sources = {base(KernelCall.of(kernel).operands[name]) for name in "qkv"}
    tensor, width = sources.pop(), attention.heads * attention.head_size
    if sources or tensor.op != "output" or graph.readers(tensor) != [kernel]:
        return None
    call = KernelCall.of(tensor.inputs[0])
    gemm = call.problem
    if type(gemm) is not Gemm or list(gemm.outputs) != ["out"] or gemm.epilogue.steps:
        return None
    # The kernel reads these before the kernels ahead of it have ended.
    if not all(call.operands[name].is_constant for name in _COLUMNS if name in gemm.inputs):
        return None
    is_whole = gemm.extents[:3] == (1, attention.batch * attention.keys, 3 * width)
    is_split = sorted(attention.offsets) == [0, width, 2 * width] and attention.group == 1
    is_alike = attention.queries == attention.keys and attention.ragged == gemm.epilogue.ragged
    return call if is_whole and is_split and is_alike else None


def _may_overflow(projection: KernelCall) -> bool:
    """Whether any bytes could give a value that is too large for fp16."""
    gemm, operands = projection.problem, projection.operands
    assert isinstance(gemm, Gemm)
    e = gemm.epilogue
    if e.out_dtype != "float16":
        return False
    if e.row_scales or e.a_params:
        return True
    columns = (operands[name] for name in _COLUMNS if name in gemm.inputs)
    weights, scale, bias, *offset = (np.abs(x.value.astype("float32")) for x in columns)
    sums = 255 * weights.reshape(scale.size, -1).sum(1) + sum(x.ravel() for x in offset)
    return not (sums * scale.ravel() + bias.ravel()).max() < np.finfo("float16").max / 2


def join_projections(graph: Graph, strategy: Strategy) -> None:
    if "cutlass" not in strategy.allowed[:1]:
        return
    for kernel in graph.find("kernel"):
        call = KernelCall.of(kernel)
        if not isinstance(attention := call.problem, Attention) or attention.grid:
            continue
        if not (projection := _projection(graph, kernel, attention)):
            continue
        assert isinstance(projection.problem, Gemm)
        problem = ProjectedAttention(projection.problem, attention, _may_overflow(projection))
        if strategy.takes(problem):
            operands = {**projection.operands, **call.operands}
            int8_ops = projection.int8_ops + call.int8_ops
            upgrade(graph, kernel, KernelCall(problem, operands, int8_ops, call.name))
