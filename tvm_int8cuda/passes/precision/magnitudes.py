"""Guesses from the weights how large each tensor is, so that only what suits fp16 is stored in it.

A guess can be too low, so kernels also report an overflow while they run: see overflow.cuh.
"""

import math
from collections.abc import Callable

import numpy as np

from ...graph.ir import Graph, Magnitude, Node, in_order
from ...problems.base import BYTES
from ...problems.elementwise import ELEMENTWISE
from ...support import dims

LARGEST_HALF = 65504
# Trained models have tokens that are some hundred times as large as the guess for their tensor.
_HEADROOM = 512
_SMALLEST = 2**-12  # below this, many of a tensor's values would be subnormal
_USUAL_BYTE = 32.0  # a usual quantized value's distance from the zero point
_UNIT = Magnitude(1, 1, 1)
_BOUNDED = ["softmax", "log"]  # the size of their results hardly depends on their operands'
_BOUNDED += [op for op, entry in ELEMENTWISE.items() if max(map(abs, entry.limits)) <= 1]


def _of_constant(value: np.ndarray) -> Magnitude:
    rows = value.reshape(-1, value.shape[-1]) if value.ndim > 1 and value.size else value.ravel()
    if not rows.size:
        return _UNIT
    usual = float(np.sqrt(np.square(rows[:: 1 + len(rows) // 1024], dtype="float64").mean()))
    return Magnitude(usual, usual, max(float(value.max()), -float(value.min())))


def _each(combine: Callable[..., float], *operands: Magnitude) -> Magnitude:
    return Magnitude(*map(combine, *operands))


def _times(a: Magnitude, b: Magnitude) -> Magnitude:
    return _each(lambda x, y: x * y if x and y else 0, a, b)


def _scaled(x: Magnitude, factor: float) -> Magnitude:
    return _times(x, Magnitude(factor, factor, factor))


def _centred(node: Node, zero: Node | None) -> Magnitude:
    if zero is None or not (node.is_constant and zero.is_constant):
        return magnitude(node)
    return _of_constant(node.value.astype("int16") - zero.value)


def _product(node: Node) -> Magnitude:
    zeros = node.inputs[2:] or (None, None)
    a, b = (_centred(x, zero) for x, zero in zip(node.inputs, zeros, strict=False))
    if node.op.endswith("conv"):
        depth = dims.product(node.inputs[1].shape[1:])
    else:
        depth = node.inputs[0].shape[-1]
    both, root = _times(a, b), math.sqrt(dims.largest(depth))
    is_average = "softmax" in (node.inputs[0].op, *(x.op for x in node.inputs[0].inputs))
    usual = both.usual * root
    return b if is_average else Magnitude(both.least * root, usual, max(usual, both.peak))


def _inverse(x: Magnitude) -> Magnitude:
    usual = 1 / x.usual if x.usual else 1.0
    return Magnitude(usual, usual, usual)


def _quotient(node: Node, a: Magnitude, b: Magnitude) -> Magnitude:
    """Dividing by a statistic of the same values normalizes them, however small they were."""
    result = _times(a, _inverse(b))
    return result if node.inputs[1].is_constant or b.least else result._replace(least=result.usual)


def _power(x: Magnitude, exponent: float | None) -> Magnitude:
    if exponent is None:
        return x
    with np.errstate(all="ignore"):
        raised = _each(lambda size: float(np.float64(size) ** abs(exponent)), x)
    return raised if exponent >= 0 else _inverse(raised)


def _guess(node: Node) -> Magnitude:
    op, x = node.op, [each.magnitude or _UNIT for each in node.inputs]
    if node.dtype in BYTES:
        return Magnitude(_USUAL_BYTE, _USUAL_BYTE, 4 * _USUAL_BYTE)
    if node.is_constant:
        return _of_constant(node.value)
    if op == "input" and "float" in node.dtype:
        return Magnitude(0, 1, 1)
    if op in ("tanh", "erf"):  # small values stay small
        return _each(lambda size: min(size, 1), x[0])
    if not x or op in (*_BOUNDED, "kernel", "output", "foreign") or node.dtype == "bool":
        return _UNIT
    if op in ("matmul", "int_matmul", "conv", "int_conv"):
        return _product(node)
    if op in ("add", "subtract"):
        return _each(math.hypot, *x)
    if op == "where":
        return _each(max, *x[1:])
    if op == "concat":
        return Magnitude(min(m.least for m in x), max(m.usual for m in x), max(m.peak for m in x))
    if op in ("maximum", "minimum"):  # a constant is a bound, which few values reach
        free = [m for m, each in zip(x, node.inputs, strict=True) if not each.is_constant]
        return _each(lambda *sizes: max(sizes), *free or x)
    if op in ("multiply", "dequantize"):
        return _times(x[0], x[1])
    if op == "divide":
        return _quotient(node, *x)
    if op in ("power", "sqrt"):
        return _power(x[0], 0.5 if op == "sqrt" else node.inputs[1].scalar)
    if op == "exp":
        return Magnitude(1, 1, math.exp(min(4 * x[0].usual, 99)))
    if op.endswith("_norm"):
        return _each(math.hypot, *x[1:])
    if op == "dynamic_params":
        return _scaled(x[0]._replace(peak=x[0].usual), 1 / _USUAL_BYTE)
    if op in ("max", "min"):
        return _scaled(x[0]._replace(peak=x[0].usual), 4)
    if op == "mean":
        return x[0]._replace(peak=x[0].usual)
    if op in ("sum", "sum_pool"):
        return _scaled(x[0], max(node.inputs[0].elements / (node.elements or 1), 1))
    return x[0]


def magnitude(node: Node) -> Magnitude:
    for each in in_order([node], skip=lambda known: known.magnitude is not None):
        each.magnitude = _guess(each)
    assert node.magnitude
    return node.magnitude


def guess_magnitudes(graph: Graph) -> None:
    """Before kernels hide the weights. A node hands its guess to whatever replaces it."""
    for node in graph.nodes():
        magnitude(node)


def fits_half(node: Node) -> bool:
    """Whether fp16 is likely to hold it. For a choice in which fp32 would cost a good kernel."""
    guess = magnitude(node)
    return guess.usual >= _SMALLEST / 16 and guess.peak * 8 <= LARGEST_HALF


def surely_fits_half(node: Node) -> bool:
    """With room for outliers, and however small the model's inputs are."""
    guess = magnitude(node)
    return guess.least >= _SMALLEST and guess.peak * _HEADROOM <= LARGEST_HALF
