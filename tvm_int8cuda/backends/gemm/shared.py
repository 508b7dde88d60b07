"""What the GEMM and convolution kernels have in common."""

import numpy as np

from ...problems import Conv2d, Gemm, GroupedConv2d, JoinedConv2d, Part, Product
from ...problems.epilogue import MIX_BLOCK
from ...problems.steps import STEPS
from ...support.dims import Dim
from ...support.gpu import Gpu
from ..base import alignment
from ..source import C_TYPES

COLUMN_BYTES = 20  # of Columns in include/epilogue.cuh


def as_convolution(problem: Product) -> Conv2d | None:
    """None for a GEMM, and for a convolution that is one."""
    return problem if isinstance(problem, Conv2d) and not problem.is_pointwise else None


def element_bytes(problem: Product) -> int:
    return np.dtype(problem.a_dtype).itemsize


def groups_of(problem: Product) -> int:
    return problem.groups if isinstance(problem, GroupedConv2d) else 1


def parts_of(conv: Conv2d) -> tuple[Part, ...]:
    """What a filter of the first group reads."""
    if isinstance(conv, JoinedConv2d):
        return conv.parts
    return (Part(conv.channels // groups_of(conv), 0, conv.channels),)


def part_alignment(conv: Conv2d) -> int:
    return min(alignment(n) for part in parts_of(conv) for n in vars(part).values())


def parts_type(conv: Conv2d) -> str:
    each = (f"Part<{part.channels}, {part.first}, {part.width}>" for part in parts_of(conv))
    return f"int8cuda::Parts<{', '.join(each)}>"


def row_bytes(problem: Product) -> Dim:
    """How much of K lies side by side in memory."""
    conv = as_convolution(problem)
    elements = conv.channels // groups_of(conv) if conv else problem.extents[3]
    return elements * element_bytes(problem)


def shared_budget(gpu: Gpu, occupancy: int) -> int:
    """A block's share of an SM's memory. From Ampere on, the driver takes 1 KiB of each."""
    reserved = 1024 if gpu.arch >= 80 else 0
    return (gpu.shared_bytes + reserved) // occupancy - reserved


def element_types(problem: Product) -> dict[str, str]:
    return {"A": C_TYPES[problem.a_dtype], "B": C_TYPES[problem.b_dtype]}


def mix_refusal(problem: Product, tile_columns: int) -> str | None:
    if not problem.epilogue.mixed_residual:
        return None
    if not isinstance(problem, Gemm) or problem.epilogue.residual_dtype not in ("int8", "float16"):
        return "only a GEMM mixes a residual, of int8 or fp16"
    if alignment(problem.n, MIX_BLOCK) < MIX_BLOCK or tile_columns % MIX_BLOCK:
        return f"a mixed residual needs whole blocks of {MIX_BLOCK} columns"
    return None


def store_layout(problem: Product, tile_columns: int, whole_groups: bool) -> dict[str, int]:
    """kRun and kVector of fragment_writer.cuh. TMA can shuffle only `whole_groups` of rows."""
    n, e = problem.extents[2], problem.epilogue
    widest = min(16 * e.columns_per_output // np.dtype(e.out_dtype).itemsize, 16)
    widest = MIX_BLOCK // 4 if e.mixed_residual else widest
    run = min(widest, alignment(tile_columns, 64) // 4)
    run = min(run, alignment(n, 64) // 4 if whole_groups else alignment(n))
    return {"Run": max(run, 2), "Vector": max(run, alignment(n, 2))}


def epilogue_instructions(problem: Product) -> float:
    """For each sum, roughly."""
    e = problem.epilogue
    steps = sum(STEPS[step].instructions for step in e.steps)
    extras = (e.offset or e.a_params) + e.b_zero + 2 * e.out_zero + 2 * e.range + 4 * e.table
    extras += e.row_scales + 2 * e.out_scales + 3 * bool(e.copy) + 3 * e.mixed_residual
    return 3 + extras + (steps + np.dtype(e.out_dtype).itemsize / 2) / e.columns_per_output
