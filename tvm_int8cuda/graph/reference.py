"""What each operator computes, in NumPy: for folding constants, and for running on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..problems import Window
from ..problems.elementwise import ELEMENTWISE, REDUCTIONS
from ..problems.kinds.norm import index_error
from ..problems.kinds.product import exact_product
from ..problems.kinds.quantize import dynamic_params
from ..support.dims import Dim, largest
from .indexing import INDEXING, compute_indexing
from .ir import Node


def reduced_in(dtype: str) -> str:
    """Sums are never accumulated in fp16, and TVM cannot reduce bools."""
    return {"float16": "float32", "bool": "int8"}.get(dtype, dtype)


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _rms_norm(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, epsilon: float) -> np.ndarray:
    squares = np.square(x, dtype=reduced_in(x.dtype.name))
    return x / np.sqrt(squares.mean(-1, keepdims=True) + epsilon) * gamma + beta


def _layer_norm(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, epsilon: float) -> np.ndarray:
    return _rms_norm(x - x.mean(-1, "float32", keepdims=True), gamma, beta, epsilon)


def _take(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not -x.shape[axis] <= index < x.shape[axis]:
            raise index_error(index, x.shape[axis])
    return np.take(x, indices, axis)


def _conv(x: np.ndarray, w: np.ndarray, window: Window, groups: int, multiply: Any) -> np.ndarray:
    patches = window.patches(x, 0)
    rows = patches.reshape(-1, w.shape[1] * w.shape[2], groups, w.shape[3]).transpose(2, 0, 1, 3)
    out = multiply(rows.reshape(groups, -1, w[0].size), w.reshape(groups, -1, w[0].size))
    return out.swapaxes(0, 1).reshape(*patches.shape[:3], -1)


def _centred(x: np.ndarray, zero: np.ndarray) -> np.ndarray:
    return x.astype("int16") - zero


_OTHERS: dict[str, Callable[..., Any]] = {
    "transpose": np.transpose,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "take": _take,
    "pad": lambda x, widths, value: np.pad(x, widths, constant_values=value),
    "cumsum": lambda x, axis: np.cumsum(x, axis),
    "argmax": lambda x, axis: np.argmax(x, axis, keepdims=True),
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "matmul": np.matmul,
    "int_matmul": lambda a, b, za, zb: exact_product(
        _centred(a, za), _centred(b, zb).swapaxes(-1, -2)
    ),
    "conv": lambda x, w, **how: _conv(x, w, multiply=lambda a, b: a @ b.swapaxes(1, 2), **how),
    "int_conv": lambda x, w, zx, zw, **how: _conv(
        _centred(x, zx), _centred(w, zw), multiply=exact_product, **how
    ),
    "max_pool": lambda x, window: window.maxima(x),
    "sum_pool": lambda x, window: window.patches(x, 0).sum((3, 4)),
    "dynamic_params": dynamic_params,
}


def compute(
    node: Node, arrays: Sequence[np.ndarray], size: Callable[[Dim], int] = largest
) -> np.ndarray:
    """The node's value from its inputs'. `size` gives the value of a dimension."""
    shape, attrs = tuple(map(size, node.shape)), node.attrs
    with np.errstate(all="ignore"):
        if node.op in ELEMENTWISE:
            result = ELEMENTWISE[node.op].numpy(*arrays)
        elif 0 in shape:
            result = np.zeros(shape)
        elif node.op in REDUCTIONS:
            result = REDUCTIONS[node.op](arrays[0], attrs["axes"], keepdims=True)
        elif node.op in INDEXING:
            result = compute_indexing(node, arrays, size)
        elif node.op == "reshape":
            result = arrays[0].reshape(shape)
        elif node.op == "broadcast":
            result = np.broadcast_to(arrays[0], shape)
        elif node.op == "arange":
            result = np.arange(shape[0])
        elif node.op == "slice":
            picked = size(attrs["start"]) + attrs["step"] * np.arange(shape[attrs["axis"]])
            result = np.take(arrays[0], picked, attrs["axis"])
        else:
            result = _OTHERS[node.op](*arrays, **attrs)
        symbolic = any(array.dtype == object for array in arrays)
        return np.asarray(result, object if symbolic else node.dtype)
