"""Finding the constants that can take in a per-channel factor or offset, with the same result."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx

from .network import Network, attribute

_NORMS = ("LayerNormalization", "RMSNormalization")
_HEADS_FIRST = [0, 2, 1, 3]
_FURTHEST = 12  # nodes between a constant and the tensor that it changes


@dataclass(frozen=True)
class Fold:
    """Constants, each as (node, input, channel axis); and the tensors whose values then change."""

    constants: list[tuple[onnx.NodeProto, int, int]]
    changed: list[str] = field(default_factory=list)

    def apply(self, net: Network, operation: np.ufunc, vector: np.ndarray) -> None:
        for node, place, axis in self.constants:
            old = net.constants[node.input[place]]
            new = operation(np.moveaxis(old, axis, -1), vector.astype("float32"))
            name = node.input[place]
            node.input[place] = net.constant(np.moveaxis(new, -1, axis), f"{name}/smoothed")


def other_readers(net: Network, name: str, known: Collection[str]) -> list[onnx.NodeProto]:
    """Those that read its values, less the nodes whose outputs are `known`."""
    return [n for n in net.readers[name] if n.op_type != "Shape" and n.output[0] not in known]


def _is_private(net: Network, name: str) -> bool:
    return not net.is_output(name) and len(other_readers(net, name, ())) == 1


def _vector_at(net: Network, node: onnx.NodeProto, channels: int) -> int | None:
    """Which input is a constant with one value for each index of the last axis."""
    for place, name in enumerate(node.input):
        value = net.constants.get(name)
        if value is not None and value.shape[-1:] == (channels,) and value.size == channels:
            return place
    return None


def _values_behind(net: Network, context: str) -> list[str] | None:
    """From attention's result back to V, if heads are split and merged in the usual way."""
    path = [context]
    for op, place in (
        ("Reshape", 0),
        ("Transpose", 0),
        ("MatMul", 1),
        ("Transpose", 0),
        ("Reshape", 0),
    ):
        node = net.producer.get(path[-1])
        if not node or node.op_type != op or not _is_private(net, node.input[place]):
            return None
        if op == "Transpose" and attribute(node, "perm") != _HEADS_FIRST:
            return None
        if op == "MatMul" and node.input[0] in net.constants:
            return None
        path.append(node.input[place])
    return path


def scale_fold(
    net: Network, name: str, channels: int, is_image: bool, reach: int = _FURTHEST
) -> Fold | None:
    """How to multiply each channel of `name` by a positive factor."""
    node = net.producer.get(name)
    if not node or not reach or net.is_output(name):
        return None

    def through(source: str, *constants: tuple[onnx.NodeProto, int, int]) -> Fold | None:
        fold = _is_private(net, source) and scale_fold(net, source, channels, is_image, reach - 1)
        return Fold([*fold.constants, *constants], [*fold.changed, name]) if fold else None

    def own(axis: int) -> Fold | None:
        places = [place for place, each in enumerate(node.input) if place and each]
        values = [net.constants.get(node.input[place]) for place in places]
        if any(each is None or not each.ndim or each.shape[axis] != channels for each in values):
            return None
        return Fold([(node, place, axis) for place in places], [name])

    op = node.op_type
    if op in ("Relu", "LeakyRelu", "Identity", "Dropout") or (
        op == "Cast" and attribute(node, "to") == onnx.TensorProto.FLOAT
    ):
        return through(node.input[0])
    if is_image:
        return own(0) if op == "Conv" else None
    if op == "MatMul" or op in _NORMS:
        return own(-1)
    if op in ("Add", "Mul") and (place := _vector_at(net, node, channels)) is not None:
        vector = (node, place, -1)
        return Fold([vector], [name]) if op == "Mul" else through(node.input[1 - place], vector)
    if op == "Mul":  # a gate
        return through(node.input[0]) or through(node.input[1])
    if (path := _values_behind(net, name)) and (fold := through(path[-1])):
        return Fold(fold.constants, [*fold.changed, *path[1:-1]])
    return None


def _offset_fold(net: Network, name: str, channels: int) -> Fold | None:
    node = net.producer.get(name)
    if not node or net.is_output(name):
        return None
    if node.op_type == "Add" and (place := _vector_at(net, node, channels)) is not None:
        return Fold([(node, place, -1)], [name])
    beta = net.constants.get("".join(node.input[2:]))
    if node.op_type == "LayerNormalization" and beta is not None and beta.shape == (channels,):
        return Fold([(node, 2, -1)], [name])
    return None


def shift_folds(
    net: Network, name: str, channels: int, layers: Collection[str]
) -> tuple[Fold, list[Fold]] | None:
    """How to add an offset to `name`, and how its residual sums can take that away again."""
    undoing = []
    for node in other_readers(net, name, layers):
        other = next((each for each in node.input if each != name), name)
        fold = (
            node.op_type == "Add" and _is_private(net, other) and _offset_fold(net, other, channels)
        )
        if not fold:
            return None
        undoing.append(fold)
    own = _offset_fold(net, name, channels)
    return (own, undoing) if own else None


def bias_fold(net: Network, layer: str) -> Fold | None:
    """How to add an offset after a product."""
    if not _is_private(net, layer):
        return None
    (reader,) = other_readers(net, layer, ())
    columns = net.constants[net.producer[layer].input[1]].shape[1]
    place = _vector_at(net, reader, columns) if reader.op_type == "Add" else None
    return None if place is None else Fold([(reader, place, -1)], [layer])
