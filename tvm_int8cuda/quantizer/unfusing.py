"""Taking the products out of fused operators, so that each is a plain MatMul or Conv."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from ..importer.derived.einsum import Pairing, order, parse
from .network import Network, array_of, bias_of, is_constant, label_of

MICROSOFT = "com.microsoft"
# The attributes that a fused activation's parameters stand for.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Elu": ("alpha",)}
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Clip", *_PARAMETERS)


def _is_matrix(value: ir.Value | None) -> bool:
    return is_constant(value) and len(value.const_value.shape) == 2  # type: ignore[union-attr]


def _optional(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def _then(
    net: Network, x: ir.Value, op: str, *operands: ir.Value, **attributes: object
) -> ir.Value:
    """Puts an operator between `x` and its readers."""
    return net.add(op, [x, *operands], label_of(x.producer()), net.replace(x), **attributes)


def _as_matmul(net: Network, node: ir.Node) -> None:
    """Gemm, FusedMatMul and GemmFastGelu, up to the bias."""
    x, weights, bias = node.inputs[0], node.inputs[1], bias_of(node)
    alpha, beta = (np.float32(node.attributes.get_float(name, 1)) for name in ("alpha", "beta"))
    if node.attributes.get_int("transB"):
        weights = net.derived(
            weights, lambda array: array.T, "transposed", weights.const_value.shape[::-1]
        )
    if alpha != 1:
        weights = net.derived(weights, lambda array: alpha * array, "scaled")
    if node.attributes.get_int("transA"):
        x = net.add("Transpose", [x], label_of(node))
    if bias:
        bias = bias if beta == 1 else net.add("Mul", [bias, beta], label_of(node))
        _then(net, node.outputs[0], "Add", bias)
    node.op_type, node.domain = "MatMul", ""
    node.resize_inputs(2)
    node.replace_input_with(0, x)
    node.replace_input_with(1, weights)
    node.attributes.clear()


def _split_activation(net: Network, node: ir.Node) -> None:
    """FusedConv and FusedGemm become Conv and Gemm."""
    kept = {name: x for name, x in node.attributes.items() if not name.startswith("activation")}
    op = node.attributes.get_string("activation")
    if op and op not in _ACTIVATIONS:
        return
    named = (node.attributes.get_float(f"activation_{name}") for name in ("alpha", "beta"))
    values = node.attributes.get_floats("activation_params") or [x for x in named if x is not None]
    if op == "Clip":
        _then(net, node.outputs[0], op, *(net.constant(np.float32(x), "limit") for x in values))
    elif op:
        _then(net, node.outputs[0], op, **dict(zip(_PARAMETERS.get(op, ()), values, strict=False)))
    if residual := _optional(node, 3):
        _then(net, node.outputs[0], "Add", residual)
        node.resize_inputs(3)
    node.op_type, node.domain = node.op_type.removeprefix("Fused"), ""
    node.attributes.clear()
    node.attributes.update(kept)


def _has_starts(net: Network, mask: ir.Value) -> bool:
    """Whether it may be a vector of ends and then starts, which is twice as long as the batch."""
    batches = [x.shape[0] for x in net.graph.inputs if x is not mask and x.shape]
    return mask.shape is not None and len(mask.shape) == 1 and mask.shape[0] not in batches


def _as_key_mask(net: Network, bounds: ir.Value, x: ir.Value) -> ir.Value:
    """With no starts, they are taken as 0."""
    add, zero = partial(net.add, stem=bounds.name), np.array([0])
    batch, length = (add("Gather", [add("Shape", [x]), np.array(i)]) for i in ([0], 1))
    bounds = add("Cast", [bounds], to=ir.DataType.INT64)
    bounds = add("Concat", [bounds, add("Mul", [bounds, zero])], axis=0)
    bounds = add("Unsqueeze", [bounds, np.array([1])])
    ends = add("Slice", [bounds, zero, batch])
    starts = add("Slice", [bounds, batch, add("Add", [batch, batch])])
    keys = add("Range", [np.array(0), length, np.array(1)])
    keep = add("And", [add("Less", [keys, ends]), add("GreaterOrEqual", [keys, starts])])
    return add("Cast", [keep], to=ir.DataType.INT32)


def _split_attention(net: Network, node: ir.Node) -> None:
    """Attention is three products, and then MultiHeadAttention."""
    x, weights, bias, mask, past, scores_bias = (_optional(node, place) for place in range(6))
    has_cache = past or any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
    if has_cache or node.attributes.get_int("do_rotary") or (bias and not is_constant(bias)):
        return
    rows, columns = node.inputs[1].const_value.shape
    widths, stem = (
        node.attributes.get_ints("qkv_hidden_sizes") or [columns // 3] * 3,
        label_of(node),
    )
    qkv = []
    for part, end, width in zip(("query", "key", "value"), np.cumsum(widths), widths, strict=True):
        own = partial(np.take, indices=range(end - width, end), axis=-1)
        y = net.add("MatMul", [x, net.derived(weights, own, part, (rows, width))], f"{stem}/{part}")
        qkv.append(net.add("Add", [y, own(array_of(bias))], f"{stem}/{part}") if bias else y)
    if mask and _has_starts(net, mask):
        mask = _as_key_mask(net, mask, x)
    node.op_type = "MultiHeadAttention"
    node.resize_outputs(1)
    node.resize_inputs(6)
    for place, value in enumerate([*qkv, None, mask, scores_bias]):
        node.replace_input_with(place, value)
    for name in set(node.attributes) - {
        "num_heads",
        "scale",
        "mask_filter_value",
        "unidirectional",
    }:
        del node.attributes[name]


def _transposed(net: Network, x: ir.Value, labels: str, wanted: str, stem: str) -> ir.Value:
    return x if labels == wanted else net.add("Transpose", [x], stem, perm=order(labels, wanted))


def _split_einsum(net: Network, node: ir.Node) -> None:
    """Where it is a layer with weights, or one of attention's products. Others stay as they are."""
    equation, stem = node.attributes.get_string("equation", "").replace(" ", ""), label_of(node)
    operands, terms = list(node.inputs), equation.partition("->")[0].split(",")
    if len(operands) != 2 or len(terms) != 2:
        return
    # An ellipsis of unknown length stands for one axis. That is right if nothing is to move.
    is_unknown = any("..." in t and x.shape is None for x, t in zip(operands, terms, strict=True))
    ranks = [
        len(t.replace("...", ".") if x.shape is None else x.shape)
        for x, t in zip(operands, terms, strict=True)
    ]
    terms, result = parse(equation, ranks)
    step = -1 if is_constant(operands[0]) else 1
    (a, b), (left, right) = operands[::step], terms[::step]
    batch, rows, columns, summed = Pairing.of(left, right, result)
    is_plain = all(len(set(x)) == len(x) for x in terms) and set(rows + columns) <= set(result)
    is_layer = is_constant(b) and b.const_value.dtype == ir.DataType.FLOAT and not batch
    are_matrices = len(columns) == len(summed) == 1 and (is_layer or len(rows) == 1)
    stays = (left, result) == (batch + rows + summed, batch + rows + columns)
    if not (is_plain and summed and (is_layer or are_matrices)):
        return
    if is_unknown and not (stays and are_matrices and is_layer):
        return
    a, kept = _transposed(net, a, left, batch + rows + summed, stem), [0] * len(rows)
    if is_layer:
        extents = dict(zip(right, b.const_value.shape, strict=True))
        sides = [math.prod(extents[label] for label in side) for side in (summed, columns)]
        axes = order(right, summed + columns)
        b = net.derived(b, lambda array: array.transpose(axes).reshape(sides), "matrix", sides)
    else:
        b = _transposed(net, b, right, batch + summed + columns, stem)
    if len(summed) > 1:
        a = net.add("Reshape", [a, np.array([*kept, sides[0]])], stem)
    y = net.add("MatMul", [a, b], stem)
    if len(columns) != 1:
        y = net.add(
            "Reshape", [y, np.array([*kept, *(extents[c] for c in columns)], "int64")], stem
        )
    net.replace(node.outputs[0], _transposed(net, y, batch + rows + columns, result, stem))


