"""How far a kernel's results may lie from the reference's. docs/numerics.md gives the reasons."""

import numpy as np

from .attention import Attention
from .base import BYTES, Arrays, Problem
from .product import Product
from .quantize import DynamicQuantize


def disagreement(problem: Problem, got: Arrays, expected: Arrays) -> str | None:
    """What is wrong with the first wrong output, or None."""
    for name, want in expected.items():
        have = got[name].reshape(want.shape)
        if name == "range":
            have, want = (np.array([slots.min(), slots.max()]) for slots in (have, want))
        if fault := _compare(problem, have, want, is_range=name == "range"):
            return f"{name}: {fault}"
    return None


def _compare(problem: Problem, have: np.ndarray, want: np.ndarray, is_range: bool) -> str | None:
    error = np.abs(have.astype("float64") - want)
    error[np.isnan(have) & np.isnan(want)] = 0
    size = np.nan_to_num(np.abs(want.astype("float64")))
    # A value that is rounded on the way can land on the other side, and move the output a step.
    rounds_inside = isinstance(problem, Attention) and problem.dtype in BYTES
    rounds_inside |= isinstance(problem, Product) and "round" in problem.epilogue.steps

    usual: np.ndarray | float
    if want.dtype == "int32" or isinstance(problem, DynamicQuantize):
        usual, worst, share = 0, 0.0, 0.0
    elif want.dtype in BYTES:
        usual, worst, share = 0, 1.0 + rounds_inside, 0.02
    else:
        coarse = want.dtype == "float16" or is_range or isinstance(problem, Attention)
        usual = (2e-3 if coarse else 2e-5) * (size + size.mean())
        worst, share = (0.3 * size.max(), 0.02) if rounds_inside else (0.0, 0.0)
    unusual = ~(error <= usual)
    count = int(unusual.sum())
    if count <= max(share * error.size, 2 * bool(share)) and (error[unusual] <= worst).all():
        return None
    at = np.unravel_index(np.where(unusual, np.nan_to_num(error, nan=np.inf), 0).argmax(), want.shape)
    return f"{count} of {error.size} differ; at {tuple(map(int, at))}, {have[at]} for {want[at]}"
