"""Converters for transposed convolutions, norms over an image, and moves between depth and space."""

from typing import Any

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..problems import Window
from ..support import dims
from .layers import as_image, like, window_of
from .operator import Operator, converts


def _rearranged(w: Node, places: np.ndarray) -> Node:
    """The elements of w at these flat places, and 0 at -1. Quantized weights stay quantized."""
    if w.op == "cast" and "float" in w.inputs[0].dtype:
        return ops.cast(_rearranged(w.inputs[0], places), w.dtype)
    present = ops.const(places >= 0)
    # An absent element takes the scale and zero point of one that is present in its filter.
    stand_ins = np.maximum(places.max((1, 2, 3), keepdims=True), 0)

    def pick(x: Node, at: np.ndarray) -> Node:
        return ops.take(ops.reshape(ops.broadcast(x, w.shape), (-1,)), ops.const(at), 0)

    at = np.where(places >= 0, places, stand_ins)
    if w.op != "dequantize" or not all(each.is_constant for each in w.inputs):
        return ops.elementwise("where", present, pick(w, at), 0)
    by_filter = all(x.size == ops.with_rank(x, w.rank).shape[1] for x in w.inputs[1:])
    values = pick(w.inputs[0], at)
    scale, zero = (
        x if x.size == 1 else pick(x, stand_ins if by_filter else at) for x in w.inputs[1:]
    )
    return ops.dequantize(ops.elementwise("where", present, values, zero), scale, zero)


def _cropped_margins(op: Operator, image: Node, window: Window) -> list[tuple[int, int]]:
    """What a transposed convolution leaves out before and after its result, along y and x."""
    extra = [0, 0, *op.attribute("output_padding", [])][-2:]
    wanted = [None, None, *op.attribute("output_shape", [])[2 - op[0].rank :]][-2:]
    mode, margins = op.attribute("auto_pad", "NOTSET"), []
    for axis in (0, 1):
        before, after = window.padding[axis::2]
        total = window.reach(axis) + extra[axis] - window.stride[axis]
        if (length := wanted[axis]) is not None:
            extent = image.shape[1 + axis]
            ops.require_size(isinstance(extent, int), "its output_shape needs a fixed image")
            total += dims.largest(extent) * window.stride[axis] - length
        if length is not None or mode.startswith("SAME"):
            before = max(total + (mode != "SAME_UPPER"), 0) // 2
            after = total - before if length is not None else max(total - before, 0)
        margins.append((before, after - extra[axis]))
    return margins


