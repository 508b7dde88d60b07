"""Partitioning: from a graph of plain operators to one in which our kernels do the heavy work."""

from functools import partial

from ..graph.ir import Graph
from ..graph.text import as_text
from ..strategy.selection import Strategy
from ..support.errors import Int8CudaError
from ..support.tracing import NO_DUMP, Dump, phase
from .attention.fuse_attention import fuse_attention
from .attention.merge_projections import merge_projections
from .canonical.find_gelu import find_gelu
from .canonical.find_integer_products import find_integer_products
from .canonical.find_layer_norm import find_layer_norm
from .canonical.find_token_scales import find_token_scales
from .canonical.join_pads import join_pads
from .canonical.simplify import simplify
from .canonical.widen_halves import widen_halves
from .fallback.generate_kernels import generate_kernels
from .fallback.infinite_extremes import allow_infinite_extremes
from .fallback.note_leftovers import note_leftovers
from .images.fuse_copies import fuse_copies
from .images.hoist_past_moves import hoist_past_moves
from .images.merge_groups import merge_groups
from .images.offload_pools import offload_pools
from .images.quantize_pixels import quantize_pixels
from .images.read_parts import read_parts
from .images.unsign_padded_images import unsign_padded_images
from .padding.skip_padding import skip_padding
from .precision.magnitudes import guess_magnitudes
from .precision.narrow_floats import narrow_floats
from .precision.shorten_roundings import shorten_roundings
from .products.fuse_products import fuse_products
from .products.join_tails import join_tails
from .rows.fuse_norms import fuse_norms
from .rows.fuse_quantizers import fuse_dynamic_quantizers, fuse_static_quantizers
from .rows.fuse_token_quantizers import fuse_token_quantizers

FLOATS = ("fp16", "fp32")


def _run(graph: Graph, dump: Dump, *passes: partial[None]) -> None:
    for each in passes:
        with phase(each.func.__name__):
            each(graph)
        dump.stage(f"{each.func.__name__}.txt", lambda: as_text(graph))


def canonicalize(graph: Graph, dump: Dump = NO_DUMP) -> None:
    """One form for every dialect and exporter, so that each fusion is written once."""
    _run(
        graph,
        dump,
        partial(simplify),
        partial(find_gelu),
        partial(widen_halves),
        partial(find_layer_norm),
        partial(find_token_scales),
        partial(join_pads),
        partial(find_integer_products),
        partial(simplify),
    )


def fuse(
    graph: Graph,
    strategy: Strategy,
    floats: str = "fp16",
    dump: Dump = NO_DUMP,
    padding: str = "keep",
) -> None:
    if floats not in FLOATS:
        raise Int8CudaError(f"unknown float precision {floats!r}. Choose fp16 or fp32.")
    graph.narrows = half = floats == "fp16"
    _run(
        graph,
        dump,
        partial(hoist_past_moves),
        partial(merge_groups),
        *[partial(guess_magnitudes)] * half,
        partial(unsign_padded_images),
        # Attention and norms go first, or the products would take their matmuls and residuals.
        partial(fuse_attention, strategy=strategy, half=half),
        partial(fuse_norms, strategy=strategy),
        partial(fuse_static_quantizers),
        partial(fuse_products, strategy=strategy),
        partial(offload_pools, strategy=strategy),
        # These change kernels, so they need all of them in place.
        partial(fuse_copies, strategy=strategy),
        partial(read_parts, strategy=strategy),
        partial(quantize_pixels, strategy=strategy),
        partial(fuse_dynamic_quantizers, strategy=strategy),
        partial(fuse_token_quantizers, strategy=strategy),
        partial(merge_projections, strategy=strategy),
        partial(shorten_roundings, strategy=strategy),
        *[partial(narrow_floats, strategy=strategy)] * half,
        partial(simplify),
        partial(skip_padding, strategy=strategy, padding=padding),
        partial(generate_kernels, strategy=strategy),
        *[partial(narrow_floats, strategy=strategy)] * half,
        partial(join_tails, strategy=strategy),
        partial(note_leftovers, strategy=strategy),
        partial(allow_infinite_extremes),
    )
