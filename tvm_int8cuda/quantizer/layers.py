"""Finding what can be quantized: products and convolutions with constant weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..support.errors import Int8CudaError
from .network import Network, array_of, bias_of, is_constant, producer_op, with_subgraphs

CONVOLUTIONS = ("Conv", "ConvTranspose")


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


def label_of(node: ir.Node) -> str:
    return node.name or node.outputs[0].name


def _gemm_as_matmul(net: Network, node: ir.Node) -> None:
    weights, stem, output = array_of(node.inputs[1]), label_of(node), node.outputs[0]
    weights = weights.T if node.attributes.get_int("transB") else weights
    alpha, beta = (np.float32(node.attributes.get_float(name, 1)) for name in ("alpha", "beta"))
    weights = weights if alpha == 1 else alpha * weights
    node.replace_input_with(1, net.constant(weights, node.inputs[1].name))
    if bias := bias_of(node):
        bias = bias if beta == 1 else net.add("Mul", [bias, beta], stem)
        net.add("Add", [output, bias], stem, net.replace(output))
    node.op_type = "MatMul"
    node.resize_inputs(2)
    node.attributes.clear()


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
    if node.op_type not in ("MatMul", "Gemm", *CONVOLUTIONS) or node.domain:
        return False
    weights = array_of(node.inputs[1])
    if weights is None or weights.dtype != "float32" or not weights.size:
        return False
    if node.op_type == "ConvTranspose":
        return node.attributes.get_int("group", 1) == 1
    return node.op_type == "Conv" or (weights.ndim == 2 and not node.attributes.get_int("transA"))


def find_sites(net: Network) -> list[Site]:
    """In the model's order. First rewrites Gemm as MatMul, and folds batch norms."""
    for node in reversed(net.graph):
        if node.op_type == "BatchNormalization" and producer_op(node.inputs[0]) == "Conv":
            _fold_batch_norm(net, node)
    for node in net.graph:
        if node.op_type == "Gemm" and _has_weights(node):
            _gemm_as_matmul(net, node)
    net.clean_up()

    varying = set(net.graph.inputs)
    found: dict[tuple[str, bool], list[ir.Node]] = {}
    for node in net.graph:
        inputs = (value for each in with_subgraphs(node) for value in each.inputs)
        if node.op_type in ("Shape", "Size") or varying.isdisjoint(inputs):
            continue
        varying.update(node.outputs)
        # A layer after a softmax computes a weighted mean, such as a box's edge. Int8 is too coarse.
        if _has_weights(node) and producer_op(node.inputs[0]) != "Softmax":
            x, weights = node.inputs[:2]
            if not np.isfinite(array_of(weights)).all():
                raise Int8CudaError(
                    f"the weights {weights.name!r} hold NaN or infinity. Export the model again."
                )
            found.setdefault((x.name, node.op_type in CONVOLUTIONS), []).append(node)
    return [
        Site(x, tuple(n.outputs[0].name for n in nodes), ", ".join(map(label_of, nodes)), is_image)
        for (x, is_image), nodes in found.items()
    ]


def quantized_weights(
    weights: np.ndarray, axis: int, least_scale: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 values, and a scale for each index of `axis`."""
    others = tuple(i for i in range(weights.ndim) if i != axis)
    scales = np.maximum(np.abs(weights).max(others) / 127, least_scale).astype("float32")
    scales[scales < np.finfo("float32").tiny] = 1
    values = np.rint(weights / np.expand_dims(scales, others))
    return np.ascontiguousarray(values, "int8"), scales
