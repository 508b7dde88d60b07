"""Finding what can be quantized: products and convolutions with constant weights."""

from dataclasses import dataclass

import numpy as np
import onnx

from ..support.errors import Int8CudaError
from .network import Network, attribute, reads

CONVOLUTIONS = ("Conv", "ConvTranspose")


@dataclass(frozen=True)
class Site:
    """An activation, and the layers that read it. They share one quantizer.

    Layers are named by their outputs, which stay the same in every copy of a network.
    """

    activation: str
    layers: tuple[str, ...]
    label: str
    is_image: bool

    @property
    def key(self) -> tuple[str, bool]:
        """Of its statistics."""
        return self.activation, self.is_image


def _gemm_as_matmul(net: Network, node: onnx.NodeProto) -> None:
    weights, stem = net.constants[node.input[1]], node.name or node.output[0]
    weights = weights.T if attribute(node, "transB", 0) else weights
    alpha, beta = (np.float32(attribute(node, name, 1)) for name in ("alpha", "beta"))
    node.input[1] = net.constant(weights if alpha == 1 else alpha * weights, node.input[1])
    if bias := "".join(node.input[2:]):
        if beta != 1:
            bias = net.add("Mul", [bias, beta], stem)
        output = node.output[0]
        net.add("Add", [net.detach(output), bias], stem, output)
    node.op_type = "MatMul"
    del node.input[2:], node.attribute[:]


def _fold_batch_norm(net: Network, norm: onnx.NodeProto) -> None:
    conv = net.producer.get(norm.input[0])
    if not conv or conv.op_type != "Conv" or len(net.readers[conv.output[0]]) > 1:
        return
    names = [*norm.input[1:], *filter(None, conv.input[1:])]
    if net.is_output(conv.output[0]) or any(name not in net.constants for name in names):
        return
    gain, shift, mean, variance, weights, *bias = (net.constants[name] for name in names)
    gain = gain / np.sqrt(variance + np.float32(attribute(norm, "epsilon", 1e-5)))
    folded = (weights.T * gain).T, (sum(bias) - mean) * gain + shift
    conv.input[1:] = [net.constant(each, conv.input[1]) for each in folded]
    conv.output[0], norm.output[0] = norm.output[0], conv.output[0]


def _has_weights(net: Network, node: onnx.NodeProto) -> bool:
    if node.op_type not in ("MatMul", "Gemm", *CONVOLUTIONS) or node.domain not in ("", "ai.onnx"):
        return False
    weights = net.constants.get(node.input[1])
    if weights is None or weights.dtype != "float32" or not weights.size:
        return False
    if node.op_type == "ConvTranspose":
        return attribute(node, "group", 1) == 1
    return node.op_type == "Conv" or (weights.ndim == 2 and not attribute(node, "transA", 0))


def find_sites(net: Network) -> list[Site]:
    """In the model's order. First rewrites Gemm as MatMul, and folds batch norms."""
    for node in list(net.nodes):
        if node.op_type == "Gemm" and _has_weights(net, node):
            _gemm_as_matmul(net, node)
        elif node.op_type == "BatchNormalization":
            _fold_batch_norm(net, node)
    net.tidy()

    varying = {value.name for value in net.inputs}
    found: dict[tuple[str, bool], list[onnx.NodeProto]] = {}
    for node in net.nodes:
        if node.op_type in ("Shape", "Size") or varying.isdisjoint(reads(node)):
            continue
        varying.update(node.output)
        # Weights on probabilities make an expectation, such as a box's edge, which needs its digits.
        if _has_weights(net, node) and net.op_behind(node.input[0]) != "Softmax":
            if not np.isfinite(net.constants[node.input[1]]).all():
                raise Int8CudaError(
                    f"the weights {node.input[1]!r} hold NaN or infinity. Export the model again."
                )
            found.setdefault((node.input[0], node.op_type in CONVOLUTIONS), []).append(node)
    return [
        Site(
            activation,
            tuple(node.output[0] for node in nodes),
            ", ".join(node.name or node.output[0] for node in nodes),
            is_image,
        )
        for (activation, is_image), nodes in found.items()
    ]


def quantized_weights(
    weights: np.ndarray, axis: int, least_scale: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric bytes, and a scale for each index of `axis`."""
    others = tuple(i for i in range(weights.ndim) if i != axis)
    scales = np.maximum(np.abs(weights).max(others) / 127, least_scale).astype("float32")
    scales[scales < np.finfo("float32").tiny] = 1
    values = np.rint(weights / np.expand_dims(scales, others))
    return np.ascontiguousarray(values, "int8"), scales
