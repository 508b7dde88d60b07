"""Fills heads up with zeros, to a size that the kernels take.

The zeros go into the weights on both sides of the attention, so that nothing is copied at run time.
"""

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...support import dims
from .operands import OperandReader, replayed
from .scores import PRODUCTS


def padded_size(size: int) -> int:
    """Heads of 32 and 64 have the fastest kernels."""
    if size % 8 == 0:
        return size
    return next((whole for whole in (32, 64) if 0 < whole - size < 16), size + -size % 8)


def _with_zeros(x: Node, axis: int, size: int, zero: float = 0) -> Node:
    """Each `size` entries along the axis are a head."""
    axis = ops.axis_of(x, axis)
    heads = ops.reshape(x, ops.resized(x.shape, axis, -1, size))
    widths = [(0, (padded_size(size) - size) * (i == axis + 1)) for i in range(heads.rank)]
    if x.is_constant:
        padded = ops.const(np.pad(heads.value, widths, constant_values=zero))
    else:
        padded = ops.pad(heads, widths, zero)
    return ops.reshape(padded, ops.resized(x.shape, axis, -1))


def _is_wide(x: Node) -> bool:
    return x.rank > 0 and x.shape[-1] != 1


def _has_whole_heads(x: Node, size: int) -> bool:
    return _is_wide(x) and isinstance(x.shape[-1], int) and x.shape[-1] % size == 0


def _keeps_zeros(node: Node) -> bool:
    """Whether what stands for 0 in all of its wide operands gives what stands for 0."""
    first, *rest = node.inputs
    if node.op == "dequantize":
        source = base(first)
        zeros = source.inputs[2:] if source.op == "quantize" else ()
        is_own = any(z is rest[1] or z.scalar == rest[1].scalar is not None for z in zeros)
        return is_own and not any(map(_is_wide, rest))
    if node.op == "quantize":
        return not any(map(_is_wide, rest))
    if node.op == "cast":
        return np.dtype(first.dtype).itemsize > 1
    return node.op in ("multiply", "abs") or (node.op == "add" and all(map(_is_wide, node.inputs)))


def _has_constant_weights(node: Node) -> bool:
    weights = (*node.inputs[1:2], *node.inputs[3:])
    return node.op in PRODUCTS and weights[0].rank == 2 and all(x.is_constant for x in weights)


def _projected(x: Node, size: int) -> Node | None:
    """x with its heads filled up, by way of the constants that it is made from."""
    if x.is_constant:
        return _with_zeros(x, -1, size)
    if x.op == "reshape":
        inner = _projected(x.inputs[0], size) if _has_whole_heads(x.inputs[0], size) else None
        return inner and ops.reshape(inner, (*x.shape[:-1], -1))
    if _has_constant_weights(x):
        a, weights, *zeros = x.inputs
        zero = (zeros[1].scalar or 0) if zeros else 0
        zeros[1:] = [_with_zeros(z, -1, size) if _is_wide(z) else z for z in zeros[1:]]
        return ops.matmul(a, _with_zeros(weights, 1, size, zero), *zeros)
    if not (x.inputs and _keeps_zeros(x)):
        return None
    found = [_projected(each, size) if _is_wide(each) else each for each in x.inputs]
    inputs = [each for each in found if each]
    return _widened(x, inputs) if len(inputs) == len(found) else None


def _widened(node: Node, inputs: list[Node]) -> Node:
    return ops.make(node.op, inputs, ops.broadcast_shape(*(x.shape for x in inputs)), node.dtype)


def padded_heads(reader: OperandReader, qkv: list[Node], zeros: list[int]) -> list[Node]:
    """Each is [batch, heads, tokens, size], and is filled up with its zero point."""
    sources: dict[Node, Node | None] = {}

    def padded(x: Node, zero: int) -> Node:
        part, (batch, heads, tokens, _) = reader.read(x), x.shape
        is_plain = part.heads == heads and not part.changes_heads
        if is_plain and not (part.width % part.size or part.offset % part.size):
            source = sources.setdefault(base(part.source), _projected(part.source, part.size))
            last = (base(part.source), *part.scalings)[-1]
            made_zero = last.inputs[2].scalar if last.op == "quantize" else 0
            if source and made_zero == zero and all(map(_keeps_zeros, part.scalings)):
                split = ops.reshape(source, (batch, tokens, -1, padded_size(part.size)))
                own = ops.slice_(split, 2, part.offset // part.size, heads)
                return replayed(ops.transpose(own, (0, 2, 1, 3)), part.scalings)
        return _with_zeros(x, -1, dims.largest(x.shape[-1]), zero)

    return list(map(padded, qkv, zeros))


def read_padded_heads(graph: Graph, out: Node, size: int) -> None:
    """The products that read an attention's output, less its zeros, take it as it is."""
    # For each tensor without the zeros, the same with them.
    wide = {x: x.inputs[0] for x in graph.readers(out) if _is_cut_to(x, size)}
    for node in graph.nodes():
        if wide.keys().isdisjoint(node.inputs):
            continue
        if node.op == "reshape":
            if _has_whole_heads(node, size):
                wide[node] = ops.reshape(wide[node.inputs[0]], (*node.shape[:-1], -1))
        elif _has_constant_weights(node):
            a, weights, *zeros = node.inputs
            is_real = _with_zeros(ops.const(np.ones((len(weights.value), 1), "bool")), 0, size)
            zero = zeros[1].value if zeros else 0
            filled = np.where(is_real.value, _with_zeros(weights, 0, size).value, zero)
            graph.replace(node, ops.matmul(wide[a], ops.const(filled, weights.dtype), *zeros))
        elif node.op == "dynamic_params" or _is_largest_in_row(node):
            graph.replace(node, ops.remake(node, [wide[node.inputs[0]]]))
        elif _keeps_zeros(node):
            if all(x in wide or x.is_constant or not _is_wide(x) for x in node.inputs):
                inputs = [
                    wide.get(x) or (_with_zeros(x, -1, size) if _is_wide(x) else x)
                    for x in node.inputs
                ]
                wide[node] = _widened(node, inputs)


def _is_cut_to(node: Node, size: int) -> bool:
    if node.op != "slice" or (node.attrs["start"], node.attrs["step"]) != (0, 1):
        return False
    return (node.inputs[0].shape[-1], node.shape[-1]) == (padded_size(size), size)


def _is_largest_in_row(node: Node) -> bool:
    x = node.inputs[0]
    return node.op == "max" and x.op == "abs" and node.attrs["axes"] == (x.rank - 1,)
