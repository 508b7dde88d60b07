"""Finding what can be quantized: products and convolutions with constant weights."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..support.errors import Int8CudaError
from .network import Network, array_of, is_constant, label_of, producer_op, with_subgraphs
from .unfusing import unfuse

CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = re.compile(
    "MatMul|Gemm|Conv|Einsum|LSTM|GRU|RNN|MoE|^(Packed|Decoder|Longformer)?Attention"
)


@dataclass(frozen=True)
class Site:
    """Where one quantizer goes: an activation, and the layers that read it.

    It holds names, which are the same in every copy of a network. A layer's is that of its output.
    """

    activation: str
    layers: tuple[str, ...]
    label: str
    is_image: bool
    shares_weights: bool = False  # with another site, so they must not be changed for this one
    in_branch: bool = False  # of an If, which the samples may never take

    @property
    def key(self) -> tuple[str, bool]:
        """The key of its statistics."""
        return self.activation, self.is_image

    def nodes(self, net: Network) -> list[ir.Node]:
        return [net.values[layer].producer() for layer in self.layers]


def _fold_batch_norm(net: Network, norm: ir.Node) -> None:
    conv = (x := norm.inputs[0]).producer()
    constants = [*norm.inputs[1:], *filter(None, conv.inputs[1:])]
    if len(x.uses()) > 1 or x.is_graph_output() or not all(map(is_constant, constants)):
        return
    gain, shift, mean, variance, weights, *bias = map(array_of, constants)
    gain = gain / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
    stem = conv.inputs[1].name
    conv.resize_inputs(3)
    conv.replace_input_with(1, net.constant((weights.T * gain).T, stem))
    conv.replace_input_with(2, net.constant((sum(bias) - mean) * gain + shift, stem))
    net.replace(norm.outputs[0], x)


def _has_weights(node: ir.Node) -> bool:
    if node.op_type not in ("MatMul", *CONVOLUTIONS) or node.domain:
        return False
    weights = node.inputs[1].const_value
    if weights is None or weights.dtype != ir.DataType.FLOAT or not weights.size:
        return False
    if node.op_type == "ConvTranspose":
        return node.attributes.get_int("group", 1) == 1
    return node.op_type == "Conv" or len(weights.shape) == 2


def _varying_nodes(net: Network) -> list[ir.Node]:
    """Those that depend on the inputs' values. The compiler computes the others once."""
    varying, found = set(net.graph.inputs), []
    for node in net.nodes():
        inputs = (value for each in with_subgraphs(node) for value in each.inputs)
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(inputs):
            varying.update(node.outputs)
            found.append(node)
    return found


def _is_excluded(node: ir.Node, exclude: re.Pattern[str] | None) -> bool:
    names = label_of(node), node.outputs[0].name, node.inputs[1].name
    return exclude is not None and any(map(exclude.search, names))


def _fingerprint(weights: ir.Value) -> bytes:
    """The same for equal weights, whatever their names."""
    array = array_of(weights)
    if not np.isfinite(array).all():
        raise Int8CudaError(
            f"the weights {weights.name!r} hold NaN or infinity. Export the model again."
        )
    return hashlib.sha256(
        repr(array.shape).encode() + array[:: len(array) // 16 + 1].tobytes()
    ).digest()


def find_sites(net: Network, exclude: re.Pattern[str] | None = None) -> list[Site]:
    """In the model's order. First makes each product a MatMul or a Conv, and folds batch norms."""
    unfuse(net)
    for node in reversed(list(net.nodes())):
        if node.op_type == "BatchNormalization" and producer_op(node.inputs[0]) == "Conv":
            _fold_batch_norm(net, node)
    net.clean_up()

    layers = list(filter(_has_weights, _varying_nodes(net)))
    if exclude and layers and not any(_is_excluded(node, exclude) for node in layers):
        raise Int8CudaError(
            f"--exclude {exclude.pattern!r} matches no layer. "
            f"Their names are like {label_of(layers[0])!r} and {label_of(layers[-1])!r}."
        )
    found: dict[tuple[str, bool], list[ir.Node]] = {}
    for node in layers:
        # A layer after a softmax computes a weighted mean, such as a box's edge. Int8 is too coarse.
        if producer_op(node.inputs[0]) != "Softmax" and not _is_excluded(node, exclude):
            found.setdefault((node.inputs[0].name, node.op_type in CONVOLUTIONS), []).append(node)
    weights = {key: {_fingerprint(n.inputs[1]) for n in nodes} for key, nodes in found.items()}
    uses = Counter(each for own in weights.values() for each in own)
    return [
        Site(
            x,
            tuple(node.outputs[0].name for node in nodes),
            ", ".join(map(label_of, nodes)),
            is_image,
            shares_weights=any(uses[each] > 1 for each in weights[x, is_image]),
            in_branch=any(node.graph is not net.graph for node in nodes),
        )
        for (x, is_image), nodes in found.items()
    ]


def left_in_float(
    net: Network, sites: Sequence[Site], exclude: re.Pattern[str] | None
) -> dict[str, str]:
    """The layers with weights that are in no site, and why."""
    taken, found = {layer for site in sites for layer in site.layers}, {}
    varying, outside_loops = set(_varying_nodes(net)), set(net.nodes())
    for node in net.graph.all_nodes():
        tensors = [
            value.const_value for value in node.inputs if value and value.const_value is not None
        ]
        has_matrix = any(len(x.shape) > 1 and x.dtype.is_floating_point() for x in tensors)
        if not (has_matrix and _PRODUCTS.search(node.op_type)) or node.outputs[0].name in taken:
            continue
        if node not in outside_loops:
            found[label_of(node)] = "inside a loop"
        elif node not in varying:
            found[label_of(node)] = "computed once, from constants"
        elif not _has_weights(node):
            found[label_of(node)] = f"there is no int8 form of this {node.op_type}"
        else:
            found[label_of(node)] = "excluded" if _is_excluded(node, exclude) else "after a softmax"
    return found


def quantized_weights(
    weights: np.ndarray, axis: int, least_scale: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 values, and a scale for each index of `axis`."""
    others = tuple(i for i in range(weights.ndim) if i != axis)
    scales = np.maximum(np.abs(weights).max(others) / 127, least_scale).astype("float32")
    scales[scales < np.finfo("float32").tiny] = 1
    values = np.rint(weights / np.expand_dims(scales, others))
    return np.ascontiguousarray(values, "int8"), scales
