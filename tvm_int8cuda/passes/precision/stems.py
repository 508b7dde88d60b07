"""Which operators may read an unbounded tensor in fp16: those of a convolutional stem.

Rounding changes a value by a small share of itself. That shows only where a large offset is
taken off again, so the operators here are those that, by their weights, pass an offset on.
"""

import numpy as np

from ...graph.ir import Node
from .forms import MOVES, NORMS
from .magnitudes import magnitude

_MOST_CANCELLED = 16  # how many times smaller an offset may come out than other signals
_KEEPING = (*MOVES, "cast", "pad", "concat", "quantize")
_LAYERS = ("relu", "gelu", "gelu_tanh", "sigmoid", "tanh", "maximum", "minimum", "where", "less")
_POOLS = ("max_pool", "sum_pool", "mean")


def _responses(conv: Node) -> np.ndarray:
    """[filters, channels of a group]: what an offset of 1 in a channel adds to each filter."""
    return conv.inputs[1].value.sum((1, 2), "float64")


def _passes_offsets(conv: Node) -> bool:
    x, w = conv.inputs
    if not w.is_constant:
        return False
    responses, energies = _responses(conv), np.square(w.value, dtype="float64").sum((0, 1, 2))
    if len(responses) > 1 and conv.attrs["groups"] == 1:  # a norm takes off what all filters share
        responses = responses - responses.mean(0)
    passed, least = np.square(responses).sum(0), energies / _MOST_CANCELLED**2
    each_passes = magnitude(x).filtered or (passed >= least).all()
    return bool(each_passes and np.square(responses.sum(1)).sum() >= least.sum())


def _passes_everything(matrices: Node) -> bool:
    """Such as the rotations that change a residual stream's basis."""
    rows, columns = matrices.shape[-2:]
    if not matrices.is_constant or rows != columns or not np.isfinite(matrices.value).all():
        return False
    gains = np.linalg.svd(matrices.value.astype("float32"), compute_uv=False)
    return bool(gains.min() * _MOST_CANCELLED >= gains.max())


def _undoes_offsets(x: Node, bias: Node) -> bool:
    """Whether the bias is what the convolution before it gives for some flat image."""
    gains = np.ones(1)
    while x.op in (*MOVES, "multiply"):
        factors = [each.value.ravel() for each in x.inputs if each.is_constant]
        gains = gains * factors[0] if factors and factors[0].size in (1, bias.size) else gains
        x = min(x.inputs, key=lambda each: each.is_constant)
    if x.op != "conv" or not x.inputs[1].is_constant or x.shape[-1] != bias.size:
        return False
    responses, values = _responses(x) * gains[:, None], bias.value.ravel().astype("float64")
    if responses.shape[1] * 2 > len(values):  # such filters could give any bias
        responses = responses.sum(1, keepdims=True)
    if not (np.isfinite(responses).all() and np.isfinite(values).all()):
        return True
    rest = values - responses @ np.linalg.lstsq(responses, values)[0]
    return bool(np.linalg.norm(rest) * _MOST_CANCELLED < np.linalg.norm(values))


def keeps_offsets(node: Node, x: Node) -> bool:
    """Whether an offset in its unbounded operand x is sure to go on into its result."""
    others = [each for each in node.inputs if each is not x]
    if node.op == "conv":
        return x is node.inputs[0] and _passes_offsets(node)
    if node.op in _KEEPING:
        return True
    if not magnitude(x).filtered:
        return False
    if node.op in ("add", "subtract") and others and others[0].is_constant:
        return not _undoes_offsets(x, others[0])
    if node.op == "add":  # a residual
        alike = all(magnitude(y).filtered or not magnitude(y).unbounded for y in others)
        return alike and all(y.size == node.size for y in node.inputs if magnitude(y).unbounded)
    if node.op == "matmul":
        return _passes_everything(node.inputs[1])
    if node.op == "divide":
        return node.inputs[1].is_constant
    return node.op in ("multiply", *_LAYERS, *_POOLS, *NORMS)
