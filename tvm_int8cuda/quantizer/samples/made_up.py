"""Inputs for a model that comes with no samples. They differ from each other as real ones do."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ...problems import Arrays
from ..network import Network, is_constant
from .layout import Layout

_SIZES = (24, 8, 224, 16000)  # tried for the free axes: tokens, fewer, pixels, and sound
_MOST_VALUES, _LARGE_FEED = 2**23, 2**16
_HUGE_FEED, _LEAST_SIGNAL = 200_000, 1000  # values
_TOKENS = 2000  # to calibrate on
_LENGTHS = {8: 12, 24: 20, 64: 8, 128: 4, 400: 1}  # how many texts of each
_MARKS = (101, 102), (0, 2), (101, 102), (0, 2), (1, 2), (0, 2), (101, 102), (-2, -1), (2, 1)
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


def _is_batch(net: Network, layout: Layout, size: int, axis: int) -> bool:
    """Whether the free axis with this number is."""
    one, two = (_shapes(layout, count, size, axis) for count in (1, 2))
    steps = {name: np.subtract(two[name], one[name]) for name in one}
    axes = {name: int(each.argmax()) for name, each in steps.items() if each.any()}
    is_small = _largest(one) <= _MOST_VALUES
    return bool(axes and is_small and layout.as_batch(drawn(net, layout, two, 1)[0], axes))


def _taken_size(net: Network, layout: Layout) -> tuple[int, int] | None:
    """A size that the model takes on its free axes, and which of those gets 1 as the batch."""
    is_image = any(len(shape or ()) > 3 for shape in layout.shapes.values())

    def takes(size: int, axis: int) -> bool:
        shapes = _shapes(layout, 1, size, axis)
        is_small = _largest(shapes) <= _MOST_VALUES
        return is_small and bool(layout.outputs(drawn(net, layout, shapes, 1)[0]))

    for size in (_SIZES[2], *_SIZES[:2]) if is_image else _SIZES:
        for axis in 0, 1:
            if _is_batch(net, layout, size, axis):
                return size, axis
        # With no batch found, a size that only one axis takes may be a length past the model's limit.
        axes = [axis for axis in (1, 0) if takes(size, axis)]
        if len(axes) == 2 or (axes and size != _SIZES[0]):
            return size, axes[0]
    return None


def made_up(net: Network, layout: Layout, count: int = 16, seed: int = 0) -> list[Arrays]:
    """Half as many if they are large, and none if the model takes none of the shapes tried."""
    if not (found := _taken_size(net, layout)):
        return []
    shapes = _shapes(layout, 1, *found)
    return drawn(net, layout, shapes, count // (1 + (_largest(shapes) > _LARGE_FEED)), seed)


def _like_text(rng: np.random.Generator, ids: np.ndarray, rows: int, nth: int) -> None:
    """Vocabularies list the most frequent tokens first: BERT's from 996 on, and others' from 0.

    A model's largest values are on the tokens that mark a text's ends, so each usual pair has a turn.
    """
    first = 996 if nth % 2 == 0 and rows > 2000 else 0
    frequent = first + np.exp(rng.uniform(0, np.log(rows - first), ids.shape)).astype("int64") - 1
    np.copyto(ids, frequent, "unsafe", where=rng.random(ids.shape) < 0.75)
    start, end = (mark % rows for mark in _MARKS[nth % len(_MARKS)])
    ids[..., 0], ids[..., -1] = start, end
    if nth % 3 == 0:
        ids[..., ids.shape[-1] // 2 - 1] = end


def _like_signal(rng: np.random.Generator, x: np.ndarray, nth: int) -> None:
    """Pictures and sounds are smooth in places, and have blank stretches."""
    spectrum = np.fft.fftn(rng.standard_normal(x.shape))
    frequencies = np.meshgrid(*map(np.fft.fftfreq, x.shape), indexing="ij", sparse=True)
    falloff = sum(size > 1 for size in x.shape) * (0.5, 0.75, 0.6, 0.9)[nth % 4]
    field = np.fft.ifftn(
        spectrum / (np.sqrt(sum(f**2 for f in frequencies)) + 0.004) ** falloff
    ).real
    field = (field - field.mean()) / field.std()
    x[...] = np.round(1.5 * field) / 1.5 if nth % 2 else field
    if nth % 4 in (1, 2):
        x /= 2
    if nth % 4 >= 2:
        np.maximum(x, -0.5, out=x)
        x[..., x.shape[-1] * 3 // 5 :] = -0.5


def varied(net: Network, layout: Layout) -> list[Arrays]:
    """Inputs that try to reach all that real ones do. They are not those of `made_up`."""
    if not (found := _taken_size(net, layout)):
        return []
    usual, tables = _shapes(layout, 1, *found), {x.name: _table_rows(x) for x in net.graph.inputs}
    if not any(tables.values()):
        feeds = drawn(net, layout, usual, 4 if _largest(usual) > _HUGE_FEED else 8, seed=1)
    elif usual == _shapes(layout, 1, found[0] + 1, found[1]):
        feeds = drawn(net, layout, usual, int(np.clip(_TOKENS // _largest(usual), 8, 64)), seed=1)
    else:
        feeds = drawn(net, layout, usual, _LENGTHS[_SIZES[0]], seed=1)
        for length in sorted(set(_LENGTHS) - {found[0]}):
            more = drawn(
                net, layout, _shapes(layout, 1, length, found[1]), _LENGTHS[length], length
            )
            feeds += more if layout.outputs(more[0]) else []
    rng = np.random.default_rng(1)
    for nth, feed in enumerate(feeds):
        for name, x in feed.items():
            rows = tables[name] or 0
            if rows > 2 and x.ndim and x.size > 2:
                _like_text(rng, x if x.shape[-1] > 1 else x.T, rows, nth)
            elif rows == 2 and x.ndim and nth % 3 == 0:  # the second text of a pair
                x[..., x.shape[-1] // 2 :] = 1
            elif x.dtype.kind == "f" and x.size > _LEAST_SIGNAL and np.ptp(x) > 0:
                _like_signal(rng, x, nth)
    return feeds
