"""What problems that treat each row apart have in common: a scale for each, and ragged batches.

In a ragged problem only the first `live` rows hold tokens, a count that is known on the GPU alone.
The other rows of its inputs hold anything, and those of its outputs are not written.
"""

import numpy as np

from ..support import dims
from ..support.dims import Dim
from .base import Arrays, Spec, store

# Columns that share a scale, where a whole row does not: kGroup in include/row_scales.cuh.
GROUP = 128
LIVE = Spec((1,), "int32")
RULE = Spec((2,), "float32")  # (floor, gain): a scale is max(the largest magnitude, floor) * gain
UNWRITTEN = 0xFB  # kPoison in backends/harness.cuh


def quantize_groups(
    values: np.ndarray, width: int, rule: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Int8 values, and the scale of each `width` neighbours along the last axis."""
    groups = values.astype("float32").reshape(*values.shape[:-1], values.shape[-1] // width, width)
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True), rule[0]) * rule[1]
    with np.errstate(all="ignore"):
        return store(groups / scales, "int8").reshape(values.shape), scales[..., 0]


def live_only(values: np.ndarray, operands: Arrays) -> np.ndarray:
    """Zeros in place of the rows past `live`, if there is such an operand."""
    if "live" not in operands:
        return values
    rows = values.reshape(-1, values.shape[-1]).copy()
    rows[operands["live"][0] :] = 0
    return rows.reshape(values.shape)


def with_unwritten_rows(results: Arrays, operands: Arrays, rows: Dim) -> Arrays:
    """Garbage past `live`, so that a test on the CPU notices whatever reads there."""
    if "live" in operands:
        for name in results.keys() - {"range", "params"}:
            results[name] = np.ascontiguousarray(results[name])
            by_row = results[name].reshape(dims.largest(rows), -1).view("uint8")
            by_row[operands["live"][0] :] = UNWRITTEN
    return results


def sample_operands(rows: Dim) -> Arrays:
    live = (3 * dims.largest(rows) + 4) // 5
    return {"live": np.array([live], "int32"), "rule": np.array([1e-12, 1 / 127], "float32")}
