"""Converters for onnxruntime's attention operators, with the conventions of its CPU kernels."""

import functools

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..support import dims
from .attention import (
    additive,
    capped,
    join_heads,
    refuse_cache,
    rotate,
    rotate_input,
    scaled_scores,
    softmax_or_zeros,
    split_heads,
    weigh,
    within,
)
from .operator import MICROSOFT, Operator
from .operator import converts as converts_in
from .quantized import integer_matmul, rescaled, zero_or_default

converts = functools.partial(converts_in, domain=MICROSOFT)


def _lowest(dtype: str) -> float:
    return float(np.finfo(dtype).min)


def _key_mask(mask: Node, batch: dims.Dim, keys: dims.Dim) -> Node:
    """True where a key counts, from its lengths, its ends and starts, or a plain mask."""
    if mask.rank == 2 and mask.shape[1] == 1:  # it hides all keys or none, which changes nothing
        return ops.const(True)
    if mask.rank > 1:
        ops.require(mask.rank < 4, "a mask of rank 4 is not supported")
        return ops.reshape(ops.elementwise("less", 0, mask), (mask.shape[0], 1, -1, keys))
    bounds, positions = ops.reshape(ops.cast(mask, "int64"), (-1, 1, 1, 1)), ops.arange(keys)
    keep = ops.elementwise("less", positions, ops.slice_(bounds, 0, 0, batch))
    if mask.shape[0] in (batch, 3 * batch + 2):
        return keep
    ops.require(mask.shape[0] == 2 * batch, f"a mask of shape {mask.shape} is not supported")
    started = ops.elementwise("less_equal", ops.slice_(bounds, 0, batch, batch), positions)
    return ops.elementwise("logical_and", keep, started)


def _causal(q: Node, k: Node) -> Node:
    """The last query sees every key, even where there are more keys than queries."""
    if q.shape[2] == k.shape[2]:
        return within(q, k, after=0)
    rows = ops.reshape(ops.arange(q.shape[2]), (-1, 1))
    is_last = ops.elementwise("equal", rows, ops.sizes(q.shape[2] - 1))
    return ops.elementwise("logical_or", within(q, k, after=0), is_last)


def _attend(op: Operator, qkv: list[Node], mask: Node | None, bias: Node | None) -> Node:
    q, k, v = qkv
    keep = _key_mask(mask, q.shape[0], k.shape[2]) if mask else ops.const(True)
    added = additive(keep, op.attribute("mask_filter_value", -10000.0), q.dtype)
    if op.attribute("unidirectional") and q.shape[2] != 1:
        added = ops.elementwise("where", _causal(q, k), added, _lowest(q.dtype))
    scores = ops.add(scaled_scores(op, q, k), added)
    return join_heads(weigh(ops.scan("softmax", ops.add(scores, bias) if bias else scores, -1), v))


def _unpacked(qkv: Node, widths: list[int], heads: list[int]) -> list[Node]:
    return [split_heads(ops.slice_(qkv, 2, sum(widths[:i]), widths[i]), heads[i]) for i in range(3)]


