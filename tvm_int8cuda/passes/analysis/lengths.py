"""Bounds on the Euclidean lengths of a tensor's vectors, from norms, quantizers and weights.

Through a product they are far tighter than intervals. They hold for values other than NaN, and
apart from the rounding of floats.
"""

import functools
import math

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ...graph.kernels import base
from ...problems.elementwise import Interval
from ...support import dims
from ..match import peel_views
from .intervals import Digit, Digits, Intervals, source_axis

_PRODUCTS = ("matmul", "int_matmul")
_DEEPEST = 48  # operators


def _factors(node: Node) -> list[Node]:
    node = base(node) if node.size == 1 else node
    if node.op == "multiply":
        return [factor for x in node.inputs for factor in _factors(x)]
    return _factors(node.inputs[0]) if node.op == "cast" and "float" in node.dtype else [node]


def _spectral_norm(matrix: np.ndarray) -> float:
    if not np.isfinite(matrix).all():
        return math.inf
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    return math.sqrt(max(np.linalg.eigvalsh(gram)[-1], 0))


def _times(*bounds: float) -> float:
    return math.prod(bounds) if all(bounds) else 0


class Lengths(Intervals):
    """Its intervals reach through norms and products too."""

    def __init__(self) -> None:
        super().__init__()
        self._lengths: dict[tuple[Node, int], float] = {}
        self._layer = functools.cache(self._of_layer)
        self._steps = 0

    def length(self, node: Node, axis: int = -1) -> float:
        """Of any vector along that axis."""
        key = node, axis % node.rank
        if key not in self._lengths:
            self._steps += 1
            found = self._length(*key) if self._steps < _DEEPEST else math.inf
            by_peak = self.peak(node) * math.sqrt(dims.largest(node.shape[axis]))
            self._steps -= 1
            self._lengths[key] = min(found, by_peak)
        return self._lengths[key]

    def _centred(self, x: Node, zero: Node | None, axis: int) -> float:
        if zero is None:
            return self.length(x, axis)
        return self.peak(ops.centred(x, zero)) * math.sqrt(dims.largest(x.shape[axis]))

    def _derived(self, node: Node, digits: Digits) -> Interval | None:
        peak = self._layer(node)
        if node.op.endswith("_norm"):
            peak = self._of_norm(node)
        elif node.op == "softmax":
            return 0, 1
        elif node.op == "dynamic_params":  # a scale and a zero point
            return 0, max(self.peak(node.inputs[0]), 255)
        elif node.op in _PRODUCTS:
            zeros = node.inputs[2:] or (None, None)
            peak = min(peak, _times(*map(self._centred, node.inputs, zeros, (-1, -2))))
        return (-peak, peak) if peak < math.inf else super()._derived(node, digits)

    def _of_norm(self, node: Node) -> float:
        x, gamma, beta = node.inputs
        gain = math.sqrt(dims.largest(x.shape[-1])) if node.attrs["epsilon"] >= 0 else math.inf
        return _times(gain, self.peak(gamma)) + self.length(beta)

    def _rounded(self, quantize: Node, a: Node) -> float:
        """Of the rows of `a`, which are that node's values, as the floats that they stand for."""
        x, scale, _ = quantize.inputs
        source = base(scale).inputs[0] if base(scale).op == "slice" else scale
        ranged = peel_views(source.inputs[0])[0] if source.op == "dynamic_params" else None
        step = self.peak(x) / 127 if ranged is peel_views(x)[0] else self.peak(scale)
        error = step / 2 * math.sqrt(dims.largest(a.shape[-1]))
        return self.length(ops.reshape(x, a.shape)) + error

    def _of_layer(self, node: Node) -> float:
        """Of the rows of a product with constant weights, with all the scales that follow it."""
        factors = _factors(node)
        product = next((x for x in factors if x.op in _PRODUCTS and x.shape == node.shape), None)
        if not product or product.inputs[1].rank != 2:
            return math.inf
        a, b, *zeros = product.inputs
        factors.remove(product)
        columns = [x for x in factors if x.is_constant and x.size in (1, *x.shape[-1:])]
        others = [x for x in factors if x not in columns]
        if not all(x.is_constant for x in (b, *zeros[1:])):
            return math.inf
        rows = self._centred(a, zeros[0] if zeros else None, -1)
        rows = _times(rows, *map(self.peak, others))
        if zeros and (quantize := base(a)).op == "quantize":
            scale, zero = quantize.inputs[1:]
            is_centred = base(zero) is base(zeros[0]) or zero.scalar == zeros[0].scalar is not None
            is_by_row = scale.size == 1 or (quantize is a and scale.shape[-1] == 1)
            numbers = [x.scalar for x in _factors(scale) if x.scalar]
            is_undone = others == [x for x in _factors(scale) if not x.scalar]
            if is_centred and is_by_row and is_undone:
                rows = min(rows, self._rounded(quantize, a) / abs(math.prod(numbers)))
        if rows == math.inf:
            return rows
        weights = b.value.astype("float64") - (zeros[1].value if zeros else 0)
        scaled = math.prod((x.value.ravel() for x in columns), start=weights)
        return _times(rows, _spectral_norm(scaled.reshape(weights.shape)))

    def _length(self, node: Node, axis: int) -> float:
        is_last, extent = axis == node.rank - 1, node.shape[axis]

        def of(x: Node) -> float:
            if (found := source_axis(node, x, axis)) is not None:
                return self.length(x, found)
            return self.peak(x) * math.sqrt(dims.largest(extent))

        if node.is_constant:
            return float(np.linalg.norm(node.value.astype("float64"), axis=axis).max(initial=0))
        if is_last and node.op.endswith("_norm"):
            return self._of_norm(node)
        if is_last and self._layer(node) < math.inf:
            return self._layer(node)
        x = node.inputs[0] if node.inputs else node
        if node.op == "reshape" and x.rank:
            if found := Digit("", extent, dims.product(node.shape[axis + 1 :])).within(x.shape):
                return self.length(x, found[0])
            count = dims.divide(extent, x.shape[-1]) if is_last else None
            if count and x.op == "matmul" and x.inputs[0].shape == x.shape:
                blocks, matrix = x.inputs  # each block of a row times one matrix, as in a rotation
                if matrix.is_constant and matrix.rank == 2:
                    before = self.length(ops.reshape(blocks, node.shape))
                    return _times(before, _spectral_norm(matrix.value.astype("float64")))
            return self.length(x) * math.sqrt(dims.largest(count)) if count else math.inf
        if node.op == "slice":
            return self.length(x, axis)
        if node.op == "concat":
            parts = [self.length(each, axis) for each in node.inputs]
            return math.hypot(*parts) if axis == node.attrs["axis"] else max(parts)
        if node.op in ("transpose", "broadcast", "take"):
            return of(x)
        if node.op == "dequantize" and x.op == "quantize" and x.inputs[1:] == node.inputs[1:]:
            return self._rounded(x, x) if is_last else math.inf
        if "float" not in node.dtype:
            return math.inf
        if node.op in ("add", "subtract", "negative", "cast", "relu", "gelu", "gelu_tanh"):
            return sum(map(of, node.inputs))
        if node.op == "multiply":
            return min(_times(of(a), self.peak(b)) for a, b in (node.inputs, node.inputs[::-1]))
        if node.op == "divide" and node.inputs[1].scalar:
            return of(x) / abs(node.inputs[1].scalar)
        return math.inf
