"""Relay's int8 nn.dense, nn.batch_matmul and nn.conv2d, each by itself, as problems."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tvm import topi
from tvm.topi.utils import get_const_tuple

from ...problems import Conv2d, Gemm, Product, Window

# The problem; its operands in our layout; and how to turn its result into the operator's.
Lowered = tuple[Product, Any, Any, tuple[Any, ...], Callable[[Any], Any]]


def _dense(a: Any, b: Any) -> Lowered:
    (m, k), (n, _) = get_const_tuple(a.shape), get_const_tuple(b.shape)
    return Gemm(m, n, k), a, b, (m, n), lambda out: out


def _batch_matmul(a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> Lowered:
    a = topi.transpose(a, (0, 2, 1)) if transpose_a else a
    b = b if transpose_b else topi.transpose(b, (0, 2, 1))
    (a_batch, m, k), (b_batch, n, _) = get_const_tuple(a.shape), get_const_tuple(b.shape)
    batch, shared = max(a_batch, b_batch), None if a_batch == b_batch else "ab"[b_batch == 1]
    return Gemm(m, n, k, batch, shared), a, b, (batch, m, n), lambda out: out


def _reorder(x: Any, have: str, want: str) -> Any:
    return x if have == want else topi.transpose(x, [have.index(axis) for axis in want])


def _conv2d(a: Any, b: Any, layout: str, kernel_layout: str, *window: Any) -> Lowered:
    a, b = _reorder(a, str(layout), "NHWC"), _reorder(b, str(kernel_layout), "OHWI")
    image, (filters, *size, _) = get_const_tuple(a.shape), get_const_tuple(b.shape)
    problem = Conv2d(
        image[0],
        image[1],
        image[2],
        image[3],
        filters,
        Window(tuple(size), *map(get_const_tuple, window)),
    )
    shape = (image[0], *problem.window.output(*image[1:3]), filters)
    return problem, a, b, shape, lambda out: _reorder(out, "NHWC", str(layout))


LOWER: dict[str, Callable[..., Lowered]] = {
    "dense": _dense,
    "batch_matmul": _batch_matmul,
    "conv2d": _conv2d,
}


def lowered(op: str, a: Any, b: Any, *options: Any) -> Lowered:
    problem, *rest = LOWER[op](a, b, *options)
    return dataclasses.replace(problem, a_dtype=a.dtype, b_dtype=b.dtype), *rest  # type: ignore[return-value]
