"""Computes a region's nodes as scalar values, from its root back to the tensors that it reads."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from ....graph.ir import Node
from ....graph.kernels import base
from ....problems.elementwise import ELEMENTWISE, extremes
from ....problems.kinds.program import GATHERING
from ....support import dims
from ....support.dims import Dim, Shape
from .values import Grid, Index, Value, Variable, count_along, extent_of, flatten

MOST_VISITS = 400  # of nodes, at any index: nvcc's time grows with them
# In fp16, these need no rounding of their own.
_EXACT = ["broadcast", "transpose", "slice", "take", "concat", "pad", "max", "min", "max_pool"]
_EXACT += [op for op, entry in ELEMENTWISE.items() if entry.exact]
_REPEATED_POINTS = 2**17  # so small a grid may repeat a reduction to save a launch


class CutError(Exception):
    """The node cannot be computed inside this kernel, or not beside the reduction `rival`."""

    def __init__(self, node: Node, rival: Node | None = None) -> None:
        self.node, self.rival = node, rival


def _strides(shape: Shape) -> list[Dim]:
    return [dims.product(shape[axis + 1 :]) for axis in range(len(shape))]


def _around(shape: Shape, axis: int, count: int = 1) -> list[Dim]:
    parts = shape[:axis], shape[axis : axis + count], shape[axis + count :]
    return [dims.product(part) for part in parts]


def _held_as(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def _apply(op: str, *args: Value) -> Value:
    return Value(op, args[-1].dtype, args)


def _literal(number: float, dtype: str) -> Value:
    if dtype.startswith("float") and not (float(number).is_integer() and abs(number) < 2**24):
        return Value("scalar", "float32", source=(None, number))
    return Value("literal", _held_as(dtype), number=int(number))


def _cast(x: Value, dtype: str) -> Value:
    if dtype == "float16":
        return _apply("round_to_half", _cast(x, "float32"))
    if x.op == "saturate" and dtype == "float32":  # it need not leave the floats
        low, high = (_literal(n, dtype) for n in (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))
        return _apply("minimum", _apply("maximum", x.args[0], low), high)
    return x if x.dtype == dtype else Value("cast", dtype, (x,))


def _both(guard: Value | None, condition: Value) -> Value:
    return _apply("logical_and", guard, condition) if guard else condition


def _within(index: Index, extent: Dim) -> tuple[Index, Value | None]:
    """The index, for use where it lies below `extent`; and whether it does, unless it always does."""
    if index.current().is_below(extent):
        return index, None
    return Index.of(Variable(extent, index)), Value("inside", "bool", at=index, number=extent)


class Lowering:
    """An index is flat. Where a `guard` is false it may be anything, and nothing is read."""

    def __init__(self, root: Node, inside: Collection[Node]) -> None:
        self.grid, self._inside = Grid(root.size), inside
        self.reductions: list[Node] = []
        self.seen: dict[tuple[Node, Index, Value | None], Value] = {}
        self._path: list[Index] = []
        self.value(root, count_along(self.grid.outer), None)
        if self.reductions:
            needed = max(dims.largest(node.inputs[0].size) for node in self.reductions)
            if self.grid.points > max(needed, _REPEATED_POINTS):
                raise CutError(self.reductions[0])

    def visits(self) -> Counter[Node]:
        distinct = {(n, index.current(), guard) for n, index, guard in self.seen}
        return Counter(node for node, _, _ in distinct if node in self._inside)

    def value(self, node: Node, index: Index, guard: Value | None) -> Value:
        node = base(node)
        if node.scalar is not None:
            if node.dtype.startswith("float"):
                return Value("scalar", "float32", source=(node, node.scalar))
            return _literal(node.scalar, node.dtype)
        key = node, index.current(), guard if node.size != 1 or node in self._inside else None
        if key not in self.seen:
            if node not in self._inside:
                self.seen[key] = Value("load", _held_as(node.dtype), (), key[1], 0, key[2], node)
            elif len(self.seen) > MOST_VISITS:
                raise CutError(node)
            else:
                self._path.append(index)
                compute = getattr(self, f"_op_{node.op}", self._elementwise)
                value = compute(node, index, guard)
                rounds = node.dtype == "float16" and node.op not in _EXACT
                self.seen[key] = _cast(value, "float16") if rounds else value
                self._path.pop()
        return self.seen[key]

    def _spread(self, node: Node, x: Node, index: Index, guard: Value | None) -> Value:
        """An operand that broadcasts to the node's shape."""
        if x.size != node.size:
            shape = (1,) * (node.rank - x.rank) + x.shape
            strides = [s if n != 1 else 0 for n, s in zip(shape, _strides(shape), strict=True)]
            index = self.grid.restride(index, node.shape, strides)
        return self.value(x, index, guard)

    def _operands(self, node: Node, index: Index, guard: Value | None) -> list[Value]:
        return [self._spread(node, x, index, guard) for x in node.inputs]

    def _elementwise(self, node: Node, index: Index, guard: Value | None) -> Value:
        return Value(node.op, _held_as(node.dtype), tuple(self._operands(node, index, guard)))

    def _op_broadcast(self, node: Node, index: Index, guard: Value | None) -> Value:
        return self._operands(node, index, guard)[0]

    def _op_cast(self, node: Node, index: Index, guard: Value | None) -> Value:
        return _cast(self._operands(node, index, guard)[0], node.dtype)

    def _op_power(self, node: Node, index: Index, guard: Value | None) -> Value:
        (x, exponent), known = self._operands(node, index, guard), node.inputs[1].scalar
        if known in (1, 2, 3, 4):
            return functools.reduce(functools.partial(_apply, "multiply"), [x] * int(known))
        return _apply("sqrt", x) if known == 0.5 else _apply("power", x, exponent)

    @staticmethod
    def _zero_point(node: Node, zero: Value) -> Value:
        """As a float. A known one goes into the scalars, so that layers share a kernel."""
        if number := node.inputs[2].scalar:
            return Value("scalar", "float32", source=(node, number))
        return _cast(zero, "float32")

    def _op_quantize(self, node: Node, index: Index, guard: Value | None) -> Value:
        x, scale, zero = self._operands(node, index, guard)
        ratio = _apply("quotient", x, scale, _apply("divide", _literal(1, "float32"), scale))
        whole = _apply("steps", _cast(ratio, node.inputs[1].dtype), self._zero_point(node, zero))
        return Value("saturate", node.dtype, (whole,))

    def _op_dequantize(self, node: Node, index: Index, guard: Value | None) -> Value:
        x, scale, zero = self._operands(node, index, guard)
        if node.inputs[2].scalar == 0:
            centred = _cast(x, "float32")
        elif x.dtype == "int32":
            centred = _cast(_apply("subtract", x, zero), "float32")
        else:
            centred = _apply("subtract", _cast(x, "float32"), self._zero_point(node, zero))
        return _apply("multiply", centred, scale)

    def _op_arange(self, node: Node, index: Index, guard: Value | None) -> Value:
        return Value("index", "int64", at=index)

    def _op_const(self, node: Node, index: Index, guard: Value | None) -> Value:
        """Sizes that depend on symbols."""
        *sizes, result = (Value("index", node.dtype, at=Index(size)) for size in node.value.flat)
        for place, size in enumerate(sizes):
            is_here = Value("inside", "bool", at=index + -place, number=1)
            result = _apply("where", is_here, size, result)
        return result

    def _op_transpose(self, node: Node, index: Index, guard: Value | None) -> Value:
        strides = _strides(node.inputs[0].shape)
        moved = self.grid.restride(index, node.shape, [strides[a] for a in node.attrs["axes"]])
        return self.value(node.inputs[0], moved, guard)

    def _op_slice(self, node: Node, index: Index, guard: Value | None) -> Value:
        axis, strides = node.attrs["axis"], _strides(node.inputs[0].shape)
        start = strides[axis] * node.attrs["start"]
        strides[axis] *= node.attrs["step"]
        moved = self.grid.restride(index, node.shape, strides)
        return self.value(node.inputs[0], moved + start, guard)

    def _op_take(self, node: Node, index: Index, guard: Value | None) -> Value:
        (table, ids), axis = node.inputs, node.attrs["axis"]
        outer, place, inner = self.grid.unflatten(index, _around(node.shape, axis, ids.rank))
        rows, picked = table.shape[axis], self.value(ids, place, guard)
        if ids.scalar is not None and isinstance(rows, int):
            row = Index(ids.scalar % rows)
        elif ids.is_constant and isinstance(rows, int) and ids.value.min() >= 0:
            row = Index.of(Variable(rows, _cast(picked, "int32")))
        else:
            row = Index.of(Variable(rows, Value("checked", "int32", (picked,), None, rows, guard)))
        return self.value(table, flatten([outer, row, inner], _around(table.shape, axis)), guard)

    def _op_concat(self, node: Node, index: Index, guard: Value | None) -> Value:
        axis = node.attrs["axis"]
        outer, place, inner = self.grid.unflatten(index, _around(node.shape, axis))
        result: Value | None = None
        for part in node.inputs:
            own, is_here = _within(place, part.shape[axis])
            moved = flatten([outer, own, inner], _around(part.shape, axis))
            if not is_here:
                return self.value(part, moved, guard)
            value = self.value(part, moved, _both(guard, is_here))
            result = _apply("where", is_here, value, result) if result else value
            place += -part.shape[axis]
        assert result
        return result

    def _padded(self, x: Node, places: Sequence[Index], fill: float, guard: Value | None) -> Value:
        own, conditions = zip(*map(_within, places, x.shape), strict=True)
        if not any(conditions):
            return self.value(x, flatten(own, x.shape), guard)
        is_inside = functools.reduce(_both, filter(None, conditions))
        value = self.value(x, flatten(own, x.shape), _both(guard, is_inside))
        return _apply("where", is_inside, value, _literal(fill, x.dtype))

    def _op_pad(self, node: Node, index: Index, guard: Value | None) -> Value:
        places = zip(self.grid.unflatten(index, node.shape), node.attrs["widths"], strict=True)
        moved = [place + -before for place, (before, _) in places]
        return self._padded(node.inputs[0], moved, node.attrs["value"], guard)

    def _op_max_pool(self, node: Node, index: Index, guard: Value | None) -> Value:
        window, is_max = node.attrs["window"], node.op == "max_pool"
        image, *corner, channel = self.grid.unflatten(index, node.shape)
        lowest = extremes(node.dtype)[0]
        taps = []
        for tap in itertools.product(*map(range, window.size)):
            places = (
                corner[i] * window.stride[i] + (tap[i] * window.dilation[i] - window.padding[i])
                for i in (0, 1)
            )
            fill = lowest if is_max else 0
            taps.append(self._padded(node.inputs[0], [image, *places, channel], fill, guard))
        return functools.reduce(functools.partial(_apply, "maximum" if is_max else "add"), taps)

    _op_sum_pool = _op_max_pool

    def _reduce_along(self, node: Node, axes: list[Variable], fixed: set[Variable]) -> None:
        """Has the node reduce these axes. What is `fixed` meanwhile must not change along them."""
        if self.grid.reduced and axes != self.grid.reduced:
            raise CutError(node, self.reductions[0])
        if fixed & set(axes):
            raise CutError(node, next(iter(self.reductions), None))
        self.grid.outer = [axis for axis in self.grid.outer if axis not in axes]
        self.grid.reduced = axes
        self.reductions.append(node)

    def _axes_for(self, count: Dim, fixed: set[Variable]) -> list[Variable]:
        """The axes that a reduction's result is broadcast along, if they fit; or else a new one."""
        if extent_of(self.grid.reduced) == count:
            return list(self.grid.reduced)
        free = [axis for axis in self.grid.outer if axis not in fixed]
        if self.grid.reduced or extent_of(free) != count:
            return [Variable(count)]
        # In the order of the tensor that it is broadcast into, which is most often its own input.
        for index in reversed(self._path):
            strides = dict(index.current(resolved=True).terms)
            if set(free) <= set(strides):
                return sorted(free, key=lambda axis: -abs(dims.largest(strides[axis])))
        return free

    def _op_sum(self, node: Node, index: Index, guard: Value | None) -> Value:
        (x,), axes = node.inputs, node.attrs["axes"]
        strides, extents = _strides(x.shape), [x.shape[axis] for axis in axes]
        start = self.grid.restride(index, node.shape, strides)
        if dims.product(extents) == 1:
            return self.value(x, start, guard)
        fixed = start.axes | (guard.axes if guard else set())
        self._reduce_along(node, self._axes_for(dims.product(extents), fixed), fixed)
        place = count_along(self.grid.reduced)
        offset = self.grid.restride(place, extents, [strides[axis] for axis in axes])
        return self._accumulate(node, self.value(x, start + offset, guard))

    _op_max = _op_min = _op_sum

    def _op_cumsum(self, node: Node, index: Index, guard: Value | None) -> Value:
        count = node.shape[node.attrs["axis"]]
        if count == 1:
            return self.value(node.inputs[0], index, guard)
        outer, place, inner = self.grid.unflatten(index, _around(node.shape, node.attrs["axis"]))
        if not (axes := place.counted_axes(count)):
            raise CutError(node)
        self._reduce_along(node, axes, outer.axes | inner.axes | (guard.axes if guard else set()))
        return self._accumulate(node, self.value(node.inputs[0], index, guard))

    def _accumulate(self, node: Node, x: Value) -> Value:
        wide = x if x.dtype in ("float32", "int64") else _cast(x, "int32")
        total, reduced = _apply(node.op, wide), set(self.grid.reduced)
        total.axes = total.axes - reduced if node.op in GATHERING else total.axes | reduced
        return _cast(total, x.dtype)
