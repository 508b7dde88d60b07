"""Writing layers whose activations have one fixed scale, as QuantizeLinear and DequantizeLinear."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from ..layers import CONVOLUTIONS, Site, quantized_weights
from ..network import Network, array_of, bias_of, is_constant, label_of, readers
from .statistics import Seen, Statistics

_SKEW = 8  # a range whose top is this many times its bottom gains nearly a bit from a zero point
_DROPPING = ("MaxPool", "Split", "Slice", "Pad")  # their result lacks some of their input's values
_PARTS = ("Split", "Slice")
_LOUDER = 2  # an input that is louder than its part by more is not stored with the part's scale


def _moved_inputs(x: ir.Value) -> Sequence[ir.Value]:
    """The tensors that `x` only rearranges. With one scale, that can be done in int8."""
    if not (node := x.producer()):
        return []
    op = node.op_type
    if op == "Concat":
        return [] if any(map(is_constant, node.inputs)) else node.inputs
    is_nearest = op == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return node.inputs[:1] if is_nearest or op in _DROPPING else []


def _shortcuts(net: Network, layers: set[str]) -> list[str]:
    """Of two convolutions that are summed, one must be stored: the shallower one, in int8."""
    depth: dict[ir.Value, int] = {}
    found = []
    for node in net.nodes():
        deepest = max((depth.get(value, 0) for value in node.inputs), default=0)
        depth |= dict.fromkeys(node.outputs, deepest + int(node.op_type in CONVOLUTIONS))
        if node.op_type == "Add" and all(value.name in layers for value in node.inputs):
            found.append(min(node.inputs, key=depth.__getitem__).name)
    return found


def _peak(seen: Seen, names: Iterable[str]) -> float:
    return max(seen[name, True].peaks().max() for name in names)


def image_groups(net: Network, sites: Sequence[Site], seen: Seen | None = None) -> list[list[str]]:
    """The images to store in int8. Those of a group share one scale.

    With no statistics, it gives all that may be among them.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow, and no other command needs it

    images = [site for site in sites if site.is_image]
    names = [site.activation for site in images]
    names += _shortcuts(net, {layer for site in images for layer in site.layers})
    groups = DisjointSet(names)
    waiting = [(name, source.name) for name in groups for source in _moved_inputs(net.values[name])]

    def can_join(name: str, source: str) -> bool:
        if seen is None:
            return True
        if (source, True) not in seen:
            return False
        return _peak(seen, [source]) <= _LOUDER * _peak(seen, groups.subset(name))

    while ready := [pair for pair in waiting if can_join(*pair)]:
        waiting = [pair for pair in waiting if pair not in ready]
        for name, source in ready:
            if source not in groups:
                groups.add(source)
                waiting += [(source, each.name) for each in _moved_inputs(net.values[source])]
            groups.merge(source, name)
    return [sorted(group) for group in groups.subsets()]


def _is_only_moved(x: ir.Value, group: Sequence[str]) -> bool:
    """Then all that counts of it is in other images of its group, and the rest may saturate."""
    nodes = readers(x)
    results = (y for node in nodes for y in node.outputs if y.uses() or y.is_graph_output())
    return all(y.name in group for y in results) and all(
        x in _moved_inputs(n.outputs[0]) for n in nodes
    )


def _parameters(low: float, high: float, is_image: bool) -> tuple[np.float32, np.generic]:
    """The scale and the zero point. Convolutions are fastest when they can pad with zero bytes."""
    if high > 0 and (low >= 0 or (not is_image and high > -_SKEW * low)):
        scale = (high - min(low, 0)) / 255
        return np.float32(max(scale, 1e-12)), np.uint8(round(-min(low, 0) / scale))
    return np.float32(max(high, -low, 1e-12) / 127), np.int8(0)


def rounded(net: Network, x: ir.Value, scale: np.float32, zero: np.generic) -> ir.Value:
    parameters = [net.constant(scale, f"{x.name}/scale"), net.constant(zero, f"{x.name}/zero")]
    values = net.add("QuantizeLinear", [x, *parameters], x.name)
    return net.add("DequantizeLinear", [values, *parameters], x.name)


def write_weights(
    net: Network, site: Site, input_scale: np.float32, seen: Statistics | None = None
) -> None:
    for node in site.nodes(net):
        axis, bias = 0 if node.op_type == "Conv" else 1, array_of(bias_of(node))
        # Some runtimes turn the bias into int32, in units of both scales. It must fit.
        least = 0 if bias is None else np.abs(bias) / input_scale / 2**30
        values, scales = quantized_weights(floats := array_of(node.inputs[1]), axis, least)
        if seen and not site.shares_weights and (patches := seen.patches.get(node.outputs[0].name)):
            values = patches.rounded(floats, scales, seen.divisors)
        weights = net.constant(values, f"{node.inputs[1].name}/int8")
        operands = [weights, scales, np.zeros_like(scales, "int8")]
        node.replace_input_with(1, net.add("DequantizeLinear", operands, label_of(node), axis=axis))


def write_static_product(net: Network, site: Site, low: float, high: float) -> None:
    scale, zero = _parameters(low, high, is_image=False)
    stored = rounded(net, site.nodes(net)[0].inputs[0], scale, zero)
    for node in site.nodes(net):
        node.replace_input_with(0, stored)
    write_weights(net, site, scale)


def write_static_images(net: Network, sites: Sequence[Site], statistics: Seen) -> None:
    """Residual sums and pools read the rounded image too, so that it is stored only in int8."""
    by_activation = {site.activation: site for site in sites if site.is_image}
    quantized = {layer for site in by_activation.values() for layer in site.layers}
    for group in image_groups(net, sites, statistics):
        seen = [
            statistics[name, True] for name in group if not _is_only_moved(net.values[name], group)
        ]
        signed = any(each.low.min() < 0 for each in seen)
        limit = max(each.limit(127 if signed else 255) for each in seen)
        scale, zero = _parameters(-limit if signed else 0, limit, is_image=True)
        for name in group:
            x = net.values[name]
            uses = [use for use in x.uses() if use.node in readers(x)]
            stored = rounded(net, x, scale, zero)
            for node, place in uses:
                results = {y.name for y in node.outputs}
                if node.op_type in CONVOLUTIONS:
                    reads_bytes = results <= quantized
                else:  # a part with a scale of its own may be far quieter
                    reads_bytes = node.op_type not in _PARTS or all(
                        y in group or (y, True) not in statistics for y in results
                    )
                if reads_bytes:
                    node.replace_input_with(place, stored)
            if name in by_activation:
                write_weights(net, by_activation[name], scale, statistics[name, True])
