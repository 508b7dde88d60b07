"""Finding the constants that can absorb a per-channel factor or offset, with the same result."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from ..network import Network, array_of, bias_of, is_constant, readers

_MAX_DEPTH = 12  # nodes between a constant and the tensor that it changes
# From attention's result back to V: each operator, and the input to follow.
_PATH_TO_V = (("Reshape", 0), ("Transpose", 0), ("MatMul", 1), ("Transpose", 0), ("Reshape", 0))


@dataclass(frozen=True)
class Fold:
    constants: list[tuple[ir.Node, int, int]]  # a node, its input, and that input's channel axis
    changed: list[ir.Value]  # the tensors whose values change with them

    def apply(self, net: Network, operation: np.ufunc, vector: np.ndarray) -> None:
        operand = vector.astype("float32")

        def changed(array: np.ndarray, axis: int) -> np.ndarray:
            return np.moveaxis(operation(np.moveaxis(array, axis, -1), operand), -1, axis)

        for node, place, axis in self.constants:
            new = net.derived(node.inputs[place], partial(changed, axis=axis), "smoothed")
            node.replace_input_with(place, new)


def _has_one_reader(value: ir.Value) -> bool:
    return not value.is_graph_output() and len(readers(value)) == 1


def _vector_at(node: ir.Node, channels: int) -> int | None:
    """Which input is a constant with one value for each index of the last axis."""
    for place, array in enumerate(map(array_of, node.inputs)):
        if array is not None and array.shape[-1:] == (channels,) and array.size == channels:
            return place
    return None


def _path_to_v(context: ir.Value) -> list[ir.Value] | None:
    """The tensors from attention's result back to V, if heads are split and merged as usual."""
    path = [context]
    for op, place in _PATH_TO_V:
        node = path[-1].producer()
        if not node or node.op_type != op or not _has_one_reader(node.inputs[place]):
            return None
        if op == "Transpose" and tuple(node.attributes.get_ints("perm", ())) != (0, 2, 1, 3):
            return None
        if op == "MatMul" and is_constant(node.inputs[0]):
            return None
        path.append(node.inputs[place])
    return path


def scale_fold(x: ir.Value, channels: int, is_image: bool, depth: int = _MAX_DEPTH) -> Fold | None:
    """How to multiply each channel of `x` by a positive factor."""
    node = x.producer()
    if not node or not depth or x.is_graph_output():
        return None

    def through(source: ir.Value, *constants: tuple[ir.Node, int, int]) -> Fold | None:
        fold = _has_one_reader(source) and scale_fold(source, channels, is_image, depth - 1)
        return Fold([*fold.constants, *constants], [*fold.changed, x]) if fold else None

    def into_weights(axis: int) -> Fold | None:
        arrays = {place: array_of(each) for place, each in enumerate(node.inputs) if place and each}
        if any(a is None or not a.ndim or a.shape[axis] != channels for a in arrays.values()):
            return None
        return Fold([(node, place, axis) for place in arrays], [x])

    op = node.op_type
    is_float_cast = op == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT
    if is_float_cast or op in ("Relu", "LeakyRelu", "Identity", "Dropout"):
        return through(node.inputs[0])
    if is_image:
        return into_weights(0) if op == "Conv" else None
    if op in ("MatMul", "LayerNormalization", "RMSNormalization"):
        return into_weights(-1)
    if op in ("Add", "Mul") and (place := _vector_at(node, channels)) is not None:
        vector = (node, place, -1)
        return Fold([vector], [x]) if op == "Mul" else through(node.inputs[1 - place], vector)
    if op == "Mul":  # a gate
        return through(node.inputs[0]) or through(node.inputs[1])
    if (path := _path_to_v(x)) and (fold := through(path[-1])):
        return Fold(fold.constants, [*fold.changed, *path[1:-1]])
    return None


def _offset_fold(x: ir.Value, channels: int) -> Fold | None:
    node = x.producer()
    if not node or x.is_graph_output():
        return None
    if node.op_type == "Add" and (place := _vector_at(node, channels)) is not None:
        return Fold([(node, place, -1)], [x])
    if node.op_type == "LayerNormalization" and np.shape(array_of(bias_of(node))) == (channels,):
        return Fold([(node, 2, -1)], [x])
    return None


def shift_folds(x: ir.Value, channels: int, layers: Collection[str]) -> list[Fold] | None:
    """How to add an offset to `x`; then how each of its residual sums can take that away."""
    residuals = []
    for node in readers(x, but=layers):
        other = next((each for each in node.inputs if each is not x), x)
        fold = node.op_type == "Add" and _has_one_reader(other) and _offset_fold(other, channels)
        if not fold:
            return None
        residuals.append(fold)
    own = _offset_fold(x, channels)
    return [own, *residuals] if own else None


def bias_fold(product: ir.Node) -> Fold | None:
    """How to add an offset after a product."""
    if not _has_one_reader(y := product.outputs[0]):
        return None
    (reader,), columns = readers(y), array_of(product.inputs[1]).shape[1]
    place = _vector_at(reader, columns) if reader.op_type == "Add" else None
    return None if place is None else Fold([(reader, place, -1)], [y])
