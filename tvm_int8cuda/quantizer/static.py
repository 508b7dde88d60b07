"""Writing layers whose activations have one fixed scale, as QuantizeLinear and DequantizeLinear."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from .layers import CONVOLUTIONS, Site, label_of, quantized_weights
from .network import Network, array_of, bias_of, is_constant, readers
from .statistics import Statistics

_SKEW = 8  # a range whose top is this many times its bottom gains nearly a bit from a zero point


def _moved_inputs(x: ir.Value) -> Sequence[ir.Value]:
    """The tensors that `x` only rearranges. With one scale, that can be done in int8."""
    if not (node := x.producer()):
        return []
    op = node.op_type
    if op == "Concat":
        return [] if any(map(is_constant, node.inputs)) else node.inputs
    is_nearest = op == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return node.inputs[:1] if is_nearest or op in ("MaxPool", "Split", "Slice", "Pad") else []


def _shortcuts(net: Network, layers: set[str]) -> list[str]:
    """Of two convolutions that are summed, one must be stored: the shallower one, in int8."""
    depth: dict[ir.Value, int] = {}
    found = []
    for node in net.graph:
        deepest = max((depth.get(value, 0) for value in node.inputs), default=0)
        depth |= dict.fromkeys(node.outputs, deepest + int(node.op_type in CONVOLUTIONS))
        if node.op_type == "Add" and all(value.name in layers for value in node.inputs):
            found.append(min(node.inputs, key=depth.__getitem__).name)
    return found


def image_groups(net: Network, sites: Sequence[Site]) -> list[list[str]]:
    """The images to store in int8. Those of a group share one scale."""
    from scipy.cluster.hierarchy import DisjointSet  # slow, and no other command needs it

    images = [site for site in sites if site.is_image]
    stack = [site.activation for site in images]
    stack += _shortcuts(net, {layer for site in images for layer in site.layers})
    groups = DisjointSet(stack)
    while stack:
        name = stack.pop()
        for source in (value.name for value in _moved_inputs(net.values[name])):
            if source not in groups:
                groups.add(source)
                stack.append(source)
            groups.merge(source, name)
    return [sorted(group) for group in groups.subsets()]


def _parameters(low: float, high: float, is_image: bool) -> tuple[np.float32, np.generic]:
    """The scale and the zero point. Convolutions are fastest when they can pad with zero bytes."""
    if high > 0 and (low >= 0 or (not is_image and high > -_SKEW * low)):
        scale = (high - min(low, 0)) / 255
        return np.float32(max(scale, 1e-12)), np.uint8(round(-min(low, 0) / scale))
    return np.float32(max(high, -low, 1e-12) / 127), np.int8(0)


def _round(net: Network, x: ir.Value, scale: np.float32, zero: np.generic) -> ir.Value:
    parameters = [net.constant(scale, f"{x.name}/scale"), net.constant(zero, f"{x.name}/zero")]
    values = net.add("QuantizeLinear", [x, *parameters], x.name)
    return net.add("DequantizeLinear", [values, *parameters], x.name)


def _write_weights(net: Network, site: Site, input_scale: np.float32) -> None:
    for node in site.nodes(net):
        axis, bias = 0 if node.op_type == "Conv" else 1, array_of(bias_of(node))
        # Some runtimes turn the bias into int32, in units of both scales. It must fit.
        least = 0 if bias is None else np.abs(bias) / input_scale / 2**30
        values, scales = quantized_weights(array_of(node.inputs[1]), axis, least)
        weights = net.constant(values, f"{node.inputs[1].name}/int8")
        operands = [weights, scales, np.zeros_like(scales, "int8")]
        node.replace_input_with(1, net.add("DequantizeLinear", operands, label_of(node), axis=axis))


def write_static_product(net: Network, site: Site, low: float, high: float) -> None:
    scale, zero = _parameters(low, high, is_image=False)
    rounded = _round(net, site.nodes(net)[0].inputs[0], scale, zero)
    for node in site.nodes(net):
        node.replace_input_with(0, rounded)
    _write_weights(net, site, scale)


def write_static_images(
    net: Network, sites: Sequence[Site], statistics: Mapping[tuple[str, bool], Statistics]
) -> None:
    """Residual sums and pools read the rounded image too, so that it is stored only in int8."""
    by_activation = {site.activation: site for site in sites if site.is_image}
    quantized = {layer for site in by_activation.values() for layer in site.layers}
    for group in image_groups(net, sites):
        seen = [statistics[name, True] for name in group]
        signed = any(each.low.min() < 0 for each in seen)
        limit = max(each.limit(127 if signed else 255) for each in seen)
        scale, zero = _parameters(-limit if signed else 0, limit, is_image=True)
        for name in group:
            x = net.values[name]
            uses = [use for use in x.uses() if use.node in readers(x) and use.node.graph is x.graph]
            rounded = _round(net, x, scale, zero)
            for node, place in uses:
                if node.op_type not in CONVOLUTIONS or node.outputs[0].name in quantized:
                    node.replace_input_with(place, rounded)
            if name in by_activation:
                _write_weights(net, by_activation[name], scale)
