"""Pools whose cost follows their image, however large the window and its padding."""

from typing import Any

from ..graph import ops
from ..graph.ir import Node
from ..problems import Window
from ..support import dims
from .arithmetic import clip


def _outputs(image: Node, window: Window) -> list[int]:
    return list(map(dims.largest, window.output(*image.shape[1:3])))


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


def _covers(window: Window, image: Node) -> bool:
    """Whether there is one output, which reads every pixel."""
    ends = (size - before for size, before in zip(window.size, window.padding, strict=False))
    reaches = all(end >= dims.largest(x) for end, x in zip(ends, image.shape[1:3], strict=True))
    return reaches and window.dilation == (1, 1) == window.output(*image.shape[1:3])


def pooled(op: str, image: Node, window: Window) -> Node:
    """max_pool or sum_pool, in NHWC."""
    if _covers(window, image):
        return ops.reduce(op.removesuffix("_pool"), image, (1, 2))
    if window.taps <= max(49, dims.largest(image.shape[1] * image.shape[2])):
        return ops.pool(op, image, window)
    window = _trimmed(image, window)
    return ops.pool(op, ops.pool(op, image, window.along(0)), window.along(1))


def taps_inside(image: Node, window: Window, margins: tuple[int, ...] | None) -> Node:
    """For each output, how many of its taps lie in the image or within these margins of it."""
    if window.padding == (margins or (0,) * 4):
        return ops.const(window.taps)
    counts = []
    for axis, outputs in enumerate(window.output(*image.shape[1:3])):
        before, after = (margins or (0,) * 4)[axis::2]
        starts = ops.multiply(ops.arange(outputs), window.stride[axis])
        starts = ops.subtract(starts, window.padding[axis])
        gap, ends = window.dilation[axis], []
        for edge in (-before, image.shape[1 + axis] + after):
            room = ops.subtract(ops.sizes(edge + gap - 1), starts)
            ends.append(clip(ops.divide(room, gap), 0, window.size[axis]))
        counts.append(ops.subtract(ends[1], ends[0]))
    return ops.multiply(ops.reshape(counts[0], (1, -1, 1, 1)), ops.reshape(counts[1], (-1, 1)))
