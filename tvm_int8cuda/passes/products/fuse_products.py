"""Turns each product or convolution, with its epilogue, into one kernel."""

from dataclasses import replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, substitute
from ...graph.pattern import Op, rule
from ...problems import Conv2d, DepthwiseConv2d, Epilogue, Gemm, GroupedConv2d, Product
from ...problems.kinds.product import P
from ...strategy.selection import Strategy
from ...support import dims
from ..canonical.find_integer_products import describe
from ..canonical.find_token_scales import grouped_product
from ..images.merge_groups import is_depthwise
from ..images.patch_embeddings import patch_embeddings
from ..match import FLOAT_TYPES, is_zero, params_source
from .epilogue_builder import Fusion, longest_fusion
from .float_products import float_operands
from .gates import SidePair, find_side_pairs, gate_at
from .mixed_residuals import block_product, with_mixed_residual


def _as_gemm(node: Node) -> tuple[Gemm, Node, Node]:
    """The problem, and its operands with K innermost."""
    a, b = node.inputs[0], ops.swap_last(node.inputs[1])
    *batch_shape, m, n = node.shape
    batch, k = dims.product(batch_shape), a.shape[-1]
    if dims.product(b.shape[:-2]) == 1:
        return Gemm(batch * m, n, k), a, b
    b = ops.broadcast(b, (*batch_shape, n, k))
    if dims.product(a.shape[:-2]) == 1:
        return Gemm(m, n, k, batch, shared="a"), a, b
    return Gemm(m, n, k, batch), ops.broadcast(a, (*batch_shape, m, k)), b


def _as_conv(node: Node) -> tuple[Conv2d, Node, Node]:
    x, w = node.inputs[:2]
    (images, height, width, channels), groups = x.shape, node.attrs["groups"]
    fields = images, height, width, dims.largest(channels), dims.largest(w.shape[0])
    conv = Conv2d(*fields, node.attrs["window"])
    if is_depthwise(node):
        return DepthwiseConv2d(**vars(conv)), x, w
    return (GroupedConv2d(**vars(conv), groups=groups) if groups > 1 else conv), x, w


def _typed(problem: P, a: Node, b: Node, epilogue: Epilogue) -> P:
    problem = replace(problem, a_dtype=a.dtype, b_dtype=b.dtype, constant_b=b.is_constant)
    return replace(problem, epilogue=epilogue)


def _only_columns(zero: Node, axis: int) -> bool:
    return zero.size == 1 or zero.shape[axis] == zero.size


def _row_sums(strategy: Strategy, problem: Product, operands: dict[str, Node]) -> Node | None:
    """Of the operand a, as a product with ones. Some backends need more than one column."""
    for columns in (1, 16):
        if isinstance(problem, Conv2d):
            # With a_params, a convolution reads its padding from them.
            padded = Epilogue(a_params=problem.epilogue.a_params)
            summing: Product = replace(problem, filters=columns, epilogue=padded)
        else:
            summing = Gemm(dims.product(problem.operand_shapes[0][:2]), columns, problem.extents[3])
        summing = replace(summing, a_dtype=problem.a_dtype, b_dtype="int8", constant_b=True)
        if strategy.takes(summing):
            ones = ops.broadcast(ops.const(1, "int8"), summing.operand_shapes[1])
            no_sums = ops.const(np.zeros(columns, "int32"))
            summing = replace(summing, constant_b=ones.is_constant)
            call = KernelCall(summing, operands | {"b": ones, "b_sums": no_sums})
            return ops.slice_(call.outputs()["out"], 2, 0, 1)
    return None


def _is_per_tensor(fusion: Fusion) -> bool:
    if [step.name for step in fusion.steps[:2]] == ["clip", "round"]:
        low, high = fusion.steps[0].x, fusion.steps[0].y
        if not (high - low <= 255 and low == round(low)):
            return False
    return len(np.unique(fusion.scale)) == 1


def _call(strategy: Strategy, node: Node, fusion: Fusion) -> KernelCall | str:
    """The kernel, or why there is none."""
    problem, a, b = _as_conv(node) if node.op == "int_conv" else _as_gemm(node)
    _, _, n, k = problem.extents
    a_zero, b_zero = node.inputs[2], ops.cast(node.inputs[3], "int32")
    if b.is_constant and b.dtype == "uint8":  # signed weights suit every backend
        b, b_zero = ops.const((b.value ^ 128).view("int8")), ops.subtract(b_zero, 128)
    b = ops.const(np.ascontiguousarray(b.value)) if b.is_constant else b
    operands = {"a": a, "b": b, "b_zero": ops.broadcast(ops.reshape(b_zero, (-1,)), (n,))}
    b_matrix = ops.reshape(b, (-1, n, k))

    offset = fusion.offset
    foldable = all(x.is_constant for x in (a_zero, b, b_zero)) and b_matrix.shape[0] == 1
    a_params = bool(fusion.runtime_scale) or not (foldable or is_zero(a_zero))
    if b.is_constant:
        operands["b_sums"] = ops.const(b_matrix.value.sum(-1, "int32"))
    if a_params:
        scale = fusion.runtime_scale or ops.const(1, "float32")
        pair = [ops.reshape(ops.cast(x, "float32"), (1,)) for x in (scale, a_zero)]
        operands["a_params"] = params_source(scale, a_zero) or ops.concat(pair, 0)
    elif foldable:
        centred_sums = operands["b_sums"].value[0] - k * operands["b_zero"].value.astype("int64")
        offset = offset - a_zero.scalar * centred_sums
    fusion = replace(fusion, offset=offset)
    operands |= fusion.operands(n)
    epilogue = replace(fusion.epilogue(), a_params=a_params, b_zero=not is_zero(b_zero))
    problem = _typed(problem, a, b, epilogue)
    if isinstance(problem, Conv2d) and not a_params and any(problem.window.padding):
        problem = replace(problem, pad_value=a_zero.scalar)
    if type(problem) is Conv2d:
        problem = replace(problem, per_tensor=_is_per_tensor(fusion))
    if not strategy.takes(problem):
        return strategy.why_not(problem)

    if "a_sums" in problem.inputs:
        operands["a_sums"] = _row_sums(strategy, problem, operands) or _summed_by_tvm(a, k)
    if a_params and not b.is_constant:
        b_as_a = Gemm(b_matrix.shape[0] * n, 1, k, a_dtype=b.dtype)
        operands["b_sums"] = _row_sums(strategy, b_as_a, {"a": b}) or _summed_by_tvm(b, k)
    return KernelCall(problem, operands, int8_ops=1, name=node.name)


