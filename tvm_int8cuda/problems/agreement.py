"""How far a kernel's results may lie from the reference's. docs/numerics.md gives the reasons."""

import numpy as np

from .base import BYTES, Arrays, Problem
from .kinds.attention import Attention
from .kinds.pixels import QuantizePixels
from .kinds.pool import MaxPool
from .kinds.product import Product
from .kinds.projected_attention import ProjectedAttention
from .kinds.quantize import DynamicQuantize
from .kinds.tailed_gemms import TailedGemm
from .steps import STEPS


def disagreement(problem: Problem, got: Arrays, expected: Arrays) -> str | None:
    """What is wrong with the first wrong output, or None."""
    if isinstance(problem, ProjectedAttention):
        problem = problem.attention
    for name, want in expected.items():
        if name == "board":  # scratch memory
            continue
        have = got[name].reshape(want.shape)
        if name == "range":
            have, want = (np.array([slots.min(), slots.max()]) for slots in (have, want))
        if fault := _compare(problem, have, want, is_range=name == "range"):
            return f"{name}: {fault}"
    return None


def _compare(problem: Problem, have: np.ndarray, want: np.ndarray, is_range: bool) -> str | None:
    # Most elements are equal, and there are many: only the rest are looked at closely.
    bits = f"u{want.itemsize}"
    places = np.flatnonzero(have.view(bits) != want.view(bits))
    mine, theirs = (x.ravel()[places].astype("float64") for x in (have, want))
    error = np.where(np.isnan(mine) & np.isnan(theirs), 0, np.abs(mine - theirs))
    sizes = np.nan_to_num(np.abs(want.ravel()[:: want.size // 9973 + 1].astype("float64")))
    # A value that is rounded on the way can land on the other side, and move the output a step.
    rounds_inside = isinstance(problem, Attention) and problem.probability_dtype in BYTES
    product = problem.gemm if isinstance(problem, TailedGemm) else problem
    rounds_inside |= isinstance(product, Product) and any(
        name == "round" or STEPS[name].byte for name in product.epilogue.steps
    )

    usual: np.ndarray | float
    is_exact = isinstance(problem, DynamicQuantize | MaxPool | QuantizePixels)
    if want.dtype in ("bool", "int32", "int64") or is_exact:
        usual, worst, share = 0, 0.0, 0.0
    elif want.dtype.kind in "iu":
        usual, worst, share = 0, 1.0 + rounds_inside, 0.02
    else:
        coarse = want.dtype == "float16" or is_range
        relative = 4e-3 if isinstance(problem, Attention) else 2e-3 if coarse else 2e-5
        usual = relative * (np.nan_to_num(np.abs(theirs)) + sizes.mean())
        worst, share = (0.3 * sizes.max(), 0.02) if rounds_inside else (0.0, 0.0)
    unusual = ~(error <= usual)
    count = int(unusual.sum())
    if count <= max(share * want.size, 2 if share else 0) and (error[unusual] <= worst).all():
        return None
    furthest = places[np.where(unusual, np.nan_to_num(error, nan=np.inf), 0).argmax()]
    at = tuple(map(int, np.unravel_index(furthest, want.shape)))
    return f"{count} of {want.size} differ; at {at}, {have[at]} for {want[at]}"
