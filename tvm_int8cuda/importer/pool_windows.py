"""Pools whose cost follows their image, however large the window and its padding."""

from typing import Any

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..problems import Window
from ..support import dims


def _outputs(image: Node, window: Window) -> tuple[int, int]:
    return window.output(*map(dims.largest, image.shape[1:3]))


def _trimmed(image: Node, window: Window) -> Window:
    """Without the outer taps that only ever see padding."""
    size: Any = list(window.size)
    padding: Any = list(window.padding)
    for axis, outputs in enumerate(_outputs(image, window)):
        moves, gap = (outputs - 1) * window.stride[axis], window.dilation[axis]
        for side in (axis, axis + 2):
            idle = min(max(padding[side] - moves - window.stride[axis], 0) // gap, size[axis] - 1)
            size[axis], padding[side] = size[axis] - idle, padding[side] - idle * gap
    return Window(tuple(size), window.stride, window.dilation, tuple(padding))


def _along(window: Window, axis: int) -> Window:
    def only(pair: tuple[int, int]) -> Any:
        return tuple(value if i == axis else 1 for i, value in enumerate(pair))

    padding: Any = tuple(width * (i % 2 == axis) for i, width in enumerate(window.padding))
    return Window(only(window.size), only(window.stride), only(window.dilation), padding)


def pooled(op: str, image: Node, window: Window) -> Node:
    """max_pool or sum_pool, in NHWC."""
    if window.taps <= max(49, dims.largest(image.shape[1] * image.shape[2])):
        return ops.pool(op, image, window)
    window = _trimmed(image, window)
    return ops.pool(op, ops.pool(op, image, _along(window, 0)), _along(window, 1))


def taps_inside(image: Node, window: Window, margins: tuple[int, ...] | None) -> np.ndarray:
    """For each output, how many of its taps lie in the image or within these margins of it."""
    counts = []
    for axis, outputs in enumerate(_outputs(image, window)):
        before, after = (margins or (0,) * 4)[axis::2]
        starts = np.arange(outputs) * window.stride[axis] - window.padding[axis]
        first, end = (
            np.clip(-((starts - edge) // window.dilation[axis]), 0, window.size[axis])
            for edge in (-before, dims.largest(image.shape[1 + axis]) + after)
        )
        counts.append(end - first)
    return np.outer(*counts)[None, :, :, None]
