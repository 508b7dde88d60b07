"""What the readers of Relax and of Relay have in common."""

from typing import Any

from ..problems import Window
from ..problems.base import BYTES
from . import ops
from .ir import Node


class NotLiftedError(Exception):
    """The call has no equal among our operators, so it stays as it is."""


def ints(values: Any) -> Any:
    return tuple(int(value) for value in values)


def _window(attrs: Any, size: Any) -> Window:
    padding = ints(attrs.padding)
    padding *= 4 // len(padding)
    return Window(ints(size), ints(attrs.strides), ints(attrs.dilation), padding)


def _reorder(x: Node, have: str, want: str) -> Node:
    if sorted(str(have)) != sorted(str(want)):
        raise NotLiftedError
    return ops.transpose(x, [str(have).index(axis) for axis in str(want)])


def zeros_for(x: list[Node], out: Node) -> list[Node]:
    """A product of bytes into int32 has zero points of 0; other widening products are not ours."""
    if {x[0].dtype, x[1].dtype} <= set(BYTES) and out.dtype == "int32":
        return [ops.const(0, each.dtype) for each in x]
    if x[0].dtype == x[1].dtype == out.dtype:
        return []
    raise NotLiftedError


def zero_as(zero: Node, dtype: str) -> Node:
    """A zero point in its tensor's own type, which must be able to hold it."""
    if zero.op == "cast" and zero.inputs[0].dtype == dtype:
        return zero.inputs[0]
    if zero.dtype != dtype and not zero.fits(dtype):
        raise NotLiftedError
    return ops.cast(zero, dtype)


def convolution(x: Node, w: Node, attrs: Any, zeros: list[Node]) -> Node:
    image = _reorder(x, attrs.data_layout, "NHWC")
    filters = _reorder(w, attrs.kernel_layout, "OHWI")
    result = ops.conv(image, filters, _window(attrs, filters.shape[1:3]), int(attrs.groups), *zeros)
    return _reorder(result, "NHWC", attrs.out_layout or attrs.data_layout)


def max_pool(x: Node, attrs: Any) -> Node:
    """Where ceil_mode matters the shape comes out wrong, which the caller sees."""
    image = _reorder(x, attrs.layout, "NHWC")
    pooled = ops.pool("max_pool", image, _window(attrs, attrs.pool_size))
    return _reorder(pooled, "NHWC", attrs.out_layout or attrs.layout)
