"""Recognizes LayerNorm and RMSNorm, written out as means, a square root and a division."""

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.pattern import Op, rule
from ..match import FLOAT_TYPES, either_order, scaled

NORMS = ("layer_norm", "rms_norm")


def _mean_of(node: Node) -> Node | None:
    """x, if the node is its mean along the last axis."""
    total, factor = scaled(node) or (node, 1.0)
    if total.op not in ("mean", "sum") or total.attrs["axes"] != (total.rank - 1,):
        return None
    count = total.inputs[0].shape[-1] if total.op == "sum" else 1
    return total.inputs[0] if isinstance(count, int) and abs(factor * count - 1) < 1e-6 else None


@rule(Op("power", "x", 2), Op("multiply", "x", "x"))
def _root_of(node: Node, x: Node) -> Node:
    return x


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


@rule(Op(("multiply", "divide"), "x", "factor"))
def _normalization(node: Node, x: Node, factor: Node) -> Node | None:
    """If the node is x / sqrt(mean(x * x) + epsilon)."""
    total, exponent = _as_power(factor)
    divides = exponent == (0.5 if node.op == "divide" else -0.5)
    if not divides or total.op != "add" or node.dtype not in FLOAT_TYPES or x.shape != node.shape:
        return None
    for variance, epsilon in either_order(total):
        if epsilon.scalar is not None and (square := _mean_of(variance)) and _root_of(square) is x:
            one, zero = ops.const(1, x.dtype), ops.const(0, x.dtype)
            if x.op == "subtract" and _mean_of(x.inputs[1]) is x.inputs[0]:
                return ops.layer_norm(x.inputs[0], one, zero, epsilon.scalar)
            return ops.layer_norm(x, one, zero, epsilon.scalar, "rms_norm")
    return None


def find_layer_norm(graph: Graph) -> None:
    @rule(Op(("multiply", "add"), Op(NORMS, named="norm"), "vector"))
    def affine(node: Node, norm: Node, vector: Node) -> Node | None:
        is_vector = vector.is_constant and np.prod(vector.value.shape[:-1]) == 1
        if not is_vector or norm.shape != node.shape or graph.only_user(norm) is not node:
            return None
        x, gamma, beta = norm.inputs
        gamma = ops.multiply(gamma, vector) if node.op == "multiply" else gamma
        beta = ops.elementwise(node.op, beta, vector)
        return ops.layer_norm(x, gamma, beta, norm.attrs["epsilon"], norm.op)

    graph.rewrite(_normalization, affine)
