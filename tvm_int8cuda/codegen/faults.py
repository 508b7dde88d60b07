"""Which kernels can make a call's results invalid, and what its outputs are then filled with."""

from collections.abc import Iterable

import numpy as np

from ..problems import Norm, Problem, Program, ProjectedAttention
from ..toolchain.build import Unit


def _looks_up(problem: Problem) -> bool:
    if isinstance(problem, Program):
        return any(line.op == "checked" for line in problem.lines)
    return isinstance(problem, Norm) and any(term.index_dtype for term in problem.terms)


def _stores_fp16(problem: Problem) -> bool:
    if isinstance(problem, ProjectedAttention) and problem.may_overflow:
        return True
    return any(x.dtype == "float16" for x in problem.outputs.values())


def can_fault(problems: Iterable[Problem], narrows: bool) -> bool:
    """By a bad index or, if fp16 stands in for wider floats, by an overflow."""
    return any(_looks_up(each) or (narrows and _stores_fp16(each)) for each in problems)


def has_nan(dtype: str) -> bool:
    return np.dtype(dtype).kind == "f"


def spoiling_pattern(dtype: str) -> int:
    """Eight bytes of NaN, or of the type's lowest value."""
    value = np.nan if has_nan(dtype) else False if dtype == "bool" else np.iinfo(dtype).min
    return int(np.full(8, value, dtype).view("uint64")[0])


def fault_check_unit(arch: int) -> Unit:
    return Unit('#include "runtime/executor/fault_check_kernel.cuh"\n', arch)
