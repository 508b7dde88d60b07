"""Joins a convolution's narrow groups into ones that are wide enough for tensor cores.

A filter then has zeros for the channels of its neighbours, which costs less than narrow products.
"""

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...problems.base import middle
from ..canonical.channels_last import CONVOLUTIONS


def is_depthwise(conv: Node) -> bool:
    """Of bytes, with one filter for each channel. That has a kernel of its own."""
    groups = conv.attrs["groups"]
    return conv.op == "int_conv" and 1 < groups == conv.shape[3] == conv.inputs[0].shape[3]


def _merged(node: Node) -> Node | None:
    groups = node.attrs["groups"] if node.op in CONVOLUTIONS else 1
    if groups == 1 or is_depthwise(node) or not all(x.is_constant for x in node.inputs[1::2]):
        return None
    weights = node.inputs[1].value
    zero = node.inputs[3].value if node.op == "int_conv" else np.zeros((), weights.dtype)
    filters, channels = len(weights) // groups, weights.shape[3]

    def suits(count: int) -> bool:
        row = count * channels * weights.itemsize
        is_aligned = groups % count == count * filters % 16 == row % 4 == 0
        return is_aligned and max(row, count * filters) >= 32

    # The weights' zero points need the sum of each patch, which only a single group has.
    is_symmetric = (zero == middle(weights.dtype.name)).all()
    count = next(filter(suits, range(1, groups if is_symmetric else 0)), groups)
    if count == 1:
        return None
    own = np.arange(len(weights))[:, None] // filters % count == np.arange(count).repeat(channels)
    wide = ops.const(np.where(own[:, None, None], np.tile(weights, count), zero))
    return ops.conv(node.inputs[0], wide, node.attrs["window"], groups // count, *node.inputs[2:])


def merge_groups(graph: Graph) -> None:
    graph.rewrite(_merged)
