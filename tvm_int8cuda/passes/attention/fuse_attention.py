"""Turns two products around a softmax into one attention kernel."""

from dataclasses import dataclass, replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, substitute
from ...problems import Attention, RelativeScores
from ...problems.base import BYTES, floats
from ...problems.kinds.attention import FLOAT_PROBABILITY_GAIN, AttentionScalars
from ...strategy.selection import Strategy
from ...support import dims
from ...support.dims import Shape
from ..canonical.find_integer_products import describe
from ..canonical.simplify import simplify
from ..match import FLOAT_TYPES, is_same_matrix, is_zero, scaled, static_params
from ..precision.tolerances import fits_half
from .grid_terms import find_grid_terms
from .masks import sort_masks
from .operands import OperandReader, Part, by_token, head_count, without_gain
from .pad_heads import padded_heads, padded_size, read_padded_heads
from .relative_terms import relative_terms
from .scores import (
    PRODUCTS,
    Added,
    Filled,
    Scores,
    UnfusableError,
    find_scores,
    unquantized_product,
)


def _past_nan_guard(graph: Graph, softmax: Node) -> Node:
    """PyTorch writes where(isnan(p), 0, p), for rows that are masked with -inf throughout."""
    users = graph.users(softmax)
    for test, choice in (users, users[::-1]) if len(users) == 2 else ():
        guards = test.op == "isnan" and choice.op == "where" and graph.only_user(test) is choice
        if guards and choice.inputs[0] is test and is_zero(choice.inputs[1]):
            return choice
    return softmax


def _operands(first: Node, second: Node) -> tuple[list[Node], list[int]]:
    """Q, K and V; and their zero points, if they are bytes.

    If only one product is quantized, its bytes become whole numbers, which fp16 holds exactly.
    """
    operands = [first.inputs[0], ops.swap_last(first.inputs[1]), second.inputs[1]]
    zeros = [*(first.inputs[2:] or (None, None)), *(second.inputs[3:] or (None,))]
    if any(zero and zero.scalar is None for zero in zeros):
        raise UnfusableError("Q, K or V has more than one zero point, or one that is not constant")
    if all(zeros):
        if len({x.dtype for x in operands}) > 1:
            raise UnfusableError("Q, K and V mix int8 and uint8")
        return operands, [zero.scalar for zero in zeros if zero]
    one, pairs = ops.const(1, "float32"), zip(operands, zeros, strict=True)
    return [ops.dequantize(x, one, ops.reshape(zero, ())) if zero else x for x, zero in pairs], []


@dataclass(frozen=True)
class Weighing:
    """What becomes of the probabilities."""

    product: Node
    result: Node  # the product, as floats
    empty_rows_zero: bool
    gain: float = FLOAT_PROBABILITY_GAIN
    dtype: str = "float16"
    out_scale: float = 1 / FLOAT_PROBABILITY_GAIN


def _only_reader(graph: Graph, node: Node) -> tuple[Node, Node | None]:
    """The last form of a node, past casts and reshapes that keep its matrices, and who reads it."""
    while user := graph.only_user(node):
        if not is_same_matrix(user) or (user.op == "cast" and node.dtype not in FLOAT_TYPES):
            break
        node = user
    return node, user


def _dynamic_weighing(graph: Graph, weights: Node, empty_rows_zero: bool) -> Weighing | None:
    readers = {reader.op: reader for reader in graph.readers(weights)}
    if sorted(reader.op for reader in graph.readers(weights)) != ["dynamic_params", "quantize"]:
        return None
    result: Node | None = _only_reader(graph, readers["quantize"])[0]
    for _ in ("int_matmul", "cast", "multiply"):
        result = result and graph.only_user(result)
    if result and (product := unquantized_product(result)):
        if base(product.inputs[0]) is base(weights):
            return Weighing(product, result, empty_rows_zero)
    return None


