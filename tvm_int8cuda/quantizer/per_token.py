"""Writing products whose activations get their scales at run time, from each row alone."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from .layers import Site, label_of, quantized_weights
from .network import Network, array_of, is_constant

Rounder = Callable[[np.ndarray], np.ndarray]
GROUP = 128
LEAST_MAXIMUM = np.float32(1e-12)  # so that a row of zeros has a scale
_ONE, _ZERO = np.float32(1), np.int8(0)
ACTIVATIONS = {"Relu", "LeakyRelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Swish"}
ACTIVATIONS |= {"Gelu", "FastGelu", "BiasGelu", "QuickGelu"}


def _follows_activation(x: ir.Value) -> bool:
    """Whether it is an activation function's or a gate's result, however that is spelled."""
    stack, seen = [x], set()
    while stack:
        if (node := stack.pop().producer()) is None or node in seen:
            continue
        seen.add(node)
        if (op := node.op_type) in ACTIVATIONS:
            return True
        if op in ("Cast", "Identity", "Dropout", "Reshape", "Div", "Pow"):
            stack.append(node.inputs[0])
        elif op == "Mul" or (op == "Add" and any(map(is_constant, node.inputs))):
            stack += node.inputs
    return False


def _columns(net: Network, site: Site) -> int:
    return site.nodes(net)[0].inputs[1].const_value.shape[0]


def has_groups(net: Network, site: Site) -> bool:
    """Whether each GROUP columns get a scale: an activation function's kernel sees no whole row."""
    return _columns(net, site) % GROUP == 0 and _follows_activation(site.nodes(net)[0].inputs[0])


def _quantize_rows(net: Network, x: ir.Value, stem: str) -> tuple[ir.Value, ir.Value]:
    """The int8 values, and the scales."""
    sizes = net.add("Abs", [x], stem)
    if net.opset < 18:
        largest = net.add("ReduceMax", [sizes], stem, axes=[-1], keepdims=1)
    else:
        largest = net.add("ReduceMax", [sizes, np.array([-1])], stem, keepdims=1)
    scale = net.add("Mul", [net.add("Max", [largest, LEAST_MAXIMUM], stem), _ONE / 127], stem)
    return net.add("QuantizeLinear", [net.add("Div", [x, scale], stem), _ONE, _ZERO], stem), scale


def _rounded_in_groups(net: Network, x: ir.Value, columns: int) -> ir.Value:
    stem = x.name
    shape = net.add("Shape", [x], stem)
    rows = net.add("Slice", [shape, np.array([0]), np.array([-1])], stem)
    grouped = net.add("Concat", [rows, np.array([columns // GROUP, GROUP])], stem, axis=0)
    values, scale = _quantize_rows(net, net.add("Reshape", [x, grouped], stem), stem)
    floats = net.add("DequantizeLinear", [values, _ONE, _ZERO], stem)
    return net.add("Reshape", [net.add("Mul", [floats, scale], stem), shape], stem)


def int8_weights(node: ir.Node, rounding: Rounder | None) -> tuple[np.ndarray, np.ndarray]:
    """A product's weights in int8, and a scale for each column."""
    values, scales = quantized_weights(weights := array_of(node.inputs[1]), 1)
    return rounding(weights / scales) if rounding else values, scales


def write_per_token(net: Network, site: Site, rounding: Rounder | None = None) -> None:
    nodes = site.nodes(net)
    x, columns = nodes[0].inputs[0], _columns(net, site)
    if has_groups(net, site) and columns > GROUP:
        operand, scale = _rounded_in_groups(net, x, columns), None
    else:
        operand, scale = _quantize_rows(net, x, x.name)
    for node in nodes:
        stem, output = label_of(node), node.outputs[0]
        values, scales = int8_weights(node, rounding)
        weights = net.constant(values, f"{node.inputs[1].name}/int8")
        if scale is None:
            zeros = np.zeros(len(scales), "int8")
            weights = net.add("DequantizeLinear", [weights, scales, zeros], stem, axis=1)
        else:
            node.op_type, result = "MatMulInteger", net.replace(output)
            sums = net.add("Cast", [output], stem, to=ir.DataType.FLOAT)
            net.add("Mul", [net.add("Mul", [sums, scale], stem), scales], stem, result)
        node.replace_input_with(0, operand)
        node.replace_input_with(1, weights)
