"""Decides what fp16 may hold, by following back from the outputs how much error would show.

fp16 loses in three ways: it overflows, it flushes faint values, and beside a large offset it
rounds away the variation that a norm, a softmax or a bias then brings out.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...graph.indexing import CHOICES
from ...graph.ir import Graph, Node
from ...graph.magnitude import Magnitude, Tolerance
from ...problems.base import BYTES
from ...support import dims
from .forms import MOVES, NORMS, PRODUCTS, curve, depth, is_average, normalized, scale_source
from .magnitudes import deviation, magnitude, reciprocal, terms, weights
from .stems import keeps_offsets

LARGEST_HALF = 65504
_FINEST_HALF = 2**-24
# Trained models have tokens that are some hundred times as large as their tensor's others.
_HEADROOM = 512
_MOST_OFFSET = 32  # times the variation, of which rounding then costs under 1 %
_UNSEEN = 1 / 256  # a share of a tensor's size
_MOST_STEPS = 1024  # of a quantizer, beyond which fp16 is coarser than it is
_MOST_GAIN = 1024  # factors this uneven may bring up a channel that fp16 flushed
# Their operands need an absolute precision, which fp16 has up to this size.
_CEILINGS = dict.fromkeys(("sin", "cos", "mod"), 16) | dict.fromkeys(
    ("floor", "ceil", "round"), 256
)
_EXACT = Tolerance(0, 0, fragile=True)
_ANY_SIZE = Tolerance(error=0)  # its reader scales with it, so only its own size gives a floor

Demands = Iterator[tuple[Node, Tolerance]]


def _own(x: Magnitude, asked: Tolerance) -> Tolerance:
    """With what follows from the tensor itself, whoever reads it."""
    ceiling = min(asked.ceiling, _MOST_OFFSET * x.spread or math.inf)
    if x.unrounded and x.filtered and x.usual > ceiling:  # the weights expect a large offset
        ceiling = 0
    error = asked.error if asked.fragile else max(asked.error, x.least * _UNSEEN)
    return Tolerance(ceiling, error, asked.fragile)


def _before(out: Tolerance, gain: float, by_channel: np.ndarray | None = None) -> Tolerance:
    """For an operand whose errors grow by `gain`, or by a factor for each channel."""
    if not gain:
        return Tolerance()
    if by_channel is not None and (sizes := np.abs(by_channel[by_channel != 0])).size:
        if (largest := float(sizes.max())) > _MOST_GAIN * max(float(sizes.min()), 1):
            return Tolerance(out.ceiling / gain, min(out.error, _UNSEEN) / largest, fragile=True)
    return Tolerance(out.ceiling / gain, out.error / gain, out.fragile)


def _numbers(node: Node) -> np.ndarray | None:
    return node.value.astype("float64") if node.is_constant else None


def _through_norm(x: Node, out: Tolerance, gain: float, centres: bool, epsilon: float) -> Tolerance:
    quiet, usual = deviation(magnitude(x), centres, epsilon)
    gain = gain or 1
    return Tolerance(out.ceiling * usual / gain, min(out.error / gain, _UNSEEN) * quiet)


def _of_product(node: Node, out: Tolerance) -> Demands:
    (a, b), w, root = node.inputs[:2], weights(node), math.sqrt(depth(node))
    if is_average(node):  # rounding errors shrink in it as much as the values' variation does
        out, root = replace(out, ceiling=math.inf), 1
    yield b, _before(out, magnitude(a).usual * root, _numbers(a))
    if w is None:
        yield a, _before(out, magnitude(b).usual * root)
    else:
        yield a, _before(out, float(np.sqrt(np.square(w).mean())) * root, np.abs(w).max(0))


def _of_curve(node: Node, x: Node, out: Tolerance) -> Tolerance:
    exponent = node.inputs[1].scalar if node.op == "power" else None
    slope = magnitude(node).spread / (magnitude(x).spread or 1)
    ceiling = min(out.ceiling / slope if slope else math.inf, _CEILINGS.get(node.op, math.inf))
    if node.op in ("log", "sqrt") or (exponent is not None and exponent < 1):
        return Tolerance(ceiling, 0, fragile=True)
    if node.op == "exp":
        return Tolerance(ceiling, _UNSEEN)
    floor = max((each.scalar or 0 for each in node.inputs), default=0) * (node.op == "maximum")
    error = max(out.error / max(slope, 1), floor * _UNSEEN)
    return Tolerance(ceiling, error, out.fragile)


def _of_quantizer(node: Node, out: Tolerance) -> Tolerance:
    scale = node.inputs[1]
    if scale.is_constant:
        step = float(np.abs(scale.value[scale.value != 0]).min(initial=np.inf))
        return Tolerance(magnitude(scale).usual * _MOST_STEPS, step / 16)
    if scale_source(scale):
        return Tolerance(error=min(out.error, 1 / 8) * magnitude(scale).usual)
    return _ANY_SIZE


def _demands(node: Node, out: Tolerance) -> Demands:
    """What it needs of each operand, for its own result to be within `out`."""
    op, given = node.op, node.inputs
    if op == "quantize" and node.dtype in BYTES:
        yield given[0], _of_quantizer(node, out)
    elif op in NORMS:
        gain, how = magnitude(given[1]).usual, (op == "layer_norm", node.attrs["epsilon"])
        yield given[0], _through_norm(given[0], out, gain, *how)
    elif norm := normalized(node):
        gain = norm.size * (magnitude(norm.gain).usual if norm.gain else 1)
        yield norm.x, _through_norm(norm.x, out, gain, False, norm.epsilon)
        yield from ((x, Tolerance(fragile=True, error=0)) for x in given if x is not norm.x)
    elif op in PRODUCTS:
        yield from _of_product(node, out)
    elif found := curve(node):
        yield found[0], _of_curve(node, found[0], out)
    elif op in ("multiply", "dequantize"):
        for x, other in (given[:2], given[1::-1]):
            yield x, _before(out, magnitude(other).usual, _numbers(other))
    elif op in ("divide", "quantize"):
        below, size = given[1], magnitude(given[1]).usual or 1
        factors = 1 / below.value.astype("float64") if below.is_constant else None
        yield given[0], _before(out, reciprocal(below).usual, factors)
        yield below, Tolerance(_before(out, magnitude(node).usual / size).ceiling, 0, fragile=True)
    elif op == "softmax":
        yield given[0], Tolerance(error=_UNSEEN)
    elif op in ("sum", "sum_pool", "cumsum", "mean"):
        yield given[0], replace(_before(out, 1 if op == "mean" else terms(node)), fragile=False)
    elif op == "cast" and "int" in node.dtype:
        yield given[0], Tolerance(_CEILINGS["floor"], _UNSEEN)
    elif node.dtype == "bool" or op in CHOICES:
        yield from ((x, _ANY_SIZE) for x in given)
    elif op in ("sample_grid", "roi_align"):  # their second operand becomes places among pixels
        extents = (node.attrs.get(name, 1) for name in ("height", "width"))
        yield given[0], out
        yield (
            given[1],
            _before(Tolerance(_CEILINGS["floor"], _UNSEEN), max(map(dims.largest, extents))),
        )
    elif op in ("foreign", "power", "mod"):
        yield from ((x, _EXACT) for x in given)
    else:
        yield from ((x, out) for x in (given[:1] if op == "take" else given[op == "where" :]))


def find_tolerances(graph: Graph) -> None:
    """Before kernels hide the weights. A node hands what is found to whatever replaces it."""
    nodes = graph.nodes()
    for node in nodes:
        magnitude(node)
    asked = dict.fromkeys(graph.outputs.values(), _ANY_SIZE)
    with np.errstate(all="ignore"):
        for node in reversed(nodes):
            out = _own(size := magnitude(node), asked.get(node, Tolerance()))
            node.magnitude = replace(size, tolerance=out)
            # A quantizer's scale asks no more of a tensor than the quantizer does.
            if node not in asked or scale_source(node) or 0 in node.shape:
                continue
            if node.attrs.get("is_tuple"):  # as of a function's results: it only hands them on
                asked |= {x: asked.get(x, asked[node]) & asked[node] for x in node.inputs}
                continue
            cancels = size.unrounded and not out.ceiling
            if node.op == "concat":  # each part is rounded by its own size
                out = replace(out, ceiling=asked[node].ceiling)
            if cancels:  # which says nothing of its bounded operands
                out = replace(out, ceiling=_MOST_OFFSET * size.spread)
            for x, demand in _demands(node, out):
                if magnitude(x).unrounded and (cancels or not keeps_offsets(node, x)):
                    demand = replace(demand, ceiling=0)
                asked[x] = asked.get(x, demand) & demand


def _tolerance(node: Node) -> Tolerance:
    """A node that a later pass made has none, unless it only moves or casts one that has."""
    source = node
    while not (found := magnitude(source).tolerance) and source.op in (*MOVES, "cast"):
        source = source.inputs[0]
    return found or (_EXACT if magnitude(node).unrounded else _own(magnitude(node), _ANY_SIZE))


def _keeps_digits(node: Node, margin: float) -> bool:
    allowed = _tolerance(node)
    return magnitude(node).usual <= allowed.ceiling and allowed.error >= margin * _FINEST_HALF


def is_half(node: Node) -> bool:
    """Whether fp16 holds it exactly, as it does an fp16 model's inputs and weights."""
    while node.op in (*MOVES, "cast") and node.dtype == "float32":
        node = node.inputs[0]
    with np.errstate(over="ignore"):
        return node.dtype == "float16" or node.fits("float16")


def fits_half(node: Node) -> bool:
    """For a choice in which fp32 would cost a good kernel. An overflow is left to the kernels."""
    return _keeps_digits(node, 1) and magnitude(node).peak * 8 <= LARGEST_HALF


def surely_fits_half(node: Node) -> bool:
    """For a choice in which fp32 costs only traffic: with a bound, and with room for outliers."""
    x = magnitude(node)
    peak = x.peak if node.is_constant else x.peak * _HEADROOM
    return _keeps_digits(node, 8) and peak <= LARGEST_HALF and (x.filtered or not x.unbounded)
