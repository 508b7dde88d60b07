"""Reads what a graph does to Q·Kᵀ on its way to a softmax: scales, masks and quantization."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from ..graph import ops
from ..graph.ir import Graph, Node
from .match import FLOAT_TYPES, either_order, scaled, static_params

PRODUCTS = ("matmul", "int_matmul")
_ABSORBING = -1e30  # adding a score to this leaves it as it is, so adding equals filling


class UnfusableError(Exception):
    """It is attention, but in a form that the kernel does not compute."""


@dataclass(frozen=True)
class Rounding:
    """rint(clip(x * gain, low, high))."""

    gain: float
    low: int
    high: int

    def keeps(self, earlier: "Rounding") -> bool:
        """Whether it leaves every result of `earlier` as it is."""
        steps = np.arange(earlier.low, earlier.high + 1)
        return np.array_equal(np.rint(np.clip(steps * self.gain, self.low, self.high)), steps)


@dataclass(frozen=True)
class Scores:
    """masked_rounding(roundings(product) * scale + the sum of the masks) * masked_step."""

    product: Node
    roundings: tuple[Rounding, ...] = ()
    scale: float = 1.0
    masks: tuple[Node, ...] = ()
    masked_rounding: Rounding | None = None
    masked_step: float = 1.0

    @property
    def rounding_scalars(self) -> list[float]:
        """As the problem lists them."""
        last = (*astuple(self.masked_rounding), self.masked_step) if self.masked_rounding else ()
        return [*(x for rounding in self.roundings for x in astuple(rounding)), *last]

    def times(self, factor: float) -> "Scores":
        if self.masked_rounding:
            return replace(self, masked_step=self.masked_step * factor)
        masks = tuple(ops.multiply(mask, factor) for mask in self.masks)
        return replace(self, scale=self.scale * factor, masks=masks)

    def plus(self, mask: Node) -> "Scores":
        if self.masked_rounding:
            raise UnfusableError("the scores are quantized between two masks")
        return replace(self, masks=(*self.masks, ops.cast(mask, "float32")))

    def quantized(self, step: float, zero: int, dtype: str) -> "Scores":
        """And dequantized."""
        bounds = np.iinfo(dtype).min - zero, np.iinfo(dtype).max - zero
        if self.masked_rounding:
            raise UnfusableError("the masked scores are quantized twice")
        if self.masks:
            return replace(self, masked_rounding=Rounding(1 / step, *bounds), masked_step=step)
        rounding = Rounding(self.scale / step, *bounds)
        if self.roundings and rounding.keeps(self.roundings[-1]):
            return replace(self, scale=step)
        return replace(self, roundings=(*self.roundings, rounding), scale=step)


def _dequantized(graph: Graph, node: Node) -> Scores | None:
    stored = node.inputs[0]
    if stored.op != "quantize" or not (inner := find_scores(graph, stored.inputs[0])):
        return None
    params = static_params(stored)
    if not params or params != static_params(node) or graph.only_user(stored) is None:
        raise UnfusableError("its quantized scores have no single fixed scale, or are used again")
    return inner.quantized(*params, stored.dtype)


def find_scores(graph: Graph, node: Node) -> Scores | None:
    """None unless the node comes from a product, and nothing else reads a value on the way."""
    if graph.only_user(node) is None:
        return None
    if node.op in PRODUCTS:
        return Scores(node)
    if node.op == "cast" and node.dtype in FLOAT_TYPES:
        return find_scores(graph, node.inputs[0])
    if node.op == "dequantize":
        return _dequantized(graph, node)
    if (found := scaled(node)) and (inner := find_scores(graph, found[0])):
        return inner.times(found[1])
    options = either_order(node) if node.op == "add" else []
    for kept in (1, 2) if node.op == "where" else ():
        fill = node.inputs[3 - kept]
        if fill.scalar is not None and fill.scalar <= _ABSORBING:
            branches = (0.0, fill) if kept == 1 else (fill, 0.0)
            options.append((node.inputs[kept], ops.elementwise("where", node.inputs[0], *branches)))
    for scores, mask in options:
        if scores.shape == node.shape and (inner := find_scores(graph, scores)):
            return inner.plus(mask)
    return None
