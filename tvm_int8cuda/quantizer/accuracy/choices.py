"""Lets an int8 model follow the float model's choices, such as which boxes to keep.

The least noise changes the order and the number of a detector's rows. With the same choices, each
row has its counterpart, and every layer's error shows.
"""

import copy
from collections.abc import Sequence

import onnx_ir as ir

from ...problems import Arrays
from ..network import Network
from ..running import Runner
from ..samples.layout import Sample

_CHOOSERS = ("TopK", "NonMaxSuppression", "NonZero")


def choices_of(net: Network) -> list[ir.Value]:
    """None if the model gives only indices, as then its choices are all there is to judge."""
    if not any(y.dtype is None or y.dtype.is_floating_point() for y in net.graph.outputs):
        return []
    places = (node.outputs[-1] for node in net.graph if node.op_type in _CHOOSERS)
    return [each for each in places if each.uses()]


def with_choices(net: Network, samples: Sequence[Sample]) -> tuple[list[Sample], list[Arrays]]:
    """The samples with the network's choices as further inputs, and its outputs for them."""
    names = [each.name for each in choices_of(net)]
    outputs, feeds = list(map(Runner(net, names), samples)), list(map(copy.copy, samples))
    for feed, found in zip(feeds, outputs, strict=True):
        feed.update({name: found[name] for name in names})
    return feeds, [{y.name: found[y.name] for y in net.graph.outputs} for found in outputs]


def taking_choices(net: Network) -> Network:
    """The network that takes the samples of `with_choices`."""
    if not choices_of(net):
        return net
    net = net.copy()
    for places in choices_of(net):
        node, given = places.producer(), net.replace(places)
        given.type, given.shape = ir.TensorType(ir.DataType.INT64), None
        net.graph.inputs.append(given)
        if node.op_type == "TopK":
            axis, values = node.attributes.get_int("axis", -1), net.replace(node.outputs[0])
            net.add("GatherElements", [node.inputs[0], given], given.name, values, axis=axis)
    net.clean_up()
    return net
