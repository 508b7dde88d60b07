"""Recognizes LayerNorm and RMSNorm, written out as means, a square root and a division."""

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ..match import FLOAT_TYPES, either_order, scaled

NORMS = ("layer_norm", "rms_norm")


def _mean_of(node: Node) -> Node | None:
    """x, if the node is its mean along the last axis."""
    total, factor = scaled(node) or (node, 1.0)
    if total.op not in ("mean", "sum") or total.attrs["axes"] != (total.rank - 1,):
        return None
    count = total.inputs[0].shape[-1] if total.op == "sum" else 1
    return total.inputs[0] if isinstance(count, int) and abs(factor * count - 1) < 1e-6 else None


def _root_of(node: Node | None) -> Node | None:
    """x, if the node is its square."""
    if node and node.op == "power" and node.inputs[1].scalar == 2:
        return node.inputs[0]
    if node and node.op == "multiply" and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    return None


def _as_power(node: Node) -> tuple[Node, float]:
    """(x, n) such that the node is x to the power of n."""
    if node.op == "sqrt":
        inner, exponent = node.inputs[0], 0.5
    elif node.op == "power" and node.inputs[1].scalar in (0.5, -0.5, -1):
        inner, exponent = node.inputs[0], node.inputs[1].scalar
    elif node.op == "divide" and node.inputs[0].scalar == 1:
        inner, exponent = node.inputs[1], -1
    else:
        return node, 1
    x, earlier = _as_power(inner)
    return x, earlier * exponent


def _normalized(node: Node) -> tuple[Node, float] | None:
    """(x, epsilon) if the node is x / sqrt(mean(x * x) + epsilon)."""
    wanted = {"multiply": -0.5, "divide": 0.5}.get(node.op)
    for x, factor in either_order(node)[: 1 + (node.op == "multiply")] if wanted else ():
        total, exponent = _as_power(factor)
        if exponent != wanted or total.op != "add" or x.shape != node.shape:
            continue
        for variance, epsilon in either_order(total):
            if epsilon.scalar is not None and _root_of(_mean_of(variance)) is x:
                return x, epsilon.scalar
    return None


def _normalization(node: Node) -> Node | None:
    if node.dtype not in FLOAT_TYPES or not (found := _normalized(node)):
        return None
    x, epsilon = found
    one, zero = ops.const(1, x.dtype), ops.const(0, x.dtype)
    if x.op == "subtract" and _mean_of(x.inputs[1]) is x.inputs[0]:
        return ops.layer_norm(x.inputs[0], one, zero, epsilon)
    return ops.layer_norm(x, one, zero, epsilon, "rms_norm")


def find_layer_norm(graph: Graph) -> None:
    def affine(node: Node) -> Node | None:
        for norm, vector in either_order(node) if node.op in ("multiply", "add") else ():
            if norm.op not in NORMS or graph.only_user(norm) is not node:
                continue
            is_vector = vector.is_constant and np.prod(vector.value.shape[:-1]) == 1
            if is_vector and norm.shape == node.shape:
                x, gamma, beta = norm.inputs
                if node.op == "multiply":
                    gamma = ops.multiply(gamma, vector)
                beta = ops.elementwise(node.op, beta, vector)
                return ops.layer_norm(x, gamma, beta, norm.attrs["epsilon"], norm.op)
        return None

    graph.rewrite(_normalization, affine)
