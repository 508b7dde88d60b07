"""Operators that only one kernel each computes, so that a problem says all there is about them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..problems import NonZero, Problem, RoiAlign, SampleGrid, Scatter, Suppress, TopK
from ..support.dims import Dim, Polynomial, Shape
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
    "sample_grid": lambda x, grid, out, dtype, **how: SampleGrid(
        x[0], x[1], x[2], x[3], out[3], **how
    ),
    "roi_align": lambda x, regions, owners, out, dtype, **how: RoiAlign(
        x[0], x[1], x[2], x[3], out[0], out[1:3], **how
    ),
}
INDEXING = tuple(_PROBLEMS)
CHOICES = ("argmax", "top_k", "nonzero", "suppress")  # they give places, found by comparing values


def _problem(node: Node, shapes: Sequence[Shape], attrs: Mapping[str, Any]) -> Problem:
    return _PROBLEMS[node.op](*shapes, node.inputs[0].dtype, **attrs)


def problem_of(node: Node) -> Problem:
    """Its inputs are the node's, in order."""
    return _problem(node, [each.shape for each in (*node.inputs, node)], node.attrs)


def compute_indexing(
    node: Node, arrays: Sequence[np.ndarray], size: Callable[[Dim], int]
) -> np.ndarray:
    shapes = [tuple(map(size, each.shape)) for each in (*node.inputs, node)]
    attrs = {k: size(v) if isinstance(v, Polynomial) else v for k, v in node.attrs.items()}
    problem = _problem(node, shapes, attrs)
    return problem.evaluate(dict(zip(problem.inputs, arrays, strict=True)))["out"]
