"""Moves arithmetic ahead of the operators that only move a convolution's results about.

A quantizer after a Concat, a pool or a Resize then joins the epilogues before them, and they move
bytes. So does all that follows a transposed convolution's shuffle of its pixels.
"""

from functools import partial
from typing import Any

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...problems.elementwise import ELEMENTWISE
from ...support import dims
from ..canonical.channels_last import MOVES, follows_convolution
from ..canonical.simplify import simplify
from ..match import static_params

_SHUFFLE_RANK = 6  # images, rows, columns, a block's rows and columns, and channels


def _as_slice(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """The node without its dequantizer, and that one's parameters."""
    is_scaled = node.op == "dequantize" and static_params(node)
    return (node.inputs[0], node.inputs[1:]) if is_scaled else (node, ())


def _rejoin_slices(node: Node) -> Node | None:
    """Neighbours in a Concat that a Split parted."""
    for at in range(len(node.inputs) - 1) if node.op == "concat" else ():
        (a, params), (b, other_params) = map(_as_slice, node.inputs[at : at + 2])
        if not (a.op == b.op == "slice" and a.inputs == b.inputs and params == other_params):
            continue
        axis, start = node.attrs["axis"], a.attrs["start"]
        wanted = [{"axis": axis, "start": x, "step": 1} for x in (start, start + a.shape[axis])]
        if [a.attrs, b.attrs] == wanted:
            both = ops.slice_(a.inputs[0], axis, start, a.shape[axis] + b.shape[axis])
            both = ops.dequantize(both, *params) if params else both
            return ops.concat([*node.inputs[:at], both, *node.inputs[at + 2 :]], axis)
    return None


def _is_only_quantized(graph: Graph, whole: Node) -> bool:
    """Itself or in slices, and in no more ways than a convolution has outputs."""
    users = graph.users(whole)
    readers = [x for user in users for x in (graph.users(user) if user.op == "slice" else [user])]
    ways = {(x.dtype, static_params(x)) if x.op == "quantize" else None for x in readers}
    return len(ways) <= 2 and all(way and way[1] for way in ways)


def _hoist_quantizer(graph: Graph, node: Node) -> Node | None:
    if node.op != "quantize" or not static_params(node) or (move := node.inputs[0]).op not in MOVES:
        return None
    _, *params = node.inputs
    if move.op in ("slice", "take") and graph.only_user(move.inputs[0]) is None:
        saves = move.op == "slice" and _is_only_quantized(graph, move.inputs[0])
    else:
        saves = all(user.op == node.op and user.inputs == node.inputs for user in graph.users(move))
    if not saves or not follows_convolution(move):
        return None
    count = len(move.inputs) if move.op == "concat" else 1
    parts = [ops.quantize(x, *params) for x in move.inputs[:count]]
    attrs = dict(move.attrs)
    if move.op == "pad":
        attrs["value"] = ops.quantize(ops.const(attrs["value"], move.dtype), *params).scalar
    if move.op == "concat" and node.origin and not dims.symbols(node.shape):
        ends = np.cumsum([dims.largest(part.shape[attrs["axis"]]) for part in parts])
        for part, start, end in zip(parts, (0, *ends), ends, strict=False):
            places = np.arange(start, end)
            part.adopt(node.origin.then(partial(_part, node.shape, places, attrs["axis"])))
    return ops.make(move.op, [*parts, *move.inputs[count:]], move.shape, node.dtype, **attrs)


def _part(shape: Any, places: np.ndarray, axis: int, whole: np.ndarray) -> np.ndarray:
    return whole.reshape(shape).take(places, axis)


def _is_in_shuffle(node: Node) -> bool:
    while node.op in ("slice", "reshape", "transpose"):
        if node.rank >= _SHUFFLE_RANK:
            return follows_convolution(node)
        node = node.inputs[0]
    return False


def _before(move: Node, constant: Node) -> Node | None:
    """The constant as it lines up with the move's source."""
    (source,), constant = move.inputs, ops.with_rank(constant, move.rank)
    if constant.size == 1:
        return ops.reshape(constant, ())
    if move.op == "transpose":
        return ops.transpose(constant, np.argsort(move.attrs["axes"]).tolist())
    if move.op == "slice":
        return constant if constant.shape[move.attrs["axis"]] == 1 else None
    repeats = dims.divide(source.shape[-1], constant.size)
    if constant.size != constant.shape[-1] or not isinstance(repeats, int):
        return None
    return ops.const(np.tile(constant.value.ravel(), repeats))


def _tensors(node: Node) -> list[Node]:
    return [x for x in node.inputs if not x.is_constant]


def _hoist_into_shuffle(graph: Graph, node: Node) -> Node | None:
    if node.op not in ELEMENTWISE or not all(map(_is_in_shuffle, moves := _tensors(node))):
        return None
    kinds = {(x.op, x.shape, x.inputs[0].shape, *x.attrs.values()) for x in moves}
    if len(kinds) != 1 or (move := moves[0]).shape != node.shape:
        return None
    goes_on = (user.op in ELEMENTWISE and len(_tensors(user)) == 1 for user in graph.users(node))
    if node.op == "dequantize" and not any(goes_on):  # bytes are cheaper to move
        return None
    inputs = [_before(move, x) if x.is_constant else x.inputs[0] for x in node.inputs]
    if not all(inputs):
        return None
    early = ops.make(node.op, list(filter(None, inputs)), move.inputs[0].shape, node.dtype)
    return ops.make(move.op, [early], move.shape, node.dtype, **move.attrs)


def hoist_past_moves(graph: Graph) -> None:
    if next(graph.find("int_conv"), None):
        graph.rewrite(_rejoin_slices)
        graph.rewrite(partial(_hoist_into_shuffle, graph), partial(_hoist_quantizer, graph))
        simplify(graph)
