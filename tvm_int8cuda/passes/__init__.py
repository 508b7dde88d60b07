"""Partitioning: from a graph of plain operators to one in which our kernels do the heavy work."""

from ..errors import Int8CudaError
from ..graph.ir import Graph
from ..strategy import Strategy
from .find_gelu import find_gelu
from .find_integer_products import find_integer_products
from .find_layer_norm import find_layer_norm
from .fuse_attention import fuse_attention
from .fuse_norms import fuse_norms
from .fuse_products import fuse_products
from .fuse_quantizers import fuse_dynamic_quantizers, fuse_static_quantizers
from .merge_projections import merge_projections
from .narrow_floats import narrow_floats
from .offload_pools import offload_pools
from .simplify import simplify
from .unsign_padded_images import unsign_padded_images

FLOATS = ("fp16", "fp32")


def canonicalize(graph: Graph) -> None:
    """One form for every dialect and exporter, so that each fusion is written once."""
    simplify(graph)
    find_gelu(graph)
    find_layer_norm(graph)
    find_integer_products(graph)
    simplify(graph)


def fuse(graph: Graph, strategy: Strategy, floats: str = "fp16") -> None:
    if floats not in FLOATS:
        raise Int8CudaError(f"unknown float precision {floats!r}. Choose fp16 or fp32.")
    half = floats == "fp16"
    unsign_padded_images(graph)
    # Attention and norms go first, or the products would take their matmuls and residuals.
    fuse_attention(graph, strategy, half)
    fuse_norms(graph, strategy)
    fuse_static_quantizers(graph)
    fuse_products(graph, strategy)
    offload_pools(graph, strategy)
    # These three change kernels, so they need all of them in place.
    fuse_dynamic_quantizers(graph, strategy)
    merge_projections(graph, strategy)
    if half:
        narrow_floats(graph, strategy)
    simplify(graph)
