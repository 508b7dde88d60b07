"""Padding for made-up inputs, as real batches have it."""

import numpy as np

from ..problems import Arrays
from .signature import Signature


def _is_mask(signature: Signature, name: str) -> bool:
    spec = signature.inputs[name]
    if "float" in spec.dtype:
        return len(spec.shape) == 2 and "mask" in name.lower()
    is_whole = spec.dtype in ("bool", "int32", "int64")
    return is_whole and len(spec.shape) >= 2 and name not in signature.table_rows


def ragged_masks(signature: Signature, inputs: Arrays) -> Arrays:
    """Masks in place of those among the inputs. Lengths spread evenly down to a tenth."""
    masks = {}
    for name in (name for name in inputs if _is_mask(signature, name)):
        batch, *_, length = shape = inputs[name].shape
        lengths = np.linspace(length, length // 10, batch) if batch > 1 else [0.55 * length]
        ends = np.expand_dims(np.rint(lengths).clip(1), tuple(range(1, len(shape))))
        masks[name] = np.broadcast_to(np.arange(length) < ends, shape).astype(inputs[name].dtype)
    return masks
