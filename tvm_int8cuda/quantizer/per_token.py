"""Writing products whose activations get their scales at run time, from each row alone."""

import numpy as np
from onnx import TensorProto

from .layers import Site, quantized_weights
from .network import Network

GROUP = 128
LEAST_MAXIMUM = np.float32(1e-12)  # so that a row of zeros has a scale
_ONE, _ZERO = np.float32(1), np.int8(0)
_ACTIVATIONS = {"Relu", "LeakyRelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Swish"}
_ACTIVATIONS |= {"Gelu", "FastGelu", "BiasGelu", "QuickGelu"}


def _follows_activation(net: Network, name: str) -> bool:
    """Whether it is an activation function's or a gate's result, however that is spelled."""
    stack, seen = [name], set()
    while stack:
        if (name := stack.pop()) in seen or not (node := net.producer.get(name)):
            continue
        seen.add(name)
        if node.op_type in _ACTIVATIONS:
            return True
        if node.op_type in ("Cast", "Identity", "Dropout", "Reshape", "Div", "Pow"):
            stack.append(node.input[0])
        elif node.op_type == "Mul" or (
            node.op_type == "Add" and any(each in net.constants for each in node.input)
        ):
            stack += node.input
    return False


def _columns(net: Network, site: Site) -> int:
    return len(net.constants[net.producer[site.layers[0]].input[1]])


def has_groups(net: Network, site: Site) -> bool:
    """Of columns, each with its scale. The kernel that computes an activation sees no whole row."""
    return _columns(net, site) % GROUP == 0 and _follows_activation(net, site.activation)


def _quantize_rows(net: Network, x: str, stem: str) -> tuple[str, str]:
    """The bytes, and the scales."""
    sizes = net.add("Abs", [x], stem)
    if net.opset < 18:
        largest = net.add("ReduceMax", [sizes], stem, axes=[-1], keepdims=1)
    else:
        largest = net.add("ReduceMax", [sizes, np.array([-1])], stem, keepdims=1)
    scale = net.add("Mul", [net.add("Max", [largest, LEAST_MAXIMUM], stem), _ONE / 127], stem)
    return net.add("QuantizeLinear", [net.add("Div", [x, scale], stem), _ONE, _ZERO], stem), scale


def _rounded_in_groups(net: Network, x: str, columns: int) -> str:
    shape = net.add("Shape", [x], x)
    rows = net.add("Slice", [shape, np.array([0]), np.array([-1])], x)
    grouped = net.add("Concat", [rows, np.array([columns // GROUP, GROUP])], x, axis=0)
    values, scale = _quantize_rows(net, net.add("Reshape", [x, grouped], x), x)
    rounded = net.add("Mul", [net.add("DequantizeLinear", [values, _ONE, _ZERO], x), scale], x)
    return net.add("Reshape", [rounded, shape], x)


def write_per_token(net: Network, site: Site) -> None:
    nodes = [net.producer[layer] for layer in site.layers]
    x, columns = nodes[0].input[0], _columns(net, site)
    if has_groups(net, site) and columns > GROUP:
        operand, scale = _rounded_in_groups(net, x, columns), None
    else:
        operand, scale = _quantize_rows(net, x, x)
    for node in nodes:
        stem, output = node.name or node.output[0], node.output[0]
        values, scales = quantized_weights(net.constants[node.input[1]], 1)
        weights = net.constant(values, f"{node.input[1]}/int8")
        if scale is None:
            zeros = np.zeros(len(scales), "int8")
            weights = net.add("DequantizeLinear", [weights, scales, zeros], stem, axis=1)
        else:
            node.op_type = "MatMulInteger"
            sums = net.add("Cast", [net.detach(output)], stem, to=TensorProto.FLOAT)
            net.add("Mul", [net.add("Mul", [sums, scale], stem), scales], stem, output)
        node.input[:] = [operand, weights]
