"""Has a product's epilogue apply the block-diagonal matrix of its residual.

A file whose residual stream is rotated has one wherever the stream changes its basis.
"""

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, steps_of, with_steps
from ...problems import Gemm
from ...problems.epilogue import MIX_BLOCK
from ...strategy.selection import Strategy
from ..match import stored_form
from ..precision.tolerances import surely_fits_half


def _past_swap(x: Node, rows: object, blocks: object) -> Node | None:
    """What is behind a swap of rows and blocks. That is no move at all if there is one of either."""
    if 1 in (rows, blocks):
        return base(x)
    is_swap = x.op == "transpose" and x.attrs["axes"] == (1, 0, 2)
    return x.inputs[0] if is_swap else None


def block_product(node: Node) -> tuple[Node, Node] | None:
    """(x, the matmul), if the node is each block of x's columns times a constant matrix of its own."""
    swapped = base(node)
    product = swapped.inputs[0] if swapped.op == "transpose" else swapped
    if product.op != "matmul" or product.rank != 3 or not product.inputs[1].is_constant:
        return None
    (blocks, rows, _), (a, matrices) = product.shape, product.inputs
    fits = matrices.shape == (blocks, MIX_BLOCK, MIX_BLOCK) and a.shape == product.shape
    if not fits or node.shape[-1:] != (blocks * MIX_BLOCK,):
        return None
    x = _past_swap(a, rows, blocks)
    return (x, product) if x and _past_swap(swapped, rows, blocks) is product else None


def with_mixed_residual(graph: Graph, strategy: Strategy, call: KernelCall) -> KernelCall:
    """The same call, if its residual is no such product or no kernel can mix it."""
    gemm = call.problem
    if not isinstance(gemm, Gemm) or gemm.epilogue.steps[:1] != ("residual",):
        return call
    (first, *steps), out_zero = steps_of(call)
    found = block_product(call.operands["residual"])
    if not found or found[1].inputs[1].size != gemm.n * MIX_BLOCK or "bias" in gemm.epilogue.steps:
        return call
    x, scale, zero = stored_form(found[0])
    if x.dtype == "float32" and graph.narrows and surely_fits_half(x):
        x = ops.cast(base(x), "float16")
    exact = found[1].inputs[1].value.astype("float64").swapaxes(1, 2) * scale * first.x
    with np.errstate(over="ignore"):
        mix = exact.astype("float16")
    # Subnormal entries lose digits, which is no loss beside the largest one.
    allowed = np.abs(exact).max() * (2**-11 if graph.narrows else 2**-16)
    if zero or x.dtype not in ("int8", "float16") or not np.abs(mix - exact).max() <= allowed:
        return call
    mixed = with_steps(call, steps, out_zero, mixed_residual=True, residual_dtype=x.dtype)
    mixed = mixed.changed(mixed.problem, residual=x, mix=ops.const(mix.reshape(-1, MIX_BLOCK)))
    return mixed if strategy.takes(mixed.problem) else call
