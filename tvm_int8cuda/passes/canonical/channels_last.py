"""Rewrites that keep what follows a convolution in NHWC. `simplify` runs them with its own.

ONNX's layout is a transpose after each convolution, and one before the next. These sink the first
until it meets the second. Tensors that no convolution made are left as other passes expect them.
"""

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ...graph.pattern import Op, rule
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS
from ...support import dims
from ...support.dims import Shape

CONVOLUTIONS = ("conv", "int_conv")
MOVES = ("reshape", "transpose", "broadcast", "slice", "take", "pad", "concat", "max_pool")
_CHANNELS_FIRST = ((0, 3, 1, 2), (0, 2, 1))
_FURTHEST = 64  # operators from a convolution


def follows_convolution(node: Node) -> bool:
    found = [node]
    for each in found:
        if each.op in CONVOLUTIONS or len(found) > _FURTHEST:
            return each.op in CONVOLUTIONS
        if each.op in ELEMENTWISE or each.op in (*MOVES, *REDUCTIONS, "sum_pool"):
            found += [x for x in each.inputs if x.op != "const" and x not in found]
    return False


def _is_image(node: Node) -> bool:
    is_turned = node.op == "transpose" and node.attrs["axes"] in _CHANNELS_FIRST
    return is_turned and follows_convolution(node)


def _past_picks(node: Node) -> Node | None:
    picks = node.op == "slice" or (node.op == "take" and node.inputs[1].rank == 1)
    if not picks or not _is_image(node.inputs[0]):
        return None
    (image,), axes = node.inputs[0].inputs, node.inputs[0].attrs["axes"]
    axis = node.attrs["axis"]
    shape = ops.resized(image.shape, axes[axis], node.shape[axis])
    attrs = node.attrs | {"axis": axes[axis]}
    picked = ops.make(node.op, [image, *node.inputs[1:]], shape, node.dtype, **attrs)
    return ops.transpose(picked, axes)


def _channel_axes(shape: Shape, images: dims.Dim, channels: dims.Dim) -> int | None:
    """How many axes after the first are the channels, if some are."""
    counts = range(1, len(shape) - 1) if shape[:1] == (images,) else ()
    return next((n for n in counts if dims.product(shape[1 : 1 + n]) == channels), None)


@rule(Op("reshape", Op("transpose", "image", named="source")))
def _past_reshape(node: Node, source: Node, image: Node) -> Node | None:
    """For a reshape that regroups the channels among themselves, and the pixels among themselves."""
    if (axes := source.attrs["axes"])[0] != 0:
        return None
    # The axes that come first here are the last in memory, in any order: a shuffle of channels.
    leading = axes.index(1) - 1
    if leading == 0 or axes[1 + leading :] != tuple(range(1, source.rank - leading)):
        return None
    count = _channel_axes(node.shape, source.shape[0], dims.product(source.shape[1 : 1 + leading]))
    if count is None or not follows_convolution(image):
        return None
    pixels = node.shape[1 + count :]
    shuffled = ops.transpose(image, (0, *axes[1 + leading :], *axes[1 : 1 + leading]))
    moved = ops.reshape(shuffled, (node.shape[0], *pixels, *node.shape[1 : 1 + count]))
    return ops.transpose(moved, (0, *range(1 + len(pixels), node.rank), *range(1, 1 + len(pixels))))


def _past_other_operands(node: Node) -> Node | None:
    """Where an image meets a model's input or a linear layer's gate, that is transposed instead."""
    if node.op not in ELEMENTWISE and node.op != "concat":
        return None
    images = [x for x in node.inputs if x.rank == node.rank and _is_image(x)]
    others = [x for x in node.inputs if x not in images and x.size != 1 and not x.is_constant]
    would_sink = (x.op == "transpose" or follows_convolution(x) for x in others)
    if not images or not others or any(would_sink):
        return None
    axes = images[0].attrs["axes"]
    back = np.argsort(axes).tolist()
    inputs = [
        ops.transpose(ops.with_rank(x, node.rank), back) if x.rank else x for x in node.inputs
    ]
    attrs = {"axis": axes[node.attrs["axis"]]} if node.op == "concat" else {}
    shape = [node.shape[axis] for axis in back]
    return ops.transpose(ops.make(node.op, inputs, shape, node.dtype, **attrs), axes)


RULES = (_past_picks, _past_reshape, _past_other_operands)