def _weighing(graph: Graph, softmax: Node) -> Weighing | None:
    guarded = _past_nan_guard(graph, softmax)
    weights, user = _only_reader(graph, guarded)
    if not user:
        return _dynamic_weighing(graph, weights, guarded is not softmax)
    if params := static_params(user) if user.op == "quantize" else None:
        weights, user = _only_reader(graph, user)
    if not (user and user.op in PRODUCTS and user.inputs[0] is weights):
        return None
    if not params:
        return Weighing(user, user, guarded is not softmax)
    lowest = np.iinfo(weights.dtype).min
    if params[1] not in (0, lowest) or user.inputs[2].scalar != params[1]:
        raise UnfusableError("the probabilities have a zero point inside their range")
    # An int32 product is taken together with the cast and the scale that make it float.
    result, out_scale = graph.only_user(user), 1.0
    if not (result and result.op == "cast" and result.dtype == "float32"):
        raise UnfusableError("its result is used as int32")
    if (after := graph.only_user(result)) and (found := scaled(after)):
        result, out_scale = after, found[1]
    dtype = "uint8" if params[1] == lowest else "int8"
    return Weighing(user, result, guarded is not softmax, 1 / params[0], dtype, out_scale)


def _batch_and_heads(q: Node, scores: Shape) -> Shape:
    """The two sizes, which the scores may hold in one axis or in more than two."""
    if len(scores) > 3:
        return scores[0], dims.product(scores[1:-2])
    heads, both = head_count(q), dims.product(scores[:-2])
    batch = dims.divide(both, heads)
    return (both, 1) if batch is None else (batch, heads)


def _with_heads(x: Node, product: Node, leading: Shape) -> Node:
    return ops.reshape(ops.broadcast(x, (*product.shape[:-2], 1, 1)), (*leading, *x.shape[-2:]))


def _parts(reader: OperandReader, qkv: list[Node], dtype: str) -> tuple[list[Part], list[float]]:
    """Q, K and V as the kernel reads them, and the factors that it must apply to them."""
    parts, gains = [reader.read(x) for x in qkv], [1.0] * len(qkv)
    if parts[0].heads != qkv[0].shape[1]:
        parts[0] = by_token(qkv[0])
    if parts[1].heads != parts[-1].heads:
        pairs = zip(parts[1:], qkv[1:], strict=True)
        parts[1:] = [by_token(x) if p.heads != x.shape[1] else p for p, x in pairs]
    if dtype == "float16":
        for i, part in enumerate(parts):
            parts[i], gains[i] = without_gain(part)
    stored = reader.stored(parts, dtype)
    if not (ready := [part for part in stored if part]) or len(ready) < len(qkv):
        return [by_token(ops.cast(x, dtype)) for x in qkv], [1.0] * len(qkv)
    return ready, gains


def _on_kernel(
    masking: Added | Filled, shape: Shape, reader: OperandReader, strategy: Strategy
) -> Added | Filled:
    """DeBERTa's relative terms become one kernel's result. Any other masking is kept."""
    if not isinstance(masking, Added) or not (terms := relative_terms(masking.mask, shape)):
        return masking
    if len({(term.tokens.dtype, term.tokens.shape) for term in terms}) > 1:
        return masking
    dtype = terms[0].tokens.dtype if terms[0].tokens.dtype in BYTES else "float16"
    factors = [sum(term.factor for term in terms if term.keyed == side) for side in (False, True)]
    q, k = terms[0], terms[-1]  # a term that is missing is the other, times 0
    parts, gains = _parts(reader, [q.tokens, k.tokens], dtype)
    problem = RelativeScores(
        *(shape[0], parts[0].heads, shape[2], parts[0].size, dtype, dims.largest(shape[2])),
        widths=(parts[0].width, parts[1].width),
        offsets=(parts[0].offset, parts[1].offset),
    )
    tables = {"for_q": ops.const(q.table), "for_k": ops.const(k.table)}
    narrowed = *tables.values(), q.tokens, k.tokens
    suits = dtype in BYTES or (reader.half and all(map(fits_half, narrowed)))
    if not (suits and parts[1].heads == shape[1] and strategy.takes(problem)):
        return masking
    operands = {name: ops.cast(table, dtype) for name, table in tables.items()}
    operands |= {"q": parts[0].source, "k": parts[1].source}
    operands["scalars"] = ops.const(np.multiply(factors, gains), "float32")
    call = KernelCall(problem, operands, len(terms) if dtype in BYTES else 0, masking.mask.name)
    return Added(shape, call.outputs()["scores"])


def _check_fp16(half: bool, softmax: Node, scores: Scores, qkv: list[Node]) -> None:
    if scores.roundings or scores.masked_rounding:
        raise UnfusableError("its scores are quantized, but not both of its products")
    if softmax.dtype != "float16" and not half:
        raise UnfusableError("the fused kernel would compute it in fp16, and --float is fp32")
    if not all(x.dtype == "float16" or fits_half(x) for x in qkv):
        raise UnfusableError(
            "Q, K or V may be too large or too small for fp16, or have too large an offset"
        )


