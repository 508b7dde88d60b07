"""Recognizes LayerNorm that an exporter wrote out as means, a square root and a division."""

import numpy as np

from ..graph import ops
from ..graph.ir import Graph, Node
from .match import FLOAT_TYPES, either_order


def _mean_of(node: Node) -> Node | None:
    """x, if the node is its mean along the last axis."""
    is_mean = node.op == "mean" and node.attrs["axes"] == (node.rank - 1,)
    return node.inputs[0] if is_mean else None


def _root_of(node: Node | None) -> Node | None:
    """x, if the node is its square."""
    if node and node.op == "power" and node.inputs[1].scalar == 2:
        return node.inputs[0]
    if node and node.op == "multiply" and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    return None


def _quotient(node: Node) -> tuple[Node, ...] | None:
    if node.op == "divide":
        return node.inputs
    for x, reciprocal in either_order(node) if node.op == "multiply" else ():
        if reciprocal.op == "divide" and reciprocal.inputs[0].scalar == 1:
            return x, reciprocal.inputs[1]
    return None


def _normalization(node: Node) -> Node | None:
    centred, deviation = _quotient(node) or (node, node)
    if centred.op != "subtract" or deviation.op != "sqrt" or deviation.inputs[0].op != "add":
        return None
    x, mean = centred.inputs
    if _mean_of(mean) is not x or x.dtype not in FLOAT_TYPES or x.shape != node.shape:
        return None
    for variance, epsilon in either_order(deviation.inputs[0]):
        if epsilon.scalar is not None and _root_of(_mean_of(variance)) is centred:
            return ops.layer_norm(x, ops.const(1, x.dtype), ops.const(0, x.dtype), epsilon.scalar)
    return None


def find_layer_norm(graph: Graph) -> None:
    def affine(node: Node) -> Node | None:
        for norm, vector in either_order(node) if node.op in ("multiply", "add") else ():
            if (
                norm.op != "layer_norm"
                or graph.only_user(norm) is not node
                or norm.shape != node.shape
            ):
                continue
            if vector.is_constant and np.prod(vector.value.shape[:-1]) == 1:
                x, gamma, beta = norm.inputs
                if node.op == "multiply":
                    gamma = ops.multiply(gamma, vector)
                beta = ops.elementwise(node.op, beta, vector)
                return ops.layer_norm(x, gamma, beta, norm.attrs["epsilon"])
        return None

    graph.rewrite(_normalization, affine)
