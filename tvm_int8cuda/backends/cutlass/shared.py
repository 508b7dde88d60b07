"""What this backend's kernels have in common."""

import numpy as np

from ...problems import Conv2d, Product
from ...problems.steps import STEPS
from ..base import alignment
from ..source import C_TYPES


def as_convolution(problem: Product) -> Conv2d | None:
    """None for a GEMM, and for a convolution that is one."""
    return problem if isinstance(problem, Conv2d) and not problem.is_pointwise else None


def element_types(problem: Product) -> dict[str, str]:
    return {
        "A": C_TYPES[problem.a_dtype],
        "B": C_TYPES[problem.b_dtype],
    }


def store_layout(problem: Product, tile_columns: int, whole_groups: bool) -> dict[str, int]:
    """kRun and kVector of fragment_writer.cuh. TMA can shuffle only `whole_groups` of rows."""
    n = problem.extents[2]
    widest = 16 // np.dtype(problem.epilogue.out_dtype).itemsize
    run = min(widest, alignment(tile_columns, 64) // 4)
    run = min(run, alignment(n, 64) // 4 if whole_groups else alignment(n))
    return {"Run": max(run, 2), "Vector": max(run, alignment(n, 2))}


def epilogue_instructions(problem: Product) -> float:
    """For each element of the output, roughly."""
    e = problem.epilogue
    steps = sum(STEPS[step].instructions for step in e.steps)
    extras = (e.offset or e.a_params) + e.b_zero + 2 * e.out_zero + 2 * e.range + 4 * e.table
    extras += e.row_scales + 2 * e.out_scales
    return 3 + steps + extras + np.dtype(e.out_dtype).itemsize / 2
