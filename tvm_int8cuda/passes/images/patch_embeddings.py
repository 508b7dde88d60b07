"""A convolution over few channels whose windows tile the image is a plain product.

The kernel that changes the image's layout then cuts it into patches too, at no cost.
"""

from ...graph import ops
from ...graph.ir import Graph, Node
from ...strategy.selection import Strategy
from ...support import dims

_FEW_CHANNELS = 16


def _patches_as_rows(node: Node) -> Node | None:
    if node.op not in ("conv", "int_conv") or node.attrs["groups"] != 1:
        return None
    (x, w, *zeros), window = node.inputs, node.attrs["window"]
    images, down, across, filters = node.shape
    (rows, columns), channels = window.size, dims.largest(x.shape[3])
    tiles = window.size == window.stride and x.shape[1:3] == (down * rows, across * columns)
    if not tiles or any(window.padding) or window.dilation != (1, 1) or channels >= _FEW_CHANNELS:
        return None
    if zeros and (window.taps * channels % 16 or zeros[0].size != 1):  # a direct kernel is as good
        return None
    lines = ops.reshape(x, (images, down, rows, across, columns * channels))
    patches = ops.reshape(ops.transpose(lines, (0, 1, 3, 2, 4)), (images, down, across, -1))
    zeros = [ops.reshape(zero, () if zero.size == 1 else (1, filters)) for zero in zeros]
    return ops.matmul(patches, ops.swap_last(ops.reshape(w, (filters, -1))), *zeros)


def patch_embeddings(graph: Graph, strategy: Strategy) -> None:
    takes_any_gemm = "cutlass" in strategy.allowed
    graph.rewrite(lambda x: _patches_as_rows(x) if takes_any_gemm or x.op == "conv" else None)
