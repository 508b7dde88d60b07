"""Prepares the operands of a product that the model left in float."""

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...problems.epilogue import MIX_BLOCK
from ...support import dims
from ..canonical.find_integer_products import describe
from ..match import peel_views
from ..precision.forms import depth
from ..precision.tolerances import fits_half, is_half, surely_fits_half

# A shorter sum gains nothing from tensor cores, and may be exact arithmetic on positions.
_SHORTEST_HALF_SUM = 16


def _precision(graph: Graph, product: Node) -> str:
    a, b = product.inputs
    if product.dtype == "float16" or not graph.narrows or depth(product) < _SHORTEST_HALF_SUM:
        return product.dtype
    if b.is_constant and b.rank == 3 and b.shape[1:] == (MIX_BLOCK, MIX_BLOCK):
        # It rotates a residual stream, which may pass fp16's range, as T5's does. Its sums are short.
        return "float16" if surely_fits_half(a) else "float32"
    if (fits_half(a) and (b.is_constant or fits_half(b))) or (is_half(a) and is_half(b)):
        return "float16"
    graph.notes.append(
        f"{describe(product)} is multiplied in fp32, which is slow: fp16 may lose what matters in "
        "an operand. Quantize it, or normalize its input in the model."
    )
    return "float32"


def _converted(graph: Graph, x: Node, dtype: str) -> Node:
    """Before any views, where the kernel that makes x can do it, and once for all its readers."""
    source, replay = peel_views(x)
    if source.op == "cast" and source.inputs[0].dtype == dtype:
        return replay(source.inputs[0])
    casts = (user for user in graph.users(source) if (user.op, user.dtype) == ("cast", dtype))
    return replay(next(casts, None) or ops.cast(source, dtype))


def float_operands(graph: Graph, product: Node, a: Node, b: Node) -> tuple[Node, Node, np.ndarray]:
    """In the type that they are multiplied in, and a factor for each column of the result.

    b is [batch, n, k] or, for a convolution, OHWI.
    """
    dtype, factors = _precision(graph, product), np.ones(1)
    if b.is_constant and b.dtype != dtype:
        # Each column's largest weight goes near the top of fp16's range, so that few are below it.
        weights = b.value.reshape(-1, dims.largest(product.shape[-1]), depth(product))
        exponents = np.frexp(np.abs(weights).max((0, 2), initial=0))[1] - 14
        b = ops.const(np.ldexp(weights, -exponents[:, None]).reshape(b.value.shape))
        factors = np.ldexp(1.0, exponents)
    return _converted(graph, a, dtype), _converted(graph, b, dtype), factors
