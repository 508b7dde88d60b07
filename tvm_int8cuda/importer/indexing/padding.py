"""Rewrites a graph so that no size depends on values.

An axis whose size has a count gets room for the count's bound. Its real entries come first, and
the rest may hold anything. So whatever reads across that axis, or uses it as indices, is masked.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ...graph import ops
from ...graph.counts import Counts
from ...graph.ir import Graph, Node, in_order
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS, extremes
from ...support import dims
from ...support.dims import Dim, Shape
from ...support.errors import Int8CudaError
from ...support.names import COUNTS

MOST_ELEMENTS = 2**30  # in a tensor with room for a bound
_NOWHERE = 2**31  # past the end of any tensor
_ENTRYWISE = (*ELEMENTWISE, "broadcast", "transpose", "arange", "cumsum")
_ROWWISE = ("conv", "int_conv", "max_pool", "sum_pool", "roi_align", "sample_grid")


def _where(condition: Node, a: Node | float, b: Node | float) -> Node:
    return ops.elementwise("where", condition, a, b)


def _less(a: Node, b: Node | int) -> Node:
    return ops.elementwise("less", a, b)


def _places(shape: Shape, axis: int) -> Node:
    return ops.reshape(ops.arange(shape[axis]), (shape[axis], *(1,) * (len(shape) - 1 - axis)))


def _sizes_in(node: Node) -> list[Dim]:
    entries = node.value.flat if node.op == "const" and not node.is_constant else ()
    return [*node.shape, node.attrs.get("start", 0), *entries]


class _Padder:
    def __init__(self, counts: Counts) -> None:
        self._counts, self._new = counts, dict[Node, Node]()
        self._sizes: dict[Dim, Node] = {}
        self._fitting: set[Dim] = set()

    def size(self, dim: Dim) -> Node:
        if dim not in self._sizes:
            self._sizes[dim] = self._counts.computed(dim, self.padded)
        return self._sizes[dim]

    def padded(self, root: Node) -> Node:
        for node in in_order([root], skip=self._new.__contains__):
            if node not in self._new:  # a count may have needed it meanwhile
                try:
                    self._new[node] = self._rebuilt(node)
                except ops.GraphError as error:
                    raise Int8CudaError(
                        f"cannot convert {node.name or node.op!r}, which has a size that depends "
                        f"on values: {error}. Stop before it with --only-outputs."
                    ) from error
        return self._new[root]

    def counted(self, node: Node, axes: Iterable[int] | None = None) -> list[int]:
        axes = range(node.rank) if axes is None else axes
        return [axis % node.rank for axis in axes if self._counts.among([node.shape[axis]])]

    def _rebuilt(self, node: Node) -> Node:
        inputs = [self._new[x] for x in node.inputs]
        if not self._counts.among([*_sizes_in(node), *(d for x in node.inputs for d in x.shape)]):
            if inputs == list(node.inputs):
                return node
            new = ops.remake(node, inputs)
        else:
            fits = all(map(self._counts.fits_padding, {*node.shape} - self._fitting))
            ops.require(fits, "the size shrinks as a count grows")
            self._fitting |= {*node.shape}
            room = dims.largest(dims.product(self._shape(node)))
            ops.require(room <= MOST_ELEMENTS, f"its only bound is {room:,} elements")
            if node.op in REDUCTIONS:
                new = self._reduction(node)
            elif node.op in _ENTRYWISE:
                new = self._same(node)
            else:
                new = getattr(self, f"_op_{node.op}", self._rowwise)(node)
        new.inherit(node.name)
        if not self.counted(node):
            new.adopt(node.origin)
        return new

    def _shape(self, node: Node) -> Shape:
        return tuple(map(self._counts.padded, node.shape))

    def _same(self, node: Node, *first: Node) -> Node:
        """The same operator, with these in place of its first operands."""
        inputs = [*first, *(self._new[x] for x in node.inputs[len(first) :])]
        return ops.make(node.op, inputs, self._shape(node), node.dtype, **node.attrs)

    def _masked(self, node: Node, fill: Node | float, axes: Iterable[int] | None = None) -> Node:
        return self._mask(self._new[node], node, fill, axes)

    def _mask(self, x: Node, like: Node, fill: Node | float, axes: Iterable[int] | None) -> Node:
        for axis in self.counted(like, axes):
            x = _where(_less(_places(x.shape, axis), self.size(like.shape[axis])), x, fill)
        return x

    def _rowwise(self, node: Node) -> Node:
        for x in node.inputs:
            is_norm = node.op.endswith("_norm")
            free = range(x.rank - 1) if is_norm else [0] if node.op in _ROWWISE else []
            ops.require({*self.counted(x)} <= {*free}, f"a {node.op} cannot read along that axis")
        return self._same(node)

    def _op_const(self, node: Node) -> Node:
        entries = [ops.reshape(self.size(entry), (1,)) for entry in node.value.flat]
        return ops.cast(ops.reshape(ops.concat(entries, 0), node.shape), node.dtype)

    def _op_reshape(self, node: Node) -> Node:
        (x,), shape = node.inputs, self._shape(node)
        runs = ({dims.product(y.shape[axis:]) for axis in self.counted(y)} for y in (x, node))
        if next(runs) == next(runs):  # the padding is in the same places
            return ops.reshape(self._new[x], shape)
        flat = source = ops.const(0, "int64")
        for axis, dim in enumerate(node.shape):
            flat = ops.add(ops.multiply(flat, self.size(dim)), _places(shape, axis))
        for axis in reversed(range(x.rank)):
            extent = ops.elementwise("maximum", self.size(x.shape[axis]), 1)
            stride = ops.sizes(dims.product(self._shape(x)[axis + 1 :]))
            place = ops.elementwise("floor_mod", flat, extent)
            source, flat = ops.add(source, ops.multiply(place, stride)), ops.divide(flat, extent)
        return ops.take(ops.reshape(self._new[x], (-1,)), source, 0)

    def _picked(self, x: Node, places: Node, axis: int) -> Node:
        """Places in the padding may lie outside x."""
        least = ops.elementwise("minimum", places, ops.sizes(x.shape[axis] - 1))
        return ops.take(x, ops.elementwise("maximum", least, 0), axis)

    def _op_slice(self, node: Node) -> Node:
        axis, start = node.attrs["axis"], node.attrs["start"]
        if not self._counts.among([start]):
            return self._same(node)
        steps = ops.multiply(ops.arange(self._shape(node)[axis]), node.attrs["step"])
        return self._picked(self._new[node.inputs[0]], ops.add(steps, self.size(start)), axis)

    def _op_concat(self, node: Node) -> Node:
        axis, joined = node.attrs["axis"], self._same(node)
        places = at = ops.arange(joined.shape[axis])
        end: Dim = 0
        for part in node.inputs[:-1]:
            end += part.shape[axis]
            if self.counted(part, [axis]):
                gap = self.size(self._shape(part)[axis] - part.shape[axis])
                places = ops.add(places, _where(_less(at, self.size(end)), 0, gap))
        return joined if places is at else self._picked(joined, places, axis)

    def _op_pad(self, node: Node) -> Node:
        grown = (axis for axis, (_, after) in enumerate(node.attrs["widths"]) if after)
        return self._same(node, self._masked(node.inputs[0], node.attrs["value"], grown))

    def _op_take(self, node: Node) -> Node:
        (table, indices), axis = node.inputs, node.attrs["axis"]
        at = self._new[indices]
        if self.counted(table, [axis]):
            at, rows = ops.cast(at, "int64"), self.size(table.shape[axis])
            at = _where(_less(at, 0), ops.add(at, rows), at)
            at = _where(_less(at, 0), _NOWHERE, _where(_less(at, rows), at, _NOWHERE))
        return self._same(node, self._new[table], self._mask(at, indices, 0, None))

    def _reduction(self, node: Node) -> Node:
        (x,), axes = node.inputs, node.attrs["axes"]
        if node.op == "mean" and self.counted(x, axes):
            wide = "float32" if x.dtype == "float16" else x.dtype
            total = ops.reduce("sum", ops.cast(self._masked(x, 0, axes), wide), axes)
            terms = self.size(dims.maximum(dims.product(x.shape[axis] for axis in axes), 1))
            return ops.cast(ops.divide(total, ops.cast(terms, wide)), x.dtype)
        neutral = REDUCTIONS[node.op](np.zeros(0, x.dtype), 0)
        return self._same(node, self._masked(x, neutral, axes))

    def _op_softmax(self, node: Node) -> Node:
        (x,) = node.inputs
        return self._same(node, self._masked(x, extremes(x.dtype)[0], [node.attrs["axis"]]))

    _op_argmax = _op_softmax

    def _op_matmul(self, node: Node) -> Node:
        a, b, *zeros = node.inputs
        a_fill, b_fill = [self._new[zero] for zero in zeros] or (0, 0)
        return self._same(node, self._masked(a, a_fill, [-1]), self._masked(b, b_fill, [-2]))

    _op_int_matmul = _op_matmul

    def _op_nonzero(self, node: Node) -> Node:
        """Its last entry, the count, is moved to the end of the real ones."""
        (flags,) = node.inputs
        found = self._same(node, self._masked(flags, False))
        room = found.shape[0]
        is_place = _less(ops.arange(room), self.size(flags.shape[0]))
        return _where(is_place, found, ops.slice_(found, 0, room - 1, 1))

    def _op_dynamic_params(self, node: Node) -> Node:
        return self._same(node, self._masked(node.inputs[0], 0))

    def _op_top_k(self, node: Node) -> Node:
        (x,) = node.inputs
        lowest, highest = extremes(x.dtype)
        worst = (np.nan if "float" in x.dtype else highest) if node.attrs["smallest"] else lowest
        return self._same(node, self._masked(x, worst, [1]))

    def _op_suppress(self, node: Node) -> Node:
        boxes, scores, _ = node.inputs
        return self._same(node, self._new[boxes], self._masked(scores, np.nan))

    def _op_scatter(self, node: Node) -> Node:
        x, targets, _ = node.inputs
        return self._same(node, self._new[x], self._masked(targets, -1))


def padded_graph(inputs: Mapping[str, Node], outputs: Mapping[str, Node], counts: Counts) -> Graph:
    """If outputs have such axes, one more output holds their real sizes."""
    if not counts.found:
        return Graph(inputs, outputs)
    if COUNTS in outputs:
        raise Int8CudaError(f"the name {COUNTS!r} is reserved. Rename that output.")
    padder = _Padder(counts)
    results = {name: padder.padded(node) for name, node in outputs.items()}
    axes = tuple((name, axis) for name, node in outputs.items() for axis in padder.counted(node))
    if axes:
        sizes = (padder.size(outputs[name].shape[axis]) for name, axis in axes)
        results[COUNTS] = ops.concat([ops.reshape(size, (1,)) for size in sizes], 0)
    graph = Graph(inputs, results)
    graph.counted = axes
    return graph
