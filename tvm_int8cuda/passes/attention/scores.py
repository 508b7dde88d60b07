"""Reads what a graph does to Q·Kᵀ on its way to a softmax: scales, masks and quantization."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...graph.pattern import Op, rule
from ...support.dims import Shape
from ..analysis.lengths import Lengths
from ..match import (
    either_order,
    is_same_matrix,
    params_source,
    peel_views,
    scaled,
    shrink,
    static_params,
)

PRODUCTS = ("matmul", "int_matmul")
ABSORBING = -1e30  # adding a score to this leaves it as it is, so adding equals filling
_HIDING = -1e4  # a fill above this is not taken for a mask
_LONGEST_WAY = 24  # operators from the product to the softmax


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
        levels = np.arange(earlier.low, earlier.high + 1)
        return np.array_equal(np.rint(np.clip(levels * self.gain, self.low, self.high)), levels)


@dataclass(frozen=True)
class Added:
    frame: Shape  # of the scores at that point
    mask: Node
    before: "Scores | None" = None  # what it is added to

    def times(self, factor: float) -> "Added":
        before = self.before and self.before.times(factor)
        return replace(self, mask=ops.multiply(shrink(self.mask), factor), before=before)


@dataclass(frozen=True)
class Filled:
    frame: Shape
    condition: Node
    where_true: bool
    value: float
    before: "Scores"  # what it replaces

    def times(self, factor: float) -> "Filled":
        return replace(self, value=self.value * factor, before=self.before.times(factor))


@dataclass(frozen=True)
class Scores:
    """masked_rounding(masks(roundings(product) * scale)) * masked_scale."""

    product: Node
    roundings: tuple[Rounding, ...] = ()
    scale: float = 1.0
    masks: tuple[Added | Filled, ...] = ()
    masked_rounding: Rounding | None = None
    masked_scale: float = 1.0
    unquantized: bool = False  # see unquantized_product

    @property
    def rounding_scalars(self) -> list[float]:
        """As the problem lists them."""
        last = (*astuple(self.masked_rounding), self.masked_scale) if self.masked_rounding else ()
        return [*(x for rounding in self.roundings for x in astuple(rounding)), *last]

    def largest(self, lengths: Lengths) -> float:
        """A bound on their magnitude, before the masks."""
        if self.roundings:
            return max(-self.roundings[-1].low, self.roundings[-1].high) * self.scale
        return lengths.peak(self.product) * self.scale

    def bare(self) -> "Scores":
        return replace(self, masks=())

    def times(self, factor: float) -> "Scores":
        if self.masked_rounding:
            return replace(self, masked_scale=self.masked_scale * factor)
        masks = tuple(mask.times(factor) for mask in self.masks)
        return replace(self, scale=self.scale * factor, masks=masks)

    def masked(self, mask: Added | Filled) -> "Scores":
        if self.masked_rounding:
            raise UnfusableError("the scores are quantized between two masks")
        return replace(self, masks=(*self.masks, mask))

    def quantized(self, unit: float, zero: int, dtype: str) -> "Scores":
        """After a quantize and a dequantize with the scale `unit`."""
        bounds = np.iinfo(dtype).min - zero, np.iinfo(dtype).max - zero
        if self.masked_rounding:
            raise UnfusableError("the masked scores are quantized twice")
        if any(isinstance(m, Filled) and m.value > ABSORBING for m in self.masks):
            raise UnfusableError("its scores are filled with a small number, and then quantized")
        if self.masks:
            return replace(self, masked_rounding=Rounding(1 / unit, *bounds), masked_scale=unit)
        rounding = Rounding(self.scale / unit, *bounds)
        if self.roundings and rounding.keeps(self.roundings[-1]):
            return replace(self, scale=unit)
        return replace(self, roundings=(*self.roundings, rounding), scale=unit)


def _dequantized(graph: Graph, node: Node, reach: int) -> Scores | None:
    stored = node.inputs[0]
    if stored.op != "quantize" or not (inner := find_scores(graph, stored.inputs[0], reach)):
        return None
    params = static_params(stored)
    if not params or params != static_params(node) or graph.only_user(stored) is None:
        raise UnfusableError("its quantized scores have no single fixed scale, or are used again")
    return inner.quantized(*params, stored.dtype)


def _before_dynamic_quantizer(x: Node, zero: Node) -> tuple[Node, Node] | None:
    """The floats that x was made from, and their scale."""
    quantize, replay = peel_views(x)
    params = params_source(*quantize.inputs[1:]) if quantize.op == "quantize" else None
    if not params or params.op != "dynamic_params" or base(zero) is not base(quantize.inputs[2]):
        return None
    is_own_range = peel_views(params.inputs[0])[0] is peel_views(quantize.inputs[0])[0]
    return (replay(quantize.inputs[0]), base(quantize.inputs[1])) if is_own_range else None


@rule(Op("multiply", Op("cast", Op("int_matmul", named="sums")), "scales"))
def unquantized_product(node: Node, sums: Node, scales: Node) -> Node | None:
    """The float product that this stands for, if it quantizes both operands at run time.

    The range of the probabilities is known only once all of them are, so no one kernel can do that.
    """
    (a, b, a_zero, b_zero), scales = sums.inputs, base(scales)
    left, right = _before_dynamic_quantizer(a, a_zero), _before_dynamic_quantizer(b, b_zero)
    if not (left and right and scales.op == "multiply"):
        return None
    is_rescaled = set(map(base, scales.inputs)) == {left[1], right[1]}
    return ops.matmul(left[0], right[0]) if is_rescaled else None


def find_scores(graph: Graph, node: Node, reach: int = _LONGEST_WAY) -> Scores | None:
    """None unless the node comes from a product, and nothing else reads a value on the way."""
    if graph.only_user(node) is None or not reach:
        return None
    if node.op in PRODUCTS:
        return Scores(node)
    if product := unquantized_product(node):
        return Scores(product, unquantized=True)
    if is_same_matrix(node):
        return find_scores(graph, node.inputs[0], reach - 1)
    if node.op == "dequantize":
        return _dequantized(graph, node, reach - 1)
    if (found := scaled(node)) and (inner := find_scores(graph, found[0], reach - 1)):
        return inner.times(found[1])

    def found_in(x: Node) -> Scores | None:
        return find_scores(graph, x, reach - 1) if x.shape == node.shape else None

    for scores, mask in either_order(node) if node.op == "add" else ():
        if inner := found_in(scores):
            return inner.masked(Added(node.shape, ops.cast(shrink(mask), "float32"), inner.bare()))
    for kept in (1, 2) if node.op == "where" else ():
        fill = shrink(node.inputs[3 - kept]).scalar or 0
        if fill <= _HIDING and (inner := found_in(node.inputs[kept])):
            return inner.masked(Filled(node.shape, node.inputs[0], kept == 2, fill, inner))
    return None
