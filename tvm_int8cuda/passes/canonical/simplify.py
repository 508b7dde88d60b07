"""Small rewrites that never change a value.

Transposes and broadcasts sink towards the outputs. That cancels the layout changes around
convolutions, and keeps an attention mask as small as the information in it.
"""

from collections.abc import Hashable

import numpy as np

from ...graph import ops
from ...graph.ir import VIEWS, Graph, Node
from ...graph.kernels import base
from ...graph.pattern import Op, matches, rule
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS
from ..analysis.strides import Strides, strides_through
from ..match import ROW_MAJOR_INDEX, peel_views, shrink, static_params
from . import channels_last


def _rebuilt(node: Node, inputs: list[Node]) -> Node:
    return ops.make(node.op, inputs, ops.broadcast_shape(*(x.shape for x in inputs)), node.dtype)


def join_views(node: Node) -> Node | None:
    x = node.inputs[0] if node.op in VIEWS else node
    if node.op == "reshape" and (x.op == "reshape" or x.shape == node.shape):
        return ops.reshape(x, node.shape)
    if node.op == "transpose" and x.op == "transpose":
        return ops.transpose(x, node.attrs["axes"])
    return None


@rule(Op("transpose", Op("reshape", Op("transpose", "x", named="turned"), named="split")))
def _turn_back(node: Node, x: Node, turned: Node, split: Node) -> Node | None:
    """Two transposes may cancel across a reshape, as when attention's tokens become an image."""
    if x.size == 0 or x.size != node.size:
        return None
    stays = strides_through(x, (turned, split, node)) == Strides.of(node.shape)
    return ops.reshape(x, node.shape) if stays else None


def _sink_broadcast(node: Node) -> Node | None:
    if node.op not in ELEMENTWISE or (node.op == "dequantize" and node.inputs[0].is_constant):
        return None
    small = [shrink(each) for each in node.inputs]
    return None if small == list(node.inputs) else ops.broadcast(_rebuilt(node, small), node.shape)


def _sink_transpose(node: Node) -> Node | None:
    movable = node.op in ELEMENTWISE or node.op in REDUCTIONS or node.op in ("concat", "pad")
    moved = [x for x in node.inputs if x.op == "transpose" and x.rank == node.rank and movable]
    if not moved:
        return None
    axes = moved[0].attrs["axes"]
    back = [int(axis) for axis in np.argsort(axes)]
    inputs = []
    for x in node.inputs:
        if not (x.size == 1 or x.is_constant or (x in moved and x.attrs["axes"] == axes)):
            return None
        inputs.append(x if x.rank == 0 else ops.transpose(ops.with_rank(x, node.rank), back))
    if node.op in REDUCTIONS:
        inner = ops.reduce(node.op, inputs[0], [axes[axis] for axis in node.attrs["axes"]])
    elif node.op == "concat":
        inner = ops.concat(inputs, axes[node.attrs["axis"]])
    elif node.op == "pad":
        inner = ops.pad(inputs[0], [node.attrs["widths"][i] for i in back], node.attrs["value"])
    else:
        inner = _rebuilt(node, inputs)
    return ops.transpose(inner, axes)


def _requantize_alike(node: Node) -> Node | None:
    """Quantizing what was just dequantized, with the same parameters, gives the bytes back."""
    if node.op != "quantize" or not (params := static_params(node)):
        return None
    source, replay = peel_views(node.inputs[0])
    if source.op == "dequantize" and source.dtype == "float32" and static_params(source) == params:
        return replay(source.inputs[0]) if source.inputs[0].dtype == node.dtype else None
    return None


@rule(Op(("take", "slice", "max_pool"), "x"))
def _move_bytes(node: Node, x: Node) -> Node | None:
    """Picks from bytes, and dequantizes only what was picked."""
    source, replay = peel_views(x)
    if source.op != "dequantize" or not static_params(source):
        return None
    q, scale, zero = source.inputs
    picked = ops.make(node.op, [replay(q), *node.inputs[1:]], node.shape, q.dtype, **node.attrs)
    return ops.dequantize(picked, scale, zero)