def _float_call(graph: Graph, strategy: Strategy, node: Node, fusion: Fusion) -> KernelCall | str:
    problem, a, b = _as_conv(node) if node.op == "conv" else _as_gemm(node)
    a, b, factors = float_operands(graph, node, a, b)
    b = ops.const(np.ascontiguousarray(b.value)) if b.is_constant else b
    problem = _typed(problem, a, b, fusion.epilogue())
    if not strategy.takes(problem):
        return strategy.why_not(problem)
    operands = replace(fusion, scale=fusion.scale * factors).operands(problem.extents[2])
    return KernelCall(problem, {"a": a, "b": b, **operands}, name=node.name)


def _summed_by_tvm(matrix: Node, k: dims.Dim) -> Node:
    return ops.reduce("sum", ops.cast(ops.reshape(matrix, (-1, k)), "int32"), [1])


@rule(Op("int_matmul", "a", "b", "a_zero", "b_zero"))
def _without_odd_zeros(node: Node, a: Node, b: Node, a_zero: Node, b_zero: Node) -> Node | None:
    """Zero points for each row or batch entry become corrections that follow the product."""
    if a_zero.size != 1:
        rest = ops.matmul(a, b, ops.const(0, a.dtype), b_zero)
        zero, other, other_zero, axis = a_zero, b, b_zero, -2
    elif not _only_columns(b_zero, -1):
        rest = ops.matmul(a, b, a_zero, ops.const(0, b.dtype))
        zero, other, other_zero, axis = b_zero, a, a_zero, -1
    else:
        return None
    sums = ops.reduce("sum", ops.centred(other, other_zero), [axis])
    return ops.subtract(rest, ops.multiply(ops.cast(zero, "int32"), sums))


def _fuse_grouped(graph: Graph, strategy: Strategy, node: Node) -> None:
    if not (found := grouped_product(node)):
        return
    fusion = longest_fusion(graph, node, group_scales=found[1])
    if isinstance(call := _call(strategy, found[0], fusion), str):
        graph.notes.append(f"{describe(node)} runs in float: {call}")
    else:
        call = with_mixed_residual(graph, strategy, call)
        substitute(graph, fusion.node, call.outputs()["out"])


def _fuse(
    graph: Graph, strategy: Strategy, node: Node, fusion: Fusion, count: int = 1
) -> str | None:
    """`node` stands for `count` of the model's products. Returns why it has no kernel."""
    is_float = node.dtype in FLOAT_TYPES
    call = _float_call(graph, strategy, node, fusion) if is_float else _call(strategy, node, fusion)
    if isinstance(call, str):
        return call
    call = with_mixed_residual(graph, strategy, call)
    substitute(graph, fusion.node, replace(call, int8_ops=count * call.int8_ops).outputs()["out"])
    return None


def _fuse_gate(graph: Graph, strategy: Strategy, pair: SidePair | None) -> bool:
    gate = gate_at(graph, pair) if pair else None
    return gate is not None and not _fuse(graph, strategy, gate.product, gate.fusion, gate.replaces)


def fuse_products(graph: Graph, strategy: Strategy) -> None:
    patch_embeddings(graph, strategy)
    graph.rewrite(_without_odd_zeros)
    for node in reversed(list(graph.find("matmul"))):
        _fuse_grouped(graph, strategy, node)
    floats = {node for node in graph.find("matmul", "conv") if node.dtype in FLOAT_TYPES}
    products = [n for n in graph.nodes() if n in floats or n.op in ("int_matmul", "int_conv")]
    pairs = find_side_pairs(graph, products)
    # Last first: of two products that meet in a sum, the later one takes the other as its residual.
    # One that mixes a residual waits, as the other may take it in whole.
    mixes = {found[1] for x in graph.find("reshape") if (found := block_product(x))}
    products.sort(key=lambda node: node not in mixes)
    for node in reversed(products):
        if not graph.users(node) or _fuse_gate(graph, strategy, pairs.get(node)):
            continue
        if reason := _fuse(graph, strategy, node, longest_fusion(graph, node)):
            graph.notes.append(f"{describe(node)} runs on TVM's default schedule: {reason}")
