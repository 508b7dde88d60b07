"""Building nodes: shapes are inferred and checked, and constants fold at once."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..problems import Window
from ..problems.elementwise import ELEMENTWISE, REDUCTIONS
from ..support import dims
from ..support.dims import Dim, Polynomial, Shape
from .ir import Node, in_order
from .reference import compute
from .sizes import fold_sizes

MOST_ELEMENTS = 2**33  # in a constant that folding makes


class GraphError(ValueError):
    """The operands do not suit the operator."""


class SizeError(GraphError):
    """With other sizes they might. `unequal` holds two that would have to be equal."""

    def __init__(self, message: str, unequal: Sequence[Dim] = ()) -> None:
        super().__init__(message)
        self.unequal = tuple(unequal)


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def require_size(condition: object, message: str) -> None:
    if not condition:
        raise SizeError(message)


def require_equal(extents: Iterable[Dim], message: str) -> None:
    if len(distinct := list(dict.fromkeys(extents))) > 1:
        raise SizeError(message, distinct[:2])


def placeholder(shape: Shape, dtype: str) -> Node:
    return Node("input", (), tuple(shape), dtype)


def const(value: Any, dtype: str | None = None) -> Node:
    """Its entries may be sizes with symbols."""
    array = np.asarray(value)
    if array.dtype == object and any(isinstance(entry, Polynomial) for entry in array.flat):
        return Node("const", (), array.shape, dtype or "int64", {"value": array})
    with np.errstate(over="ignore"):
        dtype = dtype or ("int64" if array.dtype == object else array.dtype.name)
        array = array.astype(dtype, copy=False)
    return Node("const", (), array.shape, array.dtype.name, {"value": array})


def _fold_empty(node: Node) -> Node | None:
    """No operator computes or reads a tensor that is always empty."""
    if node.op == "broadcast" or all(0 not in each.shape for each in (node, *node.inputs)):
        return None
    if node.op == "concat" and 0 not in node.shape:
        return None
    fill = np.asarray(node.attrs.get("value", 0))
    if node.op in REDUCTIONS:
        fill = REDUCTIONS[node.op](np.zeros(0, node.dtype), 0)
    elif node.op == "dynamic_params":
        fill = np.array([1, 0])
    return make("broadcast", [const(fill, node.dtype)], node.shape, node.dtype)


def evaluate(nodes: list[Node], size: Callable[[Dim], int] = dims.largest) -> np.ndarray | None:
    """The value of the last of these, which are in order, if it follows from constants alone."""
    if not all(each.inputs or each.is_constant for each in nodes):
        return None
    values = {each: each.value for each in nodes if each.is_constant}
    for each in (each for each in nodes if each.inputs):
        values[each] = compute(each, [values[x] for x in each.inputs], size)
    return values[nodes[-1]]


def known_value(node: Node) -> np.ndarray | None:
    """Also of what `fold` leaves alone: constants behind a dequantize."""
    if node.op == "const":
        return node.value
    nodes = in_order([node])
    is_free = dims.symbols(dim for each in nodes for dim in each.shape)
    return None if is_free else evaluate(nodes)


def fold(node: Node) -> Node | None:
    """Dequantized weights are kept as they are, so that products can be recognized as int8."""
    if node.op in ("const", "input", "foreign", "kernel", "output"):
        return None
    if empty := _fold_empty(node):
        return empty
    is_free = dims.symbols([*node.shape, node.attrs.get("start", 0)])
    if is_free or any(each.op != "const" for each in node.inputs):
        return None
    if node.op == "dequantize" and node.inputs[0].dtype in ("int8", "uint8"):
        return None
    require(node.elements <= MOST_ELEMENTS, f"it makes a constant of {node.size} elements")
    if all(each.is_constant for each in node.inputs):
        return const(compute(node, [each.value for each in node.inputs]))
    folded = fold_sizes(node)
    return None if folded is None else const(folded, node.dtype)


def make(op: str, inputs: Sequence[Node], shape: Sequence[Dim], dtype: str, **attrs: Any) -> Node:
    node = Node(op, tuple(inputs), tuple(shape), dtype, attrs)
    folded = fold(node)
    if folded and op == "reshape":
        folded.magnitude = inputs[0].magnitude
    return folded or node


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        wide = [dim for dim in column if dim != 1]
        if len(set(wide)) > 1:
            require_equal(wide, f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(wide[0] if wide else 1)
    return tuple(result)


def elementwise(op: str, *operands: Node | float) -> Node:
    """Plain numbers take the type of the first tensor; of a `where`, the first after the condition."""
    first = 1 if op == "where" else 0
    dtype = next(each.dtype for each in operands[first:] if isinstance(each, Node))
    nodes = [each if isinstance(each, Node) else const(each, dtype) for each in operands]
    types = {node.dtype for node in nodes[first:]}
    require(len(types) == 1, f"the operands have different types, {' and '.join(sorted(types))}")
    shape = broadcast_shape(*(node.shape for node in nodes))
    return make(op, nodes, shape, "bool" if ELEMENTWISE[op].predicate else dtype)


add = partial(elementwise, "add")
subtract = partial(elementwise, "subtract")
multiply = partial(elementwise, "multiply")
divide = partial(elementwise, "divide")


def remake(node: Node, inputs: Sequence[Node], **attrs: Any) -> Node:
    """The same operator, shape and type, with other inputs and any of its attributes changed."""
    return make(node.op, inputs, node.shape, node.dtype, **node.attrs | attrs)


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else make("cast", [x], x.shape, dtype)


def sizes(entries: object, dtype: str = "int64") -> Node:
    """A constant of one size or several, which may have symbols."""
    return cast(const(np.array(entries, object)), dtype)


def squeeze_lone(x: Node) -> Node:
    return reshape(x, ()) if x.size == 1 else x


def centred(x: Node, zero: Node) -> Node:
    return subtract(cast(x, "int32"), cast(zero, "int32"))


def _with_params(op: str, x: Node, scale: Node, zero: Node, dtype: str) -> Node:
    scale, zero = squeeze_lone(scale), squeeze_lone(zero)
    fits = broadcast_shape(x.shape, scale.shape, zero.shape) == x.shape
    require(fits, f"the scale {scale.shape} or zero point {zero.shape} does not fit {x.shape}")
    return make(op, [x, scale, zero], x.shape, dtype)


def quantize(x: Node, scale: Node, zero: Node) -> Node:
    """The scale and zero point broadcast, so there is no axis."""
    return _with_params("quantize", cast(x, scale.dtype), scale, zero, zero.dtype)


def dequantize(x: Node, scale: Node, zero: Node) -> Node:
    require(x.dtype == zero.dtype, f"the tensor is {x.dtype}, but its zero point is {zero.dtype}")
    return _with_params("dequantize", x, scale, zero, scale.dtype)


def dynamic_quantize(x: Node) -> tuple[Node, Node, Node]:
    """The uint8 tensor, its scale and its zero point."""
    x = cast(x, "float32")
    scale, zero = split_params(make("dynamic_params", [x], (2,), "float32"))
    return quantize(x, scale, cast(zero, "uint8")), scale, cast(zero, "uint8")


def split_params(params: Node) -> tuple[Node, Node]:
    return reshape(slice_(params, 0, 0, 1), ()), reshape(slice_(params, 0, 1, 1), ())


def axis_of(x: Node, axis: int) -> int:
    require(-x.rank <= axis < x.rank, f"a tensor of rank {x.rank} has no axis {axis}")
    return axis % x.rank


def along(vector: Node, axis: int, x: Node) -> Node:
    """A vector, shaped to broadcast along one axis of x."""
    if vector.size == 1 or vector.rank != 1:
        return vector
    return reshape(vector, (vector.size, *(1,) * (x.rank - 1 - axis_of(x, axis))))


def resized(shape: Shape, axis: int, *extents: Dim) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    """One entry may be -1."""
    shape = tuple(shape)
    if -1 in shape:
        rest = dims.divide(x.size, dims.product(dim for dim in shape if dim != -1))
        shape = tuple(rest if dim == -1 and rest is not None else dim for dim in shape)
    if dims.product(shape) != x.size or -1 in shape:
        raise SizeError(f"cannot reshape {x.shape} to {shape}", (dims.product(shape), x.size))
    source = x.inputs[0] if x.op == "reshape" else x
    if shape in (x.shape, source.shape):
        return x if shape == x.shape else source
    return make("reshape", [source], shape, x.dtype)


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    axes = tuple(axis_of(x, int(axis)) for axis in axes)
    require(sorted(axes) == list(range(x.rank)), f"{axes} is no order of {x.rank} axes")
    if x.op == "transpose":
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    if axes == tuple(range(x.rank)):
        return x
    return make("transpose", [x], [x.shape[axis] for axis in axes], x.dtype, axes=axes)


def same_view(x: Node, view: Node) -> Node:
    """Does to x what a reshape or a transpose does to its input."""
    return reshape(x, view.shape) if view.op == "reshape" else transpose(x, view.attrs["axes"])


def swap_last(x: Node) -> Node:
    return transpose(x, (*range(x.rank - 2), -1, -2))


def to_nhwc(x: Node) -> Node:
    return transpose(x, (0, 2, 3, 1))


def to_nchw(x: Node) -> Node:
    return transpose(x, (0, 3, 1, 2))


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    shape = broadcast_shape(x.shape, tuple(shape))
    if dims.product(shape) == x.size != 0:
        return reshape(x, shape)
    if 0 in shape:
        return make("broadcast", [const(0, x.dtype)], shape, x.dtype)
    return make("broadcast", [x.inputs[0] if x.op == "broadcast" else x], shape, x.dtype)


def concat(parts: Sequence[Node], axis: int) -> Node:
    axis = axis_of(parts[0], axis)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    refusal = f"cannot join {parts} along axis {axis}"
    require(len({(part.rank, part.dtype) for part in parts}) == 1, refusal)
    for column in zip(*(resized(part.shape, axis) for part in parts), strict=True):
        require_equal(column, refusal)
    shape = resized(parts[0].shape, axis, sum((part.shape[axis] for part in parts), start=0))
    return parts[0] if len(parts) == 1 else make("concat", parts, shape, parts[0].dtype, axis=axis)


def slice_(x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    shape = resized(x.shape, axis, length)
    return make("slice", [x], shape, x.dtype, axis=axis, start=start, step=step)


def take(x: Node, indices: Node, axis: int) -> Node:
    axis = axis_of(x, axis)
    require(indices.dtype in ("int32", "int64"), f"indices cannot be {indices.dtype}")
    if indices.is_constant and indices.size != 0:
        reach = max(int(indices.value.max()) + 1, -int(indices.value.min()))
        require_size(reach <= dims.largest(x.shape[axis]), f"an index is past the end of {x.shape}")
    return make("take", [x, indices], resized(x.shape, axis, *indices.shape), x.dtype, axis=axis)


def pad(x: Node, widths: Sequence[tuple[int, int]], value: float) -> Node:
    shape = [dim + before + after for dim, (before, after) in zip(x.shape, widths, strict=True)]
    return make("pad", [x], shape, x.dtype, widths=tuple(widths), value=value)


def arange(length: Dim) -> Node:
    return make("arange", [], (length,), "int64")


def reduce(op: str, x: Node, axes: Sequence[int], keep: bool = True) -> Node:
    axes = tuple(sorted({axis_of(x, axis) for axis in axes}))
    kept = make(op, [x], [1 if i in axes else d for i, d in enumerate(x.shape)], x.dtype, axes=axes)
    return kept if keep else reshape(kept, [d for i, d in enumerate(x.shape) if i not in axes])


def scan(op: str, x: Node, axis: int) -> Node:
    """softmax or cumsum."""
    return make(op, [x], x.shape, x.dtype, axis=axis_of(x, axis))


def layer_norm(x: Node, gamma: Node, beta: Node, epsilon: float, op: str = "layer_norm") -> Node:
    """Over the last axis. An rms_norm keeps the mean; it lasts only until norms are fused."""
    gamma, beta = (broadcast(reshape(each, (-1,)), x.shape[-1:]) for each in (gamma, beta))
    return make(op, [x, gamma, beta], x.shape, x.dtype, epsilon=float(epsilon))


def batch_norm(x: Node, params: Sequence[Node], axis: int, epsilon: float) -> Node:
    gamma, beta, mean, variance = (along(each, axis, x) for each in params)
    gain = divide(gamma, elementwise("sqrt", add(variance, epsilon)))
    return add(multiply(x, gain), subtract(beta, multiply(mean, gain)))


def inverse_rms(x: Node, epsilon: float) -> Node:
    """1 / sqrt(mean(x * x) + epsilon), over the last axis."""
    return divide(1, elementwise("sqrt", add(reduce("mean", multiply(x, x), [-1]), epsilon)))


def matmul(a: Node, b: Node, *zeros: Node) -> Node:
    """As NumPy's. With zero points it is the int32 product of the two byte tensors, less them."""
    require(a.rank and b.rank, "a matrix product needs operands of rank 1 or more")
    left, right = with_rank(a, 2), reshape(b, (-1, 1)) if b.rank == 1 else b
    require_equal((left.shape[-1], right.shape[-2]), f"cannot multiply {a.shape} by {b.shape}")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    op, dtype = ("int_matmul", "int32") if zeros else ("matmul", a.dtype)
    out = make(op, [left, right, *zeros], (*batch, left.shape[-2], right.shape[-1]), dtype)
    return reshape(out, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


def _slide(x: Node, window: Window) -> Shape:
    require(x.rank == 4, "only images of one or two dimensions are supported")
    require_size(not dims.symbols(x.shape[3:]), "an image's channels must be fixed")
    extents = window.output(*x.shape[1:3])
    for extent in (*x.shape[1:3], *extents):
        if dims.may_be_zero(extent):
            message = f"the window {window.size} is larger than the image {x.shape[1:3]}"
            raise SizeError(message, (dims.maximum(extent, 1), extent))
    return (x.shape[0], *extents)


def conv(x: Node, w: Node, window: Window, groups: int, *zeros: Node) -> Node:
    """NHWC by OHWI. With zero points it is the int32 convolution of two byte tensors."""
    shape = (*_slide(x, window), w.shape[0])
    require(x.shape[3] == w.shape[3] * groups, f"filters {w.shape} do not fit images {x.shape}")
    op, dtype = ("int_conv", "int32") if zeros else ("conv", x.dtype)
    return make(op, [x, w, *zeros], shape, dtype, window=window, groups=groups)


def pool(op: str, x: Node, window: Window) -> Node:
    """max_pool or sum_pool, in NHWC."""
    return make(op, [x], (*_slide(x, window), x.shape[3]), x.dtype, window=window)
