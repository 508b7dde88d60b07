"""Operators that only one kernel each computes, so that a problem says all there is about them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..problems import NonZero, Problem, RoiAlign, Scatter, Suppress, TopK
from ..support.dims import Shape
from .ir import Node

# Each takes the operands' shapes, the result's, the first operand's type, and the attributes.
_PROBLEMS: dict[str, Callable[..., Problem]] = {
    "top_k": lambda x, out, dtype, **how: TopK(x[0], x[1], out[1], dtype, **how),
    "nonzero": lambda flags, out, dtype: NonZero(flags[0]),
    "scatter": lambda x, targets, updates, out, dtype, reduction: Scatter(
        x[0], x[1], targets[0], dtype, reduction
    ),
    "suppress": lambda boxes, scores, thresholds, out, dtype, **how: Suppress(
        out[0], out[1], boxes[1], out[2], **how
    ),
    "roi_align": lambda x, regions, owners, out, dtype, **how: RoiAlign(
        x[0], x[1], x[2], x[3], out[0], out[1:3], **how
    ),
}
INDEXING = tuple(_PROBLEMS)
CHOICES = ("argmax", "top_k", "nonzero", "suppress")  # they give places, found by comparing values


def _problem(node: Node, operands: Sequence[Any], shape: Shape) -> Problem:
    shapes = (each.shape for each in operands)
    return _PROBLEMS[node.op](*shapes, shape, node.inputs[0].dtype, **node.attrs)


def problem_of(node: Node) -> Problem:
    """Its inputs are the node's, in order."""
    return _problem(node, node.inputs, node.shape)


def compute_indexing(node: Node, arrays: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    problem = _problem(node, arrays, shape)
    return problem.evaluate(dict(zip(problem.inputs, arrays, strict=True)))["out"]
