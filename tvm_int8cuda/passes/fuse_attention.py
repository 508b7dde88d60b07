"""Turns two products around a softmax into one attention kernel."""

import numpy as np

from ..graph import ops
from ..graph.ir import Graph, Node
from ..graph.kernels import KernelCall
from ..problems import Attention
from ..problems.attention import FLOAT_PROBABILITY_GAIN
from ..strategy.selection import Strategy
from .attention_scores import PRODUCTS, UnfusableError, find_scores
from .find_integer_products import describe
from .match import FLOAT_TYPES, is_zero, peel_views, scaled, shrink, static_params
from .simplify import simplify


def _past_nan_guard(graph: Graph, softmax: Node) -> Node:
    """PyTorch writes where(isnan(p), 0, p), for rows that are masked with -inf throughout."""
    users = graph.users(softmax)
    for test, choice in (users, users[::-1]) if len(users) == 2 else ():
        guards = test.op == "isnan" and choice.op == "where" and graph.only_user(test) is choice
        if guards and choice.inputs[0] is test and is_zero(choice.inputs[1]):
            return choice
    return softmax


def _zero_points(first: Node, second: Node) -> list[int]:
    """Of Q, K and V."""
    zeros = [x.scalar for x in (*first.inputs[2:], second.inputs[3])]
    if None in zeros:
        raise UnfusableError("Q, K or V has more than one zero point, or one that is not constant")
    if len({x.dtype for x in (*first.inputs[:2], second.inputs[1])}) > 1:
        raise UnfusableError("Q, K and V mix int8 and uint8")
    return zeros


def _unscaled(node: Node) -> tuple[Node, float]:
    source, replay = peel_views(node)
    inner, factor = scaled(source) or (source, 1.0)
    return replay(inner), factor


def _by_token(x: Node) -> Node:
    """[batch, heads, tokens, size] as [batch, tokens, heads * size]."""
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))


def _stored_as(x: Node, dtype: str) -> Node:
    """If x is a part of one projection, all of that is converted, which its GEMM can do."""
    if x.op == "slice" and x.dtype != dtype:
        return ops.make("slice", [ops.cast(x.inputs[0], dtype)], x.shape, dtype, **x.attrs)
    return ops.cast(x, dtype)


def _with_heads(x: Node, rank: int) -> Node:
    """Rank 4, given the rank of the scores."""
    x = ops.with_rank(x, rank)
    return ops.reshape(x, (x.shape[0], 1, *x.shape[1:])) if rank == 3 else ops.with_rank(x, 4)


def _fuse(graph: Graph, strategy: Strategy, half: bool, softmax: Node) -> None:
    scores = find_scores(graph, softmax.inputs[0])
    weights = _past_nan_guard(graph, softmax)
    empty_rows_zero = weights is not softmax
    while (user := graph.only_user(weights)) and user.op == "cast" and user.dtype in FLOAT_TYPES:
        weights = user
    params = static_params(user) if user and user.op == "quantize" else None
    if user and params:
        weights, user = user, graph.only_user(user)
    if not (scores and user and user.op in PRODUCTS and user.inputs[0] is weights):
        return
    first, second = scores.product, user
    if first.op != second.op:
        raise UnfusableError("only one of its two products is quantized")

    scale, gain, weight_dtype = scores.scale, FLOAT_PROBABILITY_GAIN, "float16"
    zeros: list[int] = []
    if params:
        q, k, v = *first.inputs[:2], second.inputs[1]
        zeros = _zero_points(first, second)
        lowest = np.iinfo(weights.dtype).min
        if params[1] not in (0, lowest) or second.inputs[2].scalar != params[1]:
            raise UnfusableError("the probabilities have a zero point inside their range")
        gain, weight_dtype = 1 / params[0], "uint8" if params[1] == lowest else "int8"
    elif scores.roundings or scores.masked_rounding:
        raise UnfusableError("its scores are quantized, but its products are not")
    elif half or softmax.dtype == "float16":
        (q, q_scale), (k, k_scale) = map(_unscaled, first.inputs)
        v, scale = second.inputs[1], scale * q_scale * k_scale
    else:
        raise UnfusableError("the fused kernel would compute it in fp16, and --float is fp32")

    if softmax.rank > 4 or any(x.shape[:-2] != softmax.shape[:-2] for x in (q, k, v)):
        raise UnfusableError("Q, K and V differ in batch or heads")
    q, k, v = (_with_heads(x, softmax.rank) for x in (q, ops.swap_last(k), v))
    batch, heads, queries, size = q.shape
    if v.shape[3] != size or not (isinstance(heads, int) and isinstance(size, int)):
        raise UnfusableError("V's head size differs from Q's, or the heads are not fixed")
    dtype = q.dtype if params else "float16"
    operands = {n: _stored_as(_by_token(x), dtype) for n, x in zip("qkv", (q, k, v), strict=True)}
    mask_shape = None
    if scores.masks:
        total = shrink(scores.masks[0])
        for more in scores.masks[1:]:
            total = ops.add(total, shrink(more))
        operands["mask"] = ops.broadcast(_with_heads(total, softmax.rank), (k.shape[2],))
        mask_shape = operands["mask"].shape[:3]

    # An int32 product is taken together with the cast and the scale that make it float.
    result, out_scale = second, 1 / gain
    if params:
        to_float = graph.only_user(second)
        if not (to_float and to_float.op == "cast" and to_float.dtype == "float32"):
            raise UnfusableError("its result is used as int32")
        result, out_scale = to_float, 1.0
        if (after := graph.only_user(to_float)) and (found := scaled(after)):
            result, out_scale = after, found[1]
    scalars = [scale, gain, out_scale, 0, *zeros * any(zeros), *scores.rounding_scalars]
    operands["scalars"] = ops.const(scalars, "float32")
    problem = Attention(
        *(batch, heads, queries, k.shape[2], size, dtype, weight_dtype, result.dtype),
        widths=(heads * size,) * 3,
        mask=mask_shape,  # type: ignore[arg-type]
        empty_rows_zero=empty_rows_zero,
        zero_points=any(zeros),
        roundings=len(scores.roundings),
        rounds_masked=scores.masked_rounding is not None,
    )
    if not strategy.takes(problem):
        raise UnfusableError(strategy.why_not(problem))
    out = KernelCall(problem, operands, 2 * bool(params), softmax.name).outputs()["out"]
    by_head = ops.transpose(ops.reshape(out, (batch, queries, heads, size)), (0, 2, 1, 3))
    graph.replace(result, ops.reshape(by_head, result.shape))


def fuse_attention(graph: Graph, strategy: Strategy, half: bool) -> None:
    for softmax in graph.find("softmax"):
        if softmax.attrs["axis"] == softmax.rank - 1 and softmax.dtype in FLOAT_TYPES:
            try:
                _fuse(graph, strategy, half, softmax)
            except UnfusableError as reason:
                graph.notes.append(
                    f"the attention around {describe(softmax)} is not fused: {reason}"
                )
    simplify(graph)
