"""A dynamically quantized file as a float network, so that it can be quantized again.

Its weights keep their rounding. Its activations lose theirs, which is most of its error.
"""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from ...support.errors import Int8CudaError
from ..network import Network, array_of, is_constant, label_of, producer_op
from .parts import only_reader, other_input

_QUANTIZER = "DynamicQuantizeLinear"
_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze")


def is_dynamic(model: onnx.ModelProto) -> bool:
    return any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)


def _optional(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def _factors(x: ir.Value) -> Iterator[ir.Value]:
    if producer_op(x) == "Mul":
        for each in x.producer().inputs:
            yield from _factors(each)
    else:
        yield x


def _unrounded(
    net: Network, x: ir.Value, zero: ir.Value | None
) -> tuple[ir.Value, ir.Value] | None:
    """The floats that `x` was quantized from, moved as it was; and their scale."""
    if (op := producer_op(x)) == _QUANTIZER:
        _, scale, own_zero = (node := x.producer()).outputs
        return (node.inputs[0], scale) if zero is own_zero else None
    if op not in _MOVES or not (found := _unrounded(net, (node := x.producer()).inputs[0], zero)):
        return None
    return net.add(op, [found[0], *node.inputs[1:]], label_of(node), **node.attributes), found[1]


def _weights(values: ir.Value, zero: ir.Value | None, scale: np.ndarray, axis: int) -> np.ndarray:
    array = np.moveaxis(array_of(values), axis, -1).astype("float32")
    centred = array if zero is None else array - array_of(zero)
    return np.ascontiguousarray(np.moveaxis(centred * scale.ravel(), -1, axis), "float32")


def _scaled_result(node: ir.Node, scales: list[ir.Value]) -> tuple[ir.Value, np.ndarray] | None:
    """Where an integer product has been multiplied by these scales; and by what constant too."""
    cast = only_reader(node.outputs[0])
    if not cast or cast.op_type != "Cast":
        return None
    x, constant = cast.outputs[0], np.ones(1, "float32")
    while scales and (reader := only_reader(x)) and reader.op_type == "Mul":
        for factor in _factors(other_input(reader, x)):
            if factor in scales:
                scales.remove(factor)
            elif is_constant(factor):
                constant = constant * array_of(factor)
            else:
                return None
        x = reader.outputs[0]
    return None if scales else (x, constant)


def _replace_integer_product(net: Network, node: ir.Node) -> None:
    op, (a, b, a_zero, b_zero) = (
        node.op_type.removesuffix("Integer"),
        (_optional(node, i) for i in range(4)),
    )
    has_weights = is_constant(b) and (b_zero is None or is_constant(b_zero))
    operands = [_unrounded(net, a, a_zero)] + ([] if has_weights else [_unrounded(net, b, b_zero)])
    found = [each for each in operands if each]
    if len(found) < len(operands) or not (scaled := _scaled_result(node, [s for _, s in found])):
        return
    (result, constant), inputs = scaled, [x for x, _ in found]
    by_channel = constant.shape[-1:] if op == "MatMul" else constant.shape[-3:-2]
    if constant.size > 1 and not (has_weights and by_channel == (constant.size,)):
        return
    if has_weights:
        inputs.append(
            net.constant(_weights(b, b_zero, constant, -1 if op == "MatMul" else 0), label_of(node))
        )
    elif constant.item() != 1:
        inputs[0] = net.add("Mul", [inputs[0], constant], label_of(node))
    net.add(op, inputs, label_of(node), net.replace(result), **node.attributes)


def _replace_fused_product(net: Network, node: ir.Node) -> None:
    """onnxruntime's own operators, which hold the scales and the bias too."""
    if node.op_type == "DynamicQuantizeMatMul":
        x, b, b_scale, b_zero, bias = (_optional(node, i) for i in range(5))
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = (_optional(node, i) for i in range(7))
        if not (found := _unrounded(net, a, a_zero)) or found[1] is not a_scale:
            return
        x = found[0]
    if all(is_constant(each) for each in (b, b_scale, b_zero) if each):
        stem, result = label_of(node), net.replace(node.outputs[0])
        weights = _weights(b, b_zero, array_of(b_scale), -1)
        product = net.add("MatMul", [x, weights], stem, None if bias else result)
        if bias:
            net.add("Add", [product, bias], stem, result)


def make_float(net: Network) -> None:
    for node in list(net.graph):
        if node.op_type in ("MatMulInteger", "ConvInteger"):
            _replace_integer_product(net, node)
        elif node.op_type in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
            _replace_fused_product(net, node)
    net.clean_up()
    for node in net.nodes():
        if (
            node.op_type.startswith(("Q", "DynamicQ")) and node.op_type != "QuickGelu"
        ) or "Integer" in node.op_type:
            raise Int8CudaError(
                f"the model is quantized already, and its {node.op_type} {label_of(node)!r} cannot be "
                "rewritten. Compile it as it is, or give the original float model."
            )