def _counts_up(indices: Node) -> bool:
    """Whether they are 0, 1, 2, ...: as numbers, or as `row * columns + column` with symbols."""
    indices = base(indices)
    if indices.is_constant:
        return np.array_equal(indices.value.ravel(), np.arange(indices.value.size))
    for found in matches(ROW_MAJOR_INDEX, indices):
        rows, width, columns = found["rows"], found["width"], found["columns"]
        sized = width.op == "const" and width.value.ravel().tolist() == [columns.size]
        crossed = columns.shape[-1:] == (columns.size,) and rows.shape[-1:] == (1,)
        if sized and crossed and _counts_up(rows) and _counts_up(columns):
            return True
    return indices.op == "arange"


@rule(Op("take", "x", "indices"))
def _take_everything(node: Node, x: Node, indices: Node) -> Node | None:
    takes_all = indices.size == x.shape[node.attrs["axis"]] and _counts_up(indices)
    return ops.reshape(x, node.shape) if takes_all else None


@rule(Op(("matmul", "int_matmul"), Op("reshape", "a", named="flat"), "b"))
def _unflatten_batch(node: Node, a: Node, flat: Node, b: Node) -> Node | None:
    """Relay's batch_matmul has one batch axis, so it hides attention's heads between reshapes."""
    zeros = node.inputs[2:]
    flattened = a.rank > flat.rank == b.rank == 3 and a.shape[-2:] == flat.shape[1:]
    if not flattened or b.shape[0] != flat.shape[0] or any(zero.rank for zero in zeros):
        return None
    turn = ops.swap_last if b.op == "transpose" else lambda x: x
    b = turn(ops.reshape(turn(b), (*a.shape[:-2], *turn(b).shape[1:])))
    return ops.reshape(ops.matmul(a, b, *zeros), node.shape)


@rule(Op("softmax", Op("reshape", "x")))
def _unflatten_softmax(node: Node, x: Node) -> Node | None:
    """ONNX's version converter flattens the leading axes around a softmax."""
    is_last = node.attrs["axis"] == node.rank - 1
    flattened = is_last and x.rank > node.rank and x.shape[-1] == node.shape[-1]
    return ops.reshape(ops.scan("softmax", x, -1), node.shape) if flattened else None


@rule(Op("less_equal", 0, "x"))
def _never_negative(node: Node, x: Node) -> Node | None:
    """Masks are built with `arange(length) >= 0`, which does not fold when the length is a symbol."""
    return ops.broadcast(ops.const(True), node.shape) if base(x).op == "arange" else None


@rule(*(Op(op, "x", e.neutral) for op, e in ELEMENTWISE.items() if e.neutral is not None))
def _identity(node: Node, x: Node) -> Node:
    return ops.reshape(x, node.shape)


def _merge_equal_nodes(graph: Graph) -> None:
    seen: dict[Hashable, Node] = {}
    for node in graph.find():
        # Weights are not worth comparing. Positions are: each layer may build its mask from them.
        is_weight = node.op == "const" and node.value.size > (4096 if node.dtype == "int64" else 8)
        if is_weight or node.op in ("input", "foreign", "kernel"):
            continue
        attrs = repr(node.value.tolist()) if node.op == "const" else tuple(node.attrs.items())
        key = node.op, node.inputs, node.shape, node.dtype, attrs
        graph.replace(node, seen.setdefault(key, node))


@rule(Op("dynamic_params", Op(VIEWS, "x")))
def _range_ignores_layout(node: Node, x: Node) -> Node:
    return ops.remake(node, [x])


def simplify(graph: Graph) -> None:
    graph.rewrite(
        ops.fold,
        join_views,
        _turn_back,
        _identity,
        _sink_broadcast,
        _requantize_alike,
        _sink_transpose,
        *channels_last.RULES,
        _move_bytes,
        _take_everything,
        _unflatten_batch,
        _unflatten_softmax,
        _never_negative,
        _range_ignores_layout,
    )
    _merge_equal_nodes(graph)
