"""Makes a Pad of zeros before a convolution part of the convolution's own padding."""

from dataclasses import replace

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.pattern import Op, rule
from .channels_last import CONVOLUTIONS


def _same(a: Node, b: Node) -> bool:
    return a is b or (a.scalar is not None and a.scalar == b.scalar)


def _unpadded(x: Node, zero: Node) -> tuple[Node, list[tuple[int, int]]] | None:
    """x without the margins that hold only `zero`, and their widths along each axis."""
    if x.op == "pad":
        return (x.inputs[0], list(x.attrs["widths"])) if x.attrs["value"] == zero.scalar else None
    if x.op in ("quantize", "dequantize") and x.inputs[1].size == x.inputs[2].size == 1:
        sides = ops.const(0), x.inputs[2]
        inner, outer = sides if x.op == "quantize" else sides[::-1]
        found = _unpadded(x.inputs[0], inner) if _same(outer, zero) else None
        if not found:
            return None
        return ops.make(x.op, [found[0], *x.inputs[1:]], found[0].shape, x.dtype), found[1]
    is_line = x.op == "reshape" and x.rank == 4 and ops.resized(x.shape, 1) == x.inputs[0].shape
    if not (is_line or x.op == "transpose") or not (found := _unpadded(x.inputs[0], zero)):
        return None
    source, widths = found
    if is_line:
        line = ops.reshape(source, (source.shape[0], 1, *source.shape[1:]))
        return line, [widths[0], (0, 0), *widths[1:]]
    return ops.transpose(source, x.attrs["axes"]), [widths[axis] for axis in x.attrs["axes"]]


@rule(Op("dynamic_params", Op("pad", "x", value=0)))
def _range_without_pad(node: Node, x: Node) -> Node:
    """A range holds 0 anyway."""
    return ops.remake(node, [x])


@rule(Op(CONVOLUTIONS, "x", "w"))
def _join(node: Node, x: Node, w: Node) -> Node | None:
    zeros = node.inputs[2:]
    if not (found := _unpadded(x, zeros[0] if zeros else ops.const(0))):
        return None
    image, (images, (top, bottom), (left, right), channels) = found
    if any((*images, *channels)):
        return None
    own = node.attrs["window"].padding
    padding = own[0] + top, own[1] + left, own[2] + bottom, own[3] + right
    window = replace(node.attrs["window"], padding=padding)
    return ops.remake(node, [image, w, *zeros], window=window)


def join_pads(graph: Graph) -> None:
    graph.rewrite(_range_without_pad, _join)