def _self_attention(op: Operator, qkv: Node, mask: Node | None, bias: Node | None) -> Node:
    op.refuse(do_rotary=0)
    widths = op.attribute("qkv_hidden_sizes") or [dims.largest(qkv.shape[2]) // 3] * 3
    return _attend(op, _unpacked(qkv, widths, [op.attribute("num_heads")] * 3), mask, bias)


@converts("Attention")
def _attention(op: Operator) -> Node:
    qkv = ops.matmul(op[0], op[1])
    qkv = ops.add(qkv, op[2]) if op.optional(2) else qkv
    return _self_attention(op, qkv, op.optional(3), op.optional(5))


@converts("QAttention")
def _quantized_attention(op: Operator) -> Node:
    sums = integer_matmul(op[0], op[1], *(zero_or_default(op, i + 6, op[i].dtype) for i in (0, 1)))
    qkv = ops.add(ops.cast(rescaled(sums, op[3], op[4]), op[2].dtype), op[2])
    return _self_attention(op, qkv, op.optional(5), None)


def _side_by_side(x: Node) -> list[Node]:
    """The parts of [batch, tokens, heads, parts, size]. Any other tensor is one part."""
    if x.rank != 5:
        return [x]
    parts = (ops.slice_(x, 3, i, 1) for i in range(dims.largest(x.shape[3])))
    return [ops.reshape(part, (*x.shape[:2], -1)) for part in parts]


@converts("MultiHeadAttention")
def _multi_head_attention(op: Operator) -> list[Node]:
    refuse_cache(op, 7, 8, 9)
    qkv = [part for x in map(op.optional, range(3)) if x for part in _side_by_side(x)]
    ops.require(len(qkv) == 3, "its inputs are not one each of Q, K and V")
    start: dims.Dim = 0
    for i, x in enumerate(qkv):
        if x.rank == 3:  # K and V that come split into heads have their bias already
            biased = ops.add(x, ops.slice_(op[3], 0, start, x.shape[2])) if op.optional(3) else x
            qkv[i], start = split_heads(biased, op.attribute("num_heads")), start + x.shape[2]
    return [_attend(op, qkv, op.optional(4), op.optional(5)), *qkv[1:]]


def _angles(table: Node, positions: Node | None, length: dims.Dim) -> Node:
    """[batch or 1, tokens, pairs]. A lone position is that of the first token."""
    if positions is None:
        enough = dims.largest(length) <= dims.largest(table.shape[0])
        ops.require_size(enough, f"it has angles for only {table.shape[0]} positions")
        return ops.with_rank(ops.slice_(table, 0, 0, length), 3)
    if positions.size == 1:
        positions = ops.add(ops.reshape(ops.cast(positions, "int64"), (1, 1)), ops.arange(length))
    return ops.take(table, positions, 0)


@converts("RotaryEmbedding")
def _rotary_embedding(op: Operator) -> Node:
    op.refuse(is_packed_batching=0, scale=1.0)
    cos, sin = (_angles(op[i], op[1], op[0].shape[-2]) for i in (2, 3))
    width, pairs = dims.largest(op[0].shape[-1]), dims.largest(cos.shape[2])
    heads = op.attribute("num_heads") or width // (2 * pairs)
    return rotate_input(op, heads, cos, sin)


@converts("GroupQueryAttention")
def _group_query_attention(op: Operator) -> list[Node]:
    refuse_cache(op, 4, 12, 13)
    op.refuse(causal=1, k_quant_type="NONE", v_quant_type="NONE")
    ops.require(
        op.attribute("smooth_softmax") != 1 and not any(map(op.optional, (11, 14, 15, 16))),
        "its sinks, norms and query lengths are not supported",
    )
    heads = [op.attribute("num_heads"), *[op.attribute("kv_num_heads")] * 2]
    if op.optional(1):
        q, k, v = (split_heads(op[i], heads[i]) for i in range(3))
    else:
        size = dims.largest(op[0].shape[2]) // sum(heads)
        q, k, v = _unpacked(op[0], [count * size for count in heads], heads)
    if op.attribute("do_rotary"):
        cos, sin = (_angles(op[i], op.optional(9), q.shape[2]) for i in (7, 8))
        q, k = (rotate(x, cos, sin, bool(op.attribute("rotary_interleaved"))) for x in (q, k))
    scores = capped(op, scaled_scores(op, q, k))
    scores = ops.add(scores, op[10]) if op.optional(10) else scores
    window, last = op.attribute("local_window_size", -1), ops.cast(op[5], "int64")
    real = ops.elementwise("less_equal", ops.arange(k.shape[2]), ops.reshape(last, (-1, 1, 1, 1)))
    keep = ops.elementwise("logical_and", real, within(q, k, window - 1 if window > 0 else None, 0))
    if window > 0:  # a padded query's window may hold no real key, and then its result is 0
        weights = softmax_or_zeros(ops.add(scores, additive(keep, -np.inf, q.dtype)))
    else:
        weights = ops.scan("softmax", ops.elementwise("where", keep, scores, _lowest(q.dtype)), -1)
    return [join_heads(weigh(weights, v)), k, v]
