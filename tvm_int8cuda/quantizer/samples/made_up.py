"""Inputs for a model that comes with no samples. They differ from each other as real ones do."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ...problems import Arrays
from ..network import Network, is_constant
from .layout import Layout

_SIZES = (24, 224, 16000)  # tried for the free axes: tokens, pixels, and sound
_MOST_VALUES, _LARGE_FEED = 2**23, 2**16
_MOVES = ("Cast", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Transpose", "Flatten", "Slice")


def _table_rows(x: ir.Value) -> int | None:
    """Of the smallest table that `x` is an index into."""
    found = []
    for node, place in x.uses():
        if node.op_type in _MOVES and place == 0:
            found.append(_table_rows(node.outputs[0]))
        elif node.op_type == "Gather" and place == 1 and is_constant(node.inputs[0]):
            found.append(node.inputs[0].const_value.shape[node.attributes.get_int("axis", 0)])
        elif node.op_type == "EmbedLayerNormalization" and (table := {0: 2, 1: 4, 8: 3}.get(place)):
            if is_constant(node.inputs[table]):
                found.append(node.inputs[table].const_value.shape[0])
    return min(filter(None, found), default=None)


def _field(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise at several scales. White noise alone would look the same to a model every time."""
    total = rng.standard_normal(shape, "float32") * rng.uniform(0.2, 1)
    for cells in 3, 8, 32:
        if max(shape, default=0) > 4 * cells:
            coarse = rng.standard_normal([min(size, cells) for size in shape], "float32")
            index = np.ix_(*(np.arange(size) * min(size, cells) // size for size in shape))
            total += coarse[index] * rng.uniform(0.2, 1)
    return total / (total.std() if total.size > 16 else 1)


def _values(rng: np.random.Generator, x: ir.Value, shape: tuple[int, ...]) -> np.ndarray:
    dtype, rows = x.dtype.numpy(), _table_rows(x)
    if rows and rows > 2:
        return rng.integers(0, rows, shape).astype(dtype)
    if rows:  # the types of tokens
        return np.zeros(shape, dtype)
    if dtype.name in ("int8", "uint8"):
        middle = 128 * (dtype.kind == "u")
        return (middle + (50 * _field(rng, shape)).clip(-128, 127)).astype(dtype)
    is_data = dtype.kind == "f" and "mask" not in x.name.lower()
    return np.asarray(_field(rng, shape) if is_data else np.ones(shape), dtype)


def _shapes(layout: Layout, first: int, rest: int, axis: int = 0) -> dict[str, tuple[int, ...]]:
    """Each input's free axis number `axis` gets the size `first`, unless its name has one already."""
    named: dict[str, int] = {}
    shapes = {}
    for name, declared in layout.shapes.items():
        free = [i for i, size in enumerate(declared or ()) if isinstance(size, str)]
        sizes = [first if i in free[axis : axis + 1] else rest for i in range(len(declared or ()))]
        shapes[name] = tuple(
            d if isinstance(d, int) else size if d == "?" else named.setdefault(d, size)
            for d, size in zip(declared or (), sizes, strict=True)
        )
    return shapes


def _largest(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return max(map(math.prod, shapes.values()), default=0)


def drawn(
    net: Network, layout: Layout, shapes: Mapping[str, tuple[int, ...]], count: int, seed: int = 0
) -> list[Arrays]:
    rng = np.random.default_rng(seed)
    feeds = (
        {x.name: _values(rng, x, shapes[x.name]) for x in net.graph.inputs} for _ in range(count)
    )
    return list(map(layout.unpadded, feeds))


def _is_batch(net: Network, layout: Layout, size: int) -> bool:
    """Whether the first free axis is."""
    one, two = (_shapes(layout, count, size) for count in (1, 2))
    steps = {name: np.subtract(two[name], one[name]) for name in one}
    axes = {name: int(each.argmax()) for name, each in steps.items() if each.any()}
    return bool(axes and layout.as_batch(drawn(net, layout, two, 1)[0], axes))


def made_up(net: Network, layout: Layout, count: int = 16, seed: int = 0) -> list[Arrays]:
    """Half as many if they are large, and none if the model takes none of the shapes tried."""
    is_image = any(len(shape or ()) > 3 for shape in layout.shapes.values())
    for size in _SIZES[is_image:] + _SIZES[:is_image]:
        first, second = (_shapes(layout, 1, size, axis) for axis in (0, 1))
        if min(map(_largest, (first, second))) > _MOST_VALUES:
            continue
        for shapes in (first, second) if _is_batch(net, layout, size) else (second, first):
            if _largest(shapes) <= _MOST_VALUES and layout.outputs(
                drawn(net, layout, shapes, 1)[0]
            ):
                return drawn(
                    net, layout, shapes, count // (1 + (_largest(shapes) > _LARGE_FEED)), seed
                )
    return []
