"""Follows the size of each tensor's values from what sets it: quantizers, norms and weights.

Nothing sets it for a float input, so what comes from one is unbounded until it meets one of them.
Outliers may pass a bound on the root mean square, so kernels also report an overflow: see
overflow.cuh.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from ...graph.indexing import CHOICES
from ...graph.ir import Node, in_order
from ...graph.magnitude import Magnitude
from ...problems.base import BYTES
from ...problems.elementwise import ELEMENTWISE
from ...support import dims
from .forms import (
    MOVES,
    NORMS,
    PRODUCTS,
    curve,
    depth,
    is_average,
    is_count,
    normalized,
    scale_source,
)

_USUAL_BYTE = 32.0  # a usual quantized value's distance from the zero point
_UNIT = Magnitude(spread=1, least=1, peak=1)
_UNKNOWN = Magnitude(spread=1, peak=1, unbounded=True, unrounded=True)
_NORMAL = np.array([NormalDist().inv_cdf((i + 0.5) / 9) for i in range(9)])
_NORMAL /= _NORMAL.std()
_MOST_READ = 256  # of a table's rows, or of the weights' columns


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype="float64").mean()))


def _of_constant(value: np.ndarray) -> Magnitude:
    rows = np.atleast_2d(value).reshape(-1, value.shape[-1] if value.ndim else 1)
    some = np.nan_to_num(
        rows[:: 1 + len(rows) // 1024].astype("float64"), posinf=1e39, neginf=-1e39
    )
    peak = max(float(value.max()), -float(value.min()))
    return Magnitude(float(some.mean()), float(some.std()), least=_rms(some), peak=peak)


def _of_rows(table: Node, axis: int) -> Magnitude:
    """Of the rows that a lookup picks. What all of them share, or all of one row, is an offset."""
    whole = magnitude(table)
    rows = np.moveaxis(table.value, axis, 0).reshape(table.value.shape[axis], -1)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype="float64") / rows.shape[1])
    some = rows[:: 1 + len(rows) // _MOST_READ].astype("float64")
    varying = some - some.mean(0)
    spread = _rms(varying - varying.mean(1, keepdims=True) * (rows.shape[1] > 1))
    pattern = math.sqrt(max(some.var() - spread * spread, 0))
    least = float(lengths[lengths > 0].min(initial=whole.least))
    return replace(whole, pattern=pattern, spread=spread, least=least)


def _times(a: Magnitude, b: Magnitude) -> Magnitude:
    return Magnitude(
        a.mean * b.mean,
        math.hypot(a.pattern * b.level, a.mean * b.pattern),
        math.hypot(a.spread * b.usual, a.level * b.spread),
        a.least * b.least,
        a.peak * b.peak,
    )


def _scaled(x: Magnitude, factor: float) -> Magnitude:
    return _times(x, Magnitude(factor, least=abs(factor), peak=abs(factor)))


def reciprocal(node: Node) -> Magnitude:
    if node.is_constant:
        return _of_constant(1 / node.value.astype("float64"))
    size = 1 / (magnitude(node).usual or 1)
    return Magnitude(size, least=size, peak=size)


def _factor(node: Node, result: Node) -> Magnitude:
    x = magnitude(node)
    if node.is_constant and (sizes := np.abs(node.value[node.value != 0].astype("float64"))).size:
        # A few faint channels are dead ones, but many may be all that a later factor keeps.
        return replace(x, least=min(x.least, 64 * float(np.quantile(sizes, 0.25, method="lower"))))
    if is_count(node):  # such as a mask: it leaves a value whole, or gives an exact 0
        return Magnitude(x.usual, least=1, peak=x.peak)
    gates_rows = x.spread and node.shape[-1:] in ((), (1,)) and node.size != result.size
    return replace(x, least=0) if gates_rows else x


def _sum(node: Node, a: Magnitude, b: Magnitude) -> Magnitude:
    patterns, spreads = [a.pattern, b.pattern], list[float]()
    for term, x, other in zip(node.inputs, (a, b), (b, a), strict=True):
        repeats = term.op == "broadcast" or term.size != node.size
        (patterns if repeats and other.spread else spreads).append(x.spread)
    mean = a.mean + b.mean if node.op == "add" else a.mean - b.mean
    pattern, spread = math.hypot(*patterns), math.hypot(*spreads or (a.spread, b.spread))
    least = min(math.hypot(a.least, b.least), math.hypot(mean, pattern, spread))
    return Magnitude(mean, pattern, spread, least, math.hypot(a.peak, b.peak))


def _either(parts: list[Magnitude]) -> Magnitude:
    """Each value comes from one of the parts, so the smallest variation must outlast rounding."""
    varying = [x for x in parts if x.spread] or [max(parts, key=lambda x: x.least)]
    level = max(x.level if x.spread == min(y.spread for y in varying) else x.usual for x in parts)
    spread, least = min(x.spread for x in varying), min(x.least for x in varying)
    return Magnitude(0, level, spread, least, max(x.peak for x in parts))


def weights(product: Node) -> np.ndarray | None:
    """Some of its constant weights, as [columns, depth], less their zero points."""
    w, zero = product.inputs[1], product.inputs[3:]
    if not all(x.is_constant for x in (w, *zero)):
        return None

    def some(x: np.ndarray) -> np.ndarray:
        x = np.broadcast_to(x, w.value.shape)
        x = x if product.op.endswith("conv") else np.moveaxis(x, -1, 0)
        return x[:: 1 + len(x) // _MOST_READ].astype("float64")

    centred = some(w.value) - (some(zero[0].value) if zero else 0)
    return centred.reshape(-1, depth(product))


def _product(node: Node, a: Magnitude, b: Magnitude) -> Magnitude:
    root, w = math.sqrt(depth(node)), weights(node)
    if is_average(node):
        return b if b.spread else replace(b, pattern=0, spread=b.pattern)
    if w is None:
        x, by = (b, a) if b.spread else (a, b)
        out = _scaled(replace(x, mean=0, pattern=x.level), by.usual * root)
        peak = max(out.usual, a.peak * b.peak)
        return replace(out, least=a.least * b.least * root, peak=peak)
    # What all columns share moves a whole row, which a norm or a softmax would take off again.
    shares = len(w) > 2 and node.attrs.get("groups", 1) == 1
    common = w.mean(0) * shares
    gain, own, sums = _rms(w) * root, _rms(w - common) * root, a.mean * w.sum(1)
    pattern = math.hypot(sums.std(), a.pattern * gain, a.spread * _rms(common) * root)
    out = Magnitude(float(sums.mean()), pattern, a.spread * own, a.least * gain)
    return replace(out, peak=max(out.usual, a.peak * float(np.abs(w).max())))


def _through(function: Callable[[np.ndarray], np.ndarray], x: Magnitude) -> Magnitude:
    """A function of each value, for values and offsets that have a normal distribution."""
    points = x.mean + x.pattern * _NORMAL[:, None] + x.spread * _NORMAL
    ends = x.mean + 4 * math.hypot(x.pattern, x.spread) * np.array([-1, 1])
    quiet = points * (x.least / x.usual if x.usual else 1)
    values = function(points)
    offsets = values.mean(1)
    tail, channel = np.abs(function(ends)).max(), np.abs(function(np.array([x.peak]))).max()
    peak = max(_rms(values), float(tail) / 4, float(channel))
    least = min(_rms(function(quiet)), _rms(values))
    spread = _rms(values - offsets[:, None])
    return Magnitude(float(offsets.mean()), float(offsets.std()), spread, least, peak)


def _curved(node: Node, x: Node, function: Callable[[np.ndarray], np.ndarray]) -> Magnitude:
    out = _through(function, magnitude(x))
    if node.op.startswith("gelu"):  # the quick form errs as if it rounded a part of its operand
        return replace(out, pattern=math.hypot(out.pattern, magnitude(x).usual / 4))
    return out


def deviation(x: Magnitude, centres: bool, epsilon: float) -> tuple[float, float]:
    """What a norm divides by: with quiet inputs, and with usual ones."""
    usual = math.hypot(x.pattern, x.spread) if centres else x.usual
    return math.hypot(min(x.least, usual), epsilon**0.5), math.hypot(usual, epsilon**0.5)


def _normalized(x: Magnitude, centres: bool, epsilon: float) -> Magnitude:
    quiet, usual = deviation(x, centres, epsilon)
    out = _scaled(replace(x, mean=0) if centres else x, 1 / (usual or 1))
    size = 1 if x.unbounded else out.usual
    return replace(out, least=min(x.least / quiet, size) if quiet else 1, peak=size)


def _norm(node: Node, x: Magnitude, gamma: Magnitude, beta: Magnitude) -> Magnitude:
    out = _times(_normalized(x, node.op == "layer_norm", node.attrs["epsilon"]), gamma)
    return Magnitude(
        out.mean + beta.mean,
        math.hypot(out.pattern, beta.pattern),
        math.hypot(out.spread, beta.spread),
        math.hypot(out.least, beta.least),
        math.hypot(out.peak, beta.peak),
    )


def _bytes(node: Node) -> Magnitude:
    """Their offsets do not count: fp16 holds all 256 steps far more finely than they are known."""
    steps = Magnitude(spread=_USUAL_BYTE, least=_USUAL_BYTE, peak=4 * _USUAL_BYTE)
    moved = node.inputs[:1] if node.op in (*MOVES, "pad", "max_pool", "take") else ()
    if moved and not moved[0].is_constant:
        return replace(magnitude(moved[0]), tolerance=None)
    if node.op != "quantize" or not scale_source(node.inputs[1]):
        return steps
    # With a scale from their own range, they stand for values as quiet or loud as those were.
    x = magnitude(node.inputs[0])
    least = _USUAL_BYTE * min(x.least / (x.usual or 1), 1)
    return replace(steps, least=least, unbounded=x.unbounded, filtered=x.filtered)


def _bounding(node: Node) -> Magnitude | None:
    """For a node whose size does not depend on how large its operands are."""
    x = [magnitude(each) for each in node.inputs]
    if 0 in node.shape or node.dtype == "bool" or node.op in CHOICES:
        return _UNIT
    if node.dtype in BYTES:
        return _bytes(node)
    if node.is_constant:
        return _of_constant(node.value)
    if node.op in ("const", "arange"):
        top = max(map(dims.largest, node.value.flat if node.op == "const" else node.shape))
        return Magnitude(0, top / 2, least=1, peak=top)
    if node.op in ("input", "foreign", "kernel", "output"):
        return _UNKNOWN
    if node.op == "softmax":
        return replace(_UNIT, least=1 / dims.largest(node.shape[node.attrs["axis"]]))
    if node.op in NORMS:
        return _norm(node, *x)
    if found := normalized(node):
        out = _scaled(_normalized(magnitude(found.x), False, found.epsilon), found.size)
        return _times(out, magnitude(found.gain)) if found.gain else out
    if ranged := scale_source(node):
        size = magnitude(ranged).usual / _USUAL_BYTE
        return Magnitude(size, least=size, peak=size)
    return None


def _following(node: Node) -> tuple[Magnitude, tuple[Node, ...]]:
    """Its magnitude, and the operands that set it."""
    op, given, x = node.op, node.inputs, [magnitude(each) for each in node.inputs]
    if op in PRODUCTS:
        return _product(node, x[0], x[1]), given[:2]
    if found := curve(node):
        return _curved(node, *found), found[:1]
    if op in ("add", "subtract"):
        return _sum(node, *x), given
    if op in ("multiply", "dequantize"):
        setting = tuple(each for each in given[:2] if not is_count(each))
        varies = any(magnitude(each).spread for each in setting)
        factors = [_factor(each, node) for each in given[:2]] if varies else x[:2]
        return _times(*factors), setting if varies else given[:2]
    if op in ("divide", "quantize"):
        return _times(x[0], reciprocal(given[1])), given[:1] if is_count(given[1]) else given[:2]
    if op in ("where", "concat", "maximum", "minimum"):
        return _either(x[op == "where" :]), given[op == "where" :]
    if op == "take" and given[0].is_constant and not given[1].is_constant:
        return _of_rows(given[0], node.attrs["axis"]), ()
    if op == "scatter":
        return _either(x[::2]), given[::2]
    if op == "pad":
        return _either([x[0], _of_constant(np.asarray(node.attrs["value"]))]), given
    if op in ("sum", "sum_pool", "cumsum"):
        return _scaled(x[0], terms(node)), given
    return x[0], given if op in ELEMENTWISE else given[:1]


def terms(total: Node) -> float:
    if total.op == "cumsum":
        return dims.largest(total.shape[total.attrs["axis"]])
    if total.op == "sum_pool":
        return total.attrs["window"].taps
    return max(total.inputs[0].elements / (total.elements or 1), 1)


def _find(node: Node) -> Magnitude:
    if found := _bounding(node):
        return found
    out, operands = _following(node)
    loose = [x for x in map(magnitude, operands) if x.unbounded]
    return replace(
        out,
        unbounded=bool(loose),
        unrounded=any(x.unrounded for x in loose),
        filtered=bool(loose) and (node.op.endswith("conv") or all(x.filtered for x in loose)),
    )


def magnitude(node: Node) -> Magnitude:
    if node.magnitude is None:
        with np.errstate(all="ignore"):
            for each in in_order([node], skip=lambda known: known.magnitude is not None):
                each.magnitude = _find(each).finite()
    assert node.magnitude
    return node.magnitude
