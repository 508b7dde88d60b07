"""Partitioning: from a graph of plain operators to one in which our kernels do the heavy work."""

from collections.abc import Callable
from typing import Any

from ..graph.ir import Graph
from ..graph.text import as_text
from ..strategy.selection import Strategy
from ..support.errors import Int8CudaError
from ..support.tracing import NO_DUMP, Dump, phase
from .attention.fuse_attention import fuse_attention
from .attention.join_projections import join_projections
from .attention.merge_projections import merge_projections
from .attention.normalize_values import normalize_values
from .canonical.find_gelu import find_gelu
from .canonical.find_integer_products import find_integer_products
from .canonical.find_layer_norm import find_layer_norm
from .canonical.find_token_scales import find_token_scales
from .canonical.join_pads import join_pads
from .canonical.simplify import simplify
from .canonical.widen_fp16 import widen_fp16
from .fallback.check_lookups import check_lookups
from .fallback.generate_kernels import generate_kernels
from .fallback.infinite_extremes import allow_infinite_extremes
from .fallback.note_leftovers import note_leftovers
from .fallback.offload_indexing import offload_indexing
from .images.fuse_copies import fuse_copies
from .images.hoist_past_moves import hoist_past_moves
from .images.merge_groups import merge_groups
from .images.offload_pools import offload_pools
from .images.quantize_pixels import quantize_pixels
from .images.read_parts import read_parts
from .images.unsign_padded_images import unsign_padded_images
from .padding.read_rows import keep_read_rows
from .padding.score_limit import limit_scores
from .padding.skip_padding import skip_padding
from .precision.narrow_floats import narrow_floats
from .precision.shorten_roundings import shorten_roundings
from .precision.tolerances import find_tolerances
from .products.fuse_products import fuse_products
from .products.join_tails import join_tails
from .rows.fuse_norms import fuse_norms
from .rows.fuse_quantizers import fuse_dynamic_quantizers, fuse_static_quantizers
from .rows.fuse_token_quantizers import fuse_token_quantizers

FLOATS = ("fp16", "fp32")


def _runner(graph: Graph, dump: Dump) -> Callable[..., None]:
    def run(graph_pass: Callable[..., None], *arguments: Any) -> None:
        with phase(graph_pass.__name__):
            graph_pass(graph, *arguments)
        dump.stage(f"{graph_pass.__name__}.txt", lambda: as_text(graph))

    return run


def canonicalize(graph: Graph, dump: Dump = NO_DUMP) -> None:
    """One form for every dialect and exporter, so that each fusion is written once."""
    run = _runner(graph, dump)
    run(simplify)
    run(find_gelu)
    run(widen_fp16)
    run(find_layer_norm)
    run(find_token_scales)
    run(join_pads)
    run(find_integer_products)
    run(simplify)


def _prepare(run: Callable[..., None], half: bool) -> None:
    """Rewrites plain operators into the forms that the kernels take."""
    run(hoist_past_moves)
    run(merge_groups)
    if half:
        run(normalize_values)
        run(find_tolerances)
    run(unsign_padded_images)
    run(limit_scores)


def _make_kernels(run: Callable[..., None], strategy: Strategy, half: bool) -> None:
    """Attention and norms go first, or the products would take their matmuls and residuals."""
    run(fuse_attention, strategy, half)
    run(fuse_norms, strategy)
    run(fuse_static_quantizers)
    run(fuse_products, strategy)
    run(offload_pools, strategy)
    run(offload_indexing, strategy)


def _improve_kernels(run: Callable[..., None], strategy: Strategy, half: bool) -> None:
    """These change kernels, so they need all of them in place."""
    run(fuse_copies, strategy)
    run(read_parts, strategy)
    run(quantize_pixels, strategy)
    run(fuse_dynamic_quantizers, strategy)
    run(fuse_token_quantizers, strategy)
    run(merge_projections, strategy)
    run(shorten_roundings, strategy)
    if half:
        run(narrow_floats, strategy)
    run(simplify)


def _finish(run: Callable[..., None], strategy: Strategy, half: bool) -> None:
    """Generates kernels for the rest. Tails join last, as earlier passes know only plain GEMMs."""
    run(check_lookups)
    run(generate_kernels, strategy)
    if half:
        run(narrow_floats, strategy)
    run(join_tails, strategy)
    run(join_projections, strategy)
    run(note_leftovers, strategy)
    run(allow_infinite_extremes)


def fuse(
    graph: Graph,
    strategy: Strategy,
    floats: str = "fp16",
    dump: Dump = NO_DUMP,
    padding: str = "keep",
) -> None:
    if floats not in FLOATS:
        raise Int8CudaError(f"unknown float precision {floats!r}. Choose fp16 or fp32.")
    # Nothing under Vulkan would notice an overflow of fp16.
    graph.narrows = half = floats == "fp16" and not strategy.gpu.is_vulkan
    run = _runner(graph, dump)
    _prepare(run, half)
    _make_kernels(run, strategy, half)
    _improve_kernels(run, strategy, half)
    run(skip_padding, strategy, padding)
    run(keep_read_rows, strategy)
    _finish(run, strategy, half)
