"""Every backend, a line each."""

from collections.abc import Sequence
from pkgutil import resolve_name

from ..problems import Problem, Product
from ..support.errors import Int8CudaError
from .base import Backend

# Of those that take the same kind of problem, the earlier is preferred.
ALL_BACKENDS: list[Backend] = [
    resolve_name(f"{__package__}.{name}")()
    for name in (
        "cutlass:Cutlass",
        "gemm.tails:CutlassNormed",
        "gemm.tails:CutlassHeaded",
        "cublas:Cublas",
        "cudnn:Cudnn",
        "cudnn.int8x32:CudnnInt8x32",
        "tir:TensorCore",
        "tir:Dp4a",
        "attention.attention:FusedAttention",
        "attention.heads:FusedHeads",
        "attention.projected:FusedProjections",
        "conv.depthwise:FusedDepthwise",
        "rows.norm:FusedNorm",
        "conv.pixels:FusedPixels",
        "conv.pool:FusedPool",
        "rows.quantize:FusedQuantize",
        "attention.relative:FusedRelative",
        "rows.recurrence:FusedRecurrence",
        "rows.row_moves:RowMoves",
        "indexing:Indexing",
        "generated:Generated",
    )
]
# Those that --backends chooses among.
BACKENDS = {backend.name: backend for backend in ALL_BACKENDS if Product in backend.takes}


def backends_for(problem: Problem) -> dict[str, Backend]:
    """Those for its most special kind: one that takes any convolution knows nothing of groups."""
    by_kind = (
        {b.name: b for b in ALL_BACKENDS if kind in b.takes} for kind in type(problem).__mro__
    )
    return next(filter(None, by_kind), {})


def parse_backends(names: str | Sequence[str] | None) -> tuple[str, ...]:
    if names is None:
        return tuple(BACKENDS)
    listed = names.replace(",", " ").lower().split() if isinstance(names, str) else list(names)
    if not listed or any(name not in BACKENDS for name in listed):
        raise Int8CudaError(f"unknown backend in {names!r}. Choose from {', '.join(BACKENDS)}.")
    return tuple(dict.fromkeys(listed))
