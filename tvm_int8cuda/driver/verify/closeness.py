"""Whether two results of one operator, on the same operands, differ by no more than rounding.

A limit on the overall error misses faults that are small everywhere, and those that are large in a
few places. So there is a test for each. docs/usage.md lists the limits.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

_QUANTIZED = ("int8", "uint8", "int16", "uint16")
_HUGE = 1e20  # what masks are filled with: only its sign matters
# Elementwise operators on bytes can put most results halfway between two steps. If both sides use
# one formula, neither then favours a direction.
Ties = Literal["rare", "many", "many, one formula"]


class Verdict(NamedTuple):
    summary: str
    agrees: bool


@dataclass(frozen=True)
class Comparison:
    operator: str
    kernel: str
    summary: str
    agrees: bool
    against: str = "onnxruntime"


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    if np.array_equal(a, b, equal_nan=True):
        return 1.0
    x, y = (np.clip(each.astype("float64").ravel(), -1e30, 1e30) for each in (a, b))
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))


def error_and_signal(have: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`have - want` and `want`, as finite matrices. A quantized `want` has its median taken off."""
    width = next((size for size in reversed(want.shape) if size > 1), 1)
    x, y = (each.astype("float64").reshape(-1, width) for each in (have, want))
    if want.dtype.name in _QUANTIZED:
        return x - y, y - np.median(y.ravel()[:: y.size // 9973 | 1])
    if not all(np.abs(each).max() < _HUGE for each in (x, y)):
        x, y = (np.nan_to_num(each.clip(-_HUGE, _HUGE), nan=3 * _HUGE) for each in (x, y))
        alike = (np.abs(y) >= _HUGE) & (x == y)
        x[alike] = y[alike] = 0
    return x - y, y


def relative(error: np.ndarray, signal: np.ndarray) -> float:
    return float(np.linalg.norm(error) / (np.linalg.norm(signal) or 1))


def worst_row_or_column(
    error: np.ndarray, signal: np.ndarray, least: float = 0
) -> tuple[float, str]:
    """The largest relative error in a row or a column, of those whose error is above `least`."""
    found = [(0.0, "")]
    for axis, word in (1, "row"), (0, "column"):
        if error.shape[axis] >= 16:
            wrong, sizes = (np.sqrt(np.square(each).mean(axis)) for each in (error, signal))
            shares = np.where(wrong > least, wrong, 0) / np.maximum(sizes, sizes.mean() or 1)
            found.append((shares.max(), f"{word} {shares.argmax()} is {shares.max():.0%} off"))
    return max(found)


def _is_biased(error: np.ndarray, allowed: float) -> bool:
    """Rounding goes either way. Whether these errors go one way, by more than chance."""
    if abs(error.mean()) <= allowed:
        return False
    # The errors of neighbouring elements are correlated, so each run of them counts as one.
    sums = np.add.reduceat(error.ravel(), range(0, error.size, min(error.size // 128 + 1, 64)))
    return bool(abs(sums.sum()) > 4 * np.linalg.norm(sums))


def _scale_fault(error: np.ndarray, signal: np.ndarray, share: float, steps: float) -> str | None:
    outward, size = error * np.sign(signal), np.abs(signal).mean()
    is_wrong = size and _is_biased(outward, share * size + steps)
    return f"its scale is {outward.mean() / size:+.1%} off" if is_wrong else None


def _integers(have: np.ndarray, want: np.ndarray, ties: Ties) -> tuple[Verdict, str | None]:
    error, signal = error_and_signal(have, want)
    sizes = np.abs(error)
    moved, far = (int((sizes > steps).sum()) for steps in (0, 1))
    # About half of the ties round differently; more if there are few distinct values.
    most = 0.5 + 1.5 / len(np.unique(want)) ** 0.5 if ties != "rare" and moved else 0.15
    agrees = moved <= max(most * want.size, 2) and far <= 0.005 * want.size
    share, line = worst_row_or_column(error, signal, least=1)
    bias = 0.5 if ties == "many" else 0.02
    fault = line if share > 0.25 else _scale_fault(error, signal, 0.004, bias)
    if not fault and _is_biased(error, bias + 0.03):
        fault = f"it is {error.mean():+.2f} steps off on average"
    return Verdict(f"{moved / want.size:.2%} differ, by at most {sizes.max():.0f}", agrees), fault


def _floats(have: np.ndarray, want: np.ndarray) -> tuple[Verdict, str | None]:
    error, signal = error_and_signal(have, want)
    overall, (share, line) = relative(error, signal), worst_row_or_column(error, signal)
    fault = line if share > 0.25 else _scale_fault(error, signal, 0.003, 0)
    return Verdict(f"relative error {overall:.1e}", overall <= 0.02), fault


def closeness(have: np.ndarray, want: np.ndarray, ties: Ties = "rare") -> Verdict:
    if want.size and want.dtype.name in _QUANTIZED:
        verdict, fault = _integers(have, want, ties)
    elif want.size and want.dtype.kind == "f":
        verdict, fault = _floats(have, want)
    else:
        wrong = int((have != want).sum())
        return Verdict(f"{wrong} of {want.size} differ", not wrong)
    return Verdict(f"{verdict.summary}; {fault}", False) if fault else verdict