@converts("ConvTranspose")
def _conv_transpose(op: Operator) -> Node:
    """An ordinary convolution that makes, for each pixel, a block of stride x stride pixels."""
    image, w, groups = as_image(op[0]), op[1], op.attribute("group", 1)
    ops.require(w.rank == op[0].rank and not dims.symbols(w.shape), f"its filters are {w.shape}")
    channels, filters, *size = map(dims.largest, w.shape)
    ops.require(
        groups > 0 and channels % groups == 0, f"{channels} channels have no {groups} groups"
    )
    given = window_of(op, size)
    places = np.arange(dims.largest(w.size)).reshape(groups, -1, filters, *given.size)
    padding: Any = [0] * 4
    crops = []
    for axis, (before, after) in enumerate(_cropped_margins(op, image, given)):
        stride, reach = given.stride[axis], given.reach(axis)
        taps = -(-reach // stride)
        # The last axis but one moves to the end, as (tap, place in the block).
        spread = np.full((*places.shape[:3], *places.shape[4:], taps * stride), -1)
        spread[..., : reach : given.dilation[axis]] = np.moveaxis(places, 3, -1)
        places = spread.reshape(*spread.shape[:-1], taps, stride)[..., ::-1, :]
        skipped = min(before // stride, taps - 1)
        padding[axis::2] = taps - 1 - skipped, max((reach - after - 1) // stride, 0)
        length = dims.quotient((image.shape[1 + axis] - 1) * stride + reach - before - after)
        crops.append((before - skipped * stride, length))
    places = places.transpose(0, 4, 6, 2, 3, 5, 1)  # group, block y and x, filter, taps, channel
    weights = _rearranged(w, places.reshape(-1, *places.shape[4:]))
    out = ops.conv(image, weights, Window(places.shape[4:6], padding=tuple(padding)), groups)
    if op.optional(2):
        biases = ops.broadcast(ops.reshape(op[2], (groups, 1, 1, filters)), places.shape[:4])
        out = ops.add(out, ops.reshape(biases, (-1,)))
    if groups == 1:
        out = _blocks_to_pixels(out, given.stride, (*given.stride, filters), (0, 1, 3, 2, 4, 5))
    else:
        out = _blocks_to_pixels(out, given.stride, places.shape[:4], (0, 1, 4, 2, 5, 3, 6))
    for axis, (start, length) in enumerate(crops):
        out = ops.slice_(out, 1 + axis, start, length)
    return like(out, op[0])


def _blocks_to_pixels(
    image: Node, block: tuple[int, int], depth: tuple[int, ...], order: tuple[int, ...]
) -> Node:
    images, height, width, _ = image.shape
    moved = ops.transpose(ops.reshape(image, (images, height, width, *depth)), order)
    return ops.reshape(moved, (images, height * block[0], width * block[1], -1))


def _block_size(op: Operator) -> int:
    ops.require(op[0].rank == 4 and op.attribute("blocksize", 0) > 0, "it needs images and blocks")
    return op.attribute("blocksize")


@converts("DepthToSpace")
def _depth_to_space(op: Operator) -> Node:
    side = _block_size(op)
    depth, order = (side, side, -1), (0, 1, 3, 2, 4, 5)
    if op.attribute("mode") == "CRD":
        depth, order = (-1, side, side), (0, 1, 4, 2, 5, 3)
    return ops.to_nchw(_blocks_to_pixels(ops.to_nhwc(op[0]), (side, side), depth, order))


@converts("SpaceToDepth")
def _space_to_depth(op: Operator) -> Node:
    side, image = _block_size(op), ops.to_nhwc(op[0])
    height, width = (dims.quotient(extent, side) for extent in image.shape[1:3])
    for blocks, extent in zip((height, width), image.shape[1:3], strict=True):
        ops.require_equal((blocks * side, extent), f"{extent} pixels are not whole blocks")
    split = ops.reshape(image, (image.shape[0], height, side, width, side, -1))
    order = (0, 1, 3, 5, 2, 4) if op.attribute("mode") == "CRD" else (0, 1, 3, 2, 4, 5)
    moved = ops.transpose(split, order)
    return ops.to_nchw(ops.reshape(moved, (image.shape[0], height, width, -1)))


def _group_norm(x: Node, groups: dims.Dim, scale: Node, bias: Node, epsilon: float) -> Node:
    """Computed with the channels last. The scale and bias are for each group or each channel."""
    ops.require(x.rank >= 3, f"it needs images, not {x.shape}")
    last = ops.transpose(x, (0, *range(2, x.rank), 1))
    pixels = dims.product(x.shape[2:])
    wide = ops.cast(last, "float64" if x.dtype == "float64" else "float32")
    grouped = ops.reshape(wide, (x.shape[0], pixels, groups, -1))
    centred = ops.subtract(grouped, ops.reduce("mean", grouped, (1, 3)))
    variance = ops.reduce("mean", ops.multiply(centred, centred), (1, 3))
    scale, bias = (ops.reshape(ops.cast(each, wide.dtype), (groups, -1)) for each in (scale, bias))
    gain = ops.divide(scale, ops.elementwise("sqrt", ops.add(variance, epsilon)))
    out = ops.reshape(ops.cast(ops.add(ops.multiply(centred, gain), bias), x.dtype), last.shape)
    return ops.transpose(out, (0, x.rank - 1, *range(1, x.rank - 1)))


@converts("GroupNormalization", "InstanceNormalization")
def _norm(op: Operator) -> Node:
    x, groups = op[0], op.attribute("num_groups") or op[1].size
    # PyTorch writes a GroupNorm as an InstanceNormalization of the image in [N, groups, -1].
    if x.op == "reshape" and x.shape[1:2] == (groups,) and (source := x.inputs[0]).rank >= 3:
        whole_channels = dims.divide(source.shape[1], groups) is not None
        x = source if source.shape[0] == x.shape[0] and whole_channels else x
    normal = _group_norm(x, groups, op[1], op[2], op.attribute("epsilon", 1e-5))
    return ops.reshape(normal, op[0].shape)
