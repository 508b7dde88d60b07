"""Converters for ONNX's Attention and RotaryEmbedding, and the parts that onnxruntime's share."""

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..support import dims
from .operator import Operator, converts


def refuse_cache(op: Operator, *inputs: int) -> None:
    """For the parts of one that caches.py does not look for."""
    ops.require(not any(map(op.optional, inputs)), "a key-value cache is not supported")


def split_heads(x: Node, heads: int) -> Node:
    ops.require(x.rank == 3 and heads, f"cannot split {x.shape} into {heads} heads")
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def join_heads(x: Node) -> Node:
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def _for_each_query_head(x: Node, q: Node) -> Node:
    batch, heads, *matrix = x.shape
    group = dims.divide(q.shape[1], heads)
    if group is None:
        raise ops.GraphError(f"{q.shape[1]} heads of Q cannot share {heads} of K and V")
    repeated = ops.broadcast(ops.reshape(x, (batch, heads, 1, *matrix)), (group, 1, 1))
    return ops.reshape(repeated, (batch, q.shape[1], *matrix))


def within(q: Node, k: Node, before: int | None = None, after: int | None = None) -> Node:
    """True where a key is at most so far before and after a query."""
    ahead = ops.subtract(ops.arange(k.shape[2]), ops.reshape(ops.arange(q.shape[2]), (-1, 1)))
    early = ops.const(True) if before is None else ops.elementwise("less_equal", -before, ahead)
    late = ops.const(True) if after is None else ops.elementwise("less_equal", ahead, after)
    return ops.elementwise("logical_and", early, late)


def additive(keep: Node, fill: float, dtype: str) -> Node:
    return ops.elementwise("where", keep, ops.const(0, dtype), fill)


def scaled_scores(op: Operator, q: Node, k: Node) -> Node:
    scale = op.attribute("scale") or dims.largest(q.shape[3]) ** -0.5
    return ops.multiply(ops.matmul(q, ops.swap_last(_for_each_query_head(k, q))), scale)


def capped(op: Operator, scores: Node) -> Node:
    if (cap := op.attribute("softcap", 0)) <= 0:
        return scores
    return ops.multiply(ops.elementwise("tanh", ops.divide(scores, cap)), cap)


def softmax_or_zeros(scores: Node) -> Node:
    """Zeros in a row that is -inf throughout."""
    weights = ops.scan("softmax", scores, -1)
    return ops.elementwise("where", ops.elementwise("isnan", weights), 0, weights)


def weigh(weights: Node, v: Node) -> Node:
    return ops.matmul(weights, _for_each_query_head(v, weights))


def _over_all_keys(mask: Node, keys: dims.Dim, dtype: str, opset: int) -> Node:
    """As numbers to add. Keys past the end of a short mask are hidden."""
    mask = additive(mask, -np.inf, dtype) if mask.dtype == "bool" else ops.cast(mask, dtype)
    if not mask.rank or mask.shape[-1] == keys or (mask.shape[-1] == 1 and opset < 24):
        return mask
    missing = keys - mask.shape[-1]
    ops.require_size(dims.largest(missing) > 0, f"the mask {mask.shape} has more than {keys} keys")
    hidden = ops.broadcast(ops.const(-np.inf, dtype), (*mask.shape[:-1], missing))
    return ops.concat([mask, hidden], -1)


@converts("Attention")
def _attention(op: Operator) -> list[Node]:
    refuse_cache(op, 5, 6)
    q, k, v = op[0], op[1], op[2]
    if op[0].rank == 3:
        q = split_heads(q, op.attribute("q_num_heads"))
        k, v = (split_heads(x, op.attribute("kv_num_heads")) for x in (k, v))
    before, after = (op.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    after = 0 if op.attribute("is_causal") else after
    stages = [scores := scaled_scores(op, q, k), scores := capped(op, scores)]
    if op.optional(3):
        scores = ops.add(scores, _over_all_keys(op[3], k.shape[2], q.dtype, op.opset))
    if max(before, after) >= 0:
        band = within(q, k, *(side if side >= 0 else None for side in (before, after)))
        scores = ops.add(scores, additive(band, -np.inf, q.dtype))
    stages += [scores, softmax_or_zeros(scores)]
    out = weigh(stages[-1], v)
    shown = stages[op.attribute("qk_matmul_output_mode", 0)]
    return [join_heads(out) if op[0].rank == 3 else out, k, v, shown]


def rotate(x: Node, cos: Node, sin: Node, interleaved: bool) -> Node:
    """x is [batch, heads, tokens, size]. The angles are [batch or 1, tokens, pairs that turn]."""
    pairs, size = dims.largest(cos.shape[-1]), dims.largest(x.shape[3])
    ops.require(2 * pairs <= size, f"{pairs} pairs of columns do not fit a head of {size}")
    cos, sin = (
        ops.reshape(ops.cast(table, x.dtype), (table.shape[0], 1, *table.shape[1:]))
        for table in (cos, sin)
    )
    a, b = (
        ops.slice_(x, 3, i, pairs, 2) if interleaved else ops.slice_(x, 3, i * pairs, pairs)
        for i in (0, 1)
    )
    turned = [
        ops.subtract(ops.multiply(a, cos), ops.multiply(b, sin)),
        ops.add(ops.multiply(b, cos), ops.multiply(a, sin)),
    ]
    if interleaved:
        joined = ops.concat([ops.reshape(each, (*each.shape, 1)) for each in turned], 4)
        turned = [ops.reshape(joined, (*x.shape[:3], 2 * pairs))]
    return ops.concat([*turned, ops.slice_(x, 3, 2 * pairs, size - 2 * pairs)], 3)


def rotate_input(op: Operator, heads: int, cos: Node, sin: Node) -> Node:
    """The first input, which may have its heads side by side."""
    x = op[0] if op[0].rank == 4 else split_heads(op[0], heads)
    pairs = (op.attribute("rotary_embedding_dim") or dims.largest(x.shape[3])) // 2
    ops.require(pairs <= dims.largest(cos.shape[-1]), f"it has no angles for {pairs} pairs")
    cos, sin = (ops.slice_(ops.with_rank(table, 3), 2, 0, pairs) for table in (cos, sin))
    x = rotate(x, cos, sin, bool(op.attribute("interleaved")))
    return x if op[0].rank == 4 else join_heads(x)


@converts("RotaryEmbedding")
def _rotary_embedding(op: Operator) -> Node:
    cos, sin = (ops.take(op[i], op[3], 0) if op.optional(3) else op[i] for i in (1, 2))
    return rotate_input(op, op.attribute("num_heads"), cos, sin)