def _fuse(
    graph: Graph, strategy: Strategy, reader: OperandReader, half: bool, softmax: Node
) -> bool:
    """Returns whether it now computes in fp16 what the file quantizes."""
    scores = find_scores(graph, softmax.inputs[0])
    if not (scores and (weighing := _weighing(graph, softmax))):
        return False
    first, second = scores.product, weighing.product
    if first.size != softmax.size or second.shape[:-2] != second.inputs[0].shape[:-2]:
        raise UnfusableError("Q, K and V differ in batch or heads")
    leading = _batch_and_heads(first.inputs[0], softmax.shape)
    operands, zeros = _operands(first, second)
    qkv = list(map(_with_heads, operands, (first, first, second), [leading] * 3))
    (batch, heads, queries, size), keys = qkv[0].shape, softmax.shape[-1]
    if qkv[2].shape[3] != size or not (isinstance(heads, int) and isinstance(size, int)):
        raise UnfusableError("V's head size differs from Q's, or the heads are not fixed")
    if not zeros:
        _check_fp16(half, softmax, scores, qkv)
    dtype = qkv[0].dtype if zeros else "float16"

    if (padded := padded_size(size)) != size:
        qkv = padded_heads(reader, qkv, zeros or [0, 0, 0])
    parts, gains = _parts(reader, qkv, dtype)
    shape = batch, heads, queries, keys
    masks = sort_masks([_on_kernel(each, shape, reader, strategy) for each in scores.masks], shape)
    problem = Attention(
        *(batch, heads, queries, keys, padded, dtype, weighing.dtype, weighing.result.dtype),
        widths=(parts[0].width, parts[1].width, parts[2].width),
        offsets=(parts[0].offset, parts[1].offset, parts[2].offset),
        group=heads // parts[1].heads,
        empty_rows_zero=weighing.empty_rows_zero,
        zero_points=any(zeros),
        roundings=len(scores.roundings),
        rounds_masked=scores.masked_rounding is not None,
        **masks.fields,
    )
    added = masks.operands
    if dtype == "float16" and (terms := find_grid_terms(scores.masks, qkv[0], keys, reader)):
        on_grid = replace(problem, mask=None, bias=None, band=None, grid=terms.grid)
        if (table := terms.table(gains[0])) and strategy.takes(on_grid):
            problem, added = on_grid, {"distances": table}
    if not strategy.takes(problem):
        raise UnfusableError(strategy.why_not(problem))
    rest = [*(zeros if any(zeros) else ()), *scores.rounding_scalars]
    score_scale, out_scale = scores.scale * gains[0] * gains[1], weighing.out_scale * gains[2]
    scalars = AttentionScalars(score_scale, weighing.gain, out_scale, out_zero=0, rest=rest)
    given = {name: part.source for name, part in zip("qkv", parts, strict=True)}
    given |= {"scalars": ops.const(floats(scalars)), **added}
    unquantized = scores.unquantized + (second.op == "matmul" and second is not weighing.result)
    int8_ops = [first.op, second.op].count("int_matmul") + unquantized
    stored = KernelCall(problem, given, int8_ops, softmax.name).outputs()["out"]
    out = ops.slice_(ops.reshape(stored, (batch, queries, heads, padded)), 3, 0, size)
    substitute(graph, weighing.result, ops.transpose(out, (0, 2, 1, 3)))
    if padded != size:
        stored.magnitude = weighing.result.magnitude
        simplify(graph)
        read_padded_heads(graph, stored, size)
    return bool(unquantized)


def fuse_attention(graph: Graph, strategy: Strategy, half: bool) -> None:
    reader, unquantized = OperandReader(graph, strategy, half), []
    for softmax in graph.find("softmax"):
        if softmax.attrs["axis"] == softmax.rank - 1 and softmax.dtype in FLOAT_TYPES:
            try:
                if _fuse(graph, strategy, reader, half, softmax):
                    unquantized.append(describe(softmax))
            except UnfusableError as reason:
                graph.notes.append(
                    f"the attention around {describe(softmax)} is not fused: {reason}"
                )
    if unquantized:
        others = f" and {len(unquantized) - 1} more" if len(unquantized) > 1 else ""
        graph.notes.append(
            f"the attention around {unquantized[0]}{others} runs in fp16, without the rounding of "
            "the file's dynamic quantizers on its two products. --float fp32 keeps that, slowly"
        )
    simplify(graph)