def _split_recurrent(net: Network, node: ir.Node) -> None:
    """The product with the inputs goes before the layer, whose own weights become the identity."""
    x, weights, stem = node.inputs[0], node.inputs[1], label_of(node)
    ways, gates, width = weights.const_value.shape
    matrix = net.derived(
        weights, lambda array: array.reshape(-1, width).T, "matrix", (width, ways * gates)
    )
    # The file computes it, as it would be larger than the weights.
    add, places = partial(net.add, stem=f"{stem}/identity"), np.arange(ways * gates)
    identity = add(
        "Cast", [add("Equal", [places.reshape(ways, gates, 1), places])], to=ir.DataType.FLOAT
    )
    node.replace_input_with(0, net.add("MatMul", [x, matrix], stem))
    node.replace_input_with(1, identity)


def unfuse(net: Network) -> None:
    for node in list(net.nodes()):
        op, weights = (node.domain, node.op_type), _optional(node, 1)
        if op == ("", "Einsum"):
            _split_einsum(net, node)
            continue
        if not is_constant(weights) or node.inputs[1].const_value.dtype != ir.DataType.FLOAT:
            continue
        if op in (("", "LSTM"), ("", "GRU"), ("", "RNN")):
            _split_recurrent(net, node)
        if op in ((MICROSOFT, "FusedConv"), (MICROSOFT, "FusedGemm")):
            _split_activation(net, node)
            op = node.domain, node.op_type
        if not _is_matrix(weights):
            continue
        if op == (MICROSOFT, "Attention"):
            _split_attention(net, node)
        elif op == (MICROSOFT, "GemmFastGelu"):
            _then(net, node.outputs[0], "FastGelu").producer().domain = MICROSOFT
            _as_matmul(net, node)
        elif op == ("", "Gemm") or (
            op == (MICROSOFT, "FusedMatMul")
            and not any(map(node.attributes.get_int, ("transA", "transBatchA", "transBatchB")))
        ):
            _as_matmul(net, node)
    net.clean_up()
