"""Writing layers whose activations have one fixed scale, as QuantizeLinear and DequantizeLinear."""

from collections.abc import Mapping, Sequence

import numpy as np

from .folding import other_readers
from .layers import CONVOLUTIONS, Site, quantized_weights
from .network import Network, Operand, attribute
from .statistics import Statistics

_LOPSIDED = (
    8  # a range whose top is this many times its bottom gains nearly a bit from a zero point
)


def _moved_inputs(net: Network, name: str) -> list[str]:
    """The tensors that `name` only rearranges. With one scale, that can be done on bytes."""
    node = net.producer.get(name)
    if not node:
        return []
    is_nearest = node.op_type == "Resize" and attribute(node, "mode", b"nearest") == b"nearest"
    if node.op_type == "Concat":
        return [] if any(each in net.constants for each in node.input) else list(node.input)
    if is_nearest or node.op_type in ("MaxPool", "Split", "Slice", "Pad"):
        return [node.input[0]]
    return []


def _shortcuts(net: Network, layers: set[str]) -> list[str]:
    """Of two convolutions that are summed, one must be stored. The shallower is, as bytes."""
    depth: dict[str, int] = {}
    found = []
    for node in net.nodes:
        deepest = max((depth.get(name, 0) for name in node.input), default=0)
        depth |= dict.fromkeys(node.output, deepest + (node.op_type in CONVOLUTIONS))
        if node.op_type == "Add" and layers.issuperset(node.input):
            found.append(min(node.input, key=depth.__getitem__))
    return found


def image_groups(net: Network, sites: Sequence[Site]) -> list[list[str]]:
    """The images to store as bytes. Those of a group share one scale."""
    from scipy.cluster.hierarchy import DisjointSet  # slow, and no other command needs it

    images = [site for site in sites if site.is_image]
    stack = [site.activation for site in images]
    stack += _shortcuts(net, {layer for site in images for layer in site.layers})
    groups = DisjointSet(stack)
    while stack:
        for source in _moved_inputs(net, name := stack.pop()):
            if source not in groups:
                groups.add(source)
                stack.append(source)
            groups.merge(source, name)
    return [sorted(group) for group in groups.subsets()]


def _parameters(low: float, high: float, is_image: bool) -> tuple[np.float32, np.generic]:
    """The scale and the zero point. Convolutions are fastest when they can pad with zero bytes."""
    if high > 0 and (low >= 0 or (not is_image and high > -_LOPSIDED * low)):
        scale = (high - min(low, 0)) / 255
        return np.float32(max(scale, 1e-12)), np.uint8(round(-min(low, 0) / scale))
    return np.float32(max(high, -low, 1e-12) / 127), np.int8(0)


def _round(net: Network, x: str, scale: np.float32, zero: np.generic) -> str:
    parameters = [net.constant(scale, f"{x}/scale"), net.constant(zero, f"{x}/zero")]
    return net.add(
        "DequantizeLinear", [net.add("QuantizeLinear", [x, *parameters], x), *parameters], x
    )


def _write_weights(net: Network, site: Site, input_scale: np.float32) -> None:
    for layer in site.layers:
        node = net.producer[layer]
        axis, bias = int(node.op_type != "Conv"), net.constants.get("".join(node.input[2:]))
        # Some runtimes turn the bias into int32, in units of both scales. It must fit.
        least = 0 if bias is None else np.abs(bias) / input_scale / 2**30
        values, scales = quantized_weights(net.constants[node.input[1]], axis, least)
        operands: list[Operand] = [
            net.constant(values, f"{node.input[1]}/int8"),
            scales,
            np.zeros_like(scales, "int8"),
        ]
        node.input[1] = net.add("DequantizeLinear", operands, node.name or layer, axis=axis)


def write_static_product(net: Network, site: Site, low: float, high: float) -> None:
    scale, zero = _parameters(low, high, is_image=False)
    rounded = _round(net, net.producer[site.layers[0]].input[0], scale, zero)
    for layer in site.layers:
        net.producer[layer].input[0] = rounded
    _write_weights(net, site, scale)


def write_static_images(
    net: Network, sites: Sequence[Site], statistics: Mapping[tuple[str, bool], Statistics]
) -> None:
    """Residual sums and pools read the rounded image too, so that only its bytes are stored."""
    by_activation = {site.activation: site for site in sites if site.is_image}
    quantized = {layer for site in by_activation.values() for layer in site.layers}
    for group in image_groups(net, sites):
        seen = [statistics[name, True] for name in group]
        signed = any(each.low.min() < 0 for each in seen)
        limit = max(each.limit(127 if signed else 255) for each in seen)
        scale, zero = _parameters(-limit * signed, limit, is_image=True)
        for name in group:
            readers, rounded = other_readers(net, name, ()), _round(net, name, scale, zero)
            for node in readers:
                if node.op_type not in CONVOLUTIONS or node.output[0] in quantized:
                    node.input[:] = [rounded if each == name else each for each in node.input]
            if name in by_activation:
                _write_weights(net, by_activation[name], scale)
