"""Moves a norm into the GEMM before it, so that the sum never makes a trip through memory."""

from dataclasses import replace

import numpy as np

from ..graph import ops
from ..graph.ir import Graph, Node
from ..graph.kernels import KernelCall, base, upgrade
from ..problems import Gemm, Norm, NormedGemm, Term
from ..strategy.selection import Strategy
from ..support.dims import Dim


def _product_behind(tensor: Node, norm: Norm) -> KernelCall | None:
    """The GEMM that stores this term, as floats and nothing else."""
    if tensor.op != "output" or tensor.dtype not in ("float16", "float32"):
        return None
    call = KernelCall.of(tensor.inputs[0])
    gemm = call.problem
    if type(gemm) is not Gemm or list(gemm.outputs) != ["out"] or gemm.epilogue.gate:
        return None
    alike = gemm.extents[:3] == (1, norm.rows, norm.width) and gemm.epilogue.ragged == norm.ragged
    return call if alike else None


def _joined(graph: Graph, kernel: Node, nth: int) -> KernelCall | None:
    """The norm inside the GEMM of its nth term, with the other term as that GEMM's residual."""
    call = KernelCall.of(kernel)
    norm, tensor = call.problem, base(call.operands[f"data{nth}"])
    assert isinstance(norm, Norm)
    scalars = call.operands["scalars"].value.ravel()
    affine = scalars[3:].reshape(-1, 2)
    if not (product := _product_behind(tensor, norm)) or tuple(affine[nth]) != (1, 0):
        return None
    assert isinstance(product.problem, Gemm)
    epilogue, sum_dtype = replace(product.problem.epilogue, out_dtype="float32"), norm.sum_dtype
    operands = {name: x for name, x in call.operands.items() if name != "scalars"}
    operands |= {"norm_scalars": ops.const([*scalars[:3], 1, 0], "float32"), **product.operands}
    is_shared = graph.readers(tensor) != [kernel]
    if len(norm.terms) == 2:
        residual = call.operands[f"data{1 - nth}"]
        if is_shared or epilogue.residual_dtype or base(residual) is tensor:
            return None
        earlier = operands["scalars"].value.ravel()[:-1] if epilogue.steps else []
        steps = (*epilogue.steps, "residual")
        epilogue = replace(epilogue, steps=steps, residual_dtype=residual.dtype)
        operands["residual"] = residual
        operands["scalars"] = ops.const(np.r_[earlier, affine[1 - nth], 0], "float32")
    elif is_shared:
        if sum_dtype:
            return None
        sum_dtype = tensor.dtype
    problem = NormedGemm(
        replace(product.problem, epilogue=epilogue),
        replace(norm, terms=(Term("float32", norm.rows),), sum_dtype=sum_dtype),
    )
    return replace(product, problem=problem, operands=operands)


def _sums_whole_tensors(norm: Norm) -> bool:
    plain = all(term == Term(term.dtype, norm.rows) for term in norm.terms)
    return plain and len(norm.terms) <= 2 and not norm.unpacks


def norm_in_products(graph: Graph, strategy: Strategy) -> None:
    if "cutlass" not in strategy.allowed[:1]:
        return
    boards: dict[Dim, Node] = {}
    for tag, kernel in enumerate(graph.find("kernel"), 1):
        norm = kernel.attrs["problem"]
        if not (isinstance(norm, Norm) and _sums_whole_tensors(norm)):
            continue
        for nth in range(len(norm.terms)):
            if not (call := _joined(graph, kernel, nth)):
                continue
            assert isinstance(call.problem, NormedGemm)
            problem = replace(call.problem, opens_board=norm.rows not in boards)
            if not strategy.takes(problem):
                continue
            operands = {**call.operands, "tag": ops.const([tag], "int32")}
            if not problem.opens_board:
                operands["board"] = boards[norm.rows]
            tensor = base(KernelCall.of(kernel).operands[f"data{nth}"])
            outputs = upgrade(graph, kernel, replace(call, problem=problem, operands=operands))
            if graph.users(tensor):
                graph.replace(tensor, ops.reshape(outputs["sum"], tensor.shape))
            if problem.opens_board:
                boards[norm.rows] = outputs["board"]
            break
