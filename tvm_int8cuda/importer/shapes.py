"""Applying --shapes and --max-shapes to a model's inputs."""

from collections.abc import Sequence

import numpy as np
import onnx

from ..graph import ops
from ..graph.ir import Node
from ..support.dims import Dim, Symbol, largest, period, substitute, symbols, variable
from ..support.errors import Int8CudaError, unknown_name
from ..support.shape_text import Shapes, parse_shapes
from .operator import TYPES

MOST_INPUT_ELEMENTS = 2**31
_LARGEST_MULTIPLE, _MOST_TRIED = 512, 2**20  # of a free size, and of its values


def declared_dimensions(value: onnx.ValueInfoProto, given_rank: int | None) -> list[int | str]:
    """Each dimension's size, or its name if it is free."""
    tensor = value.type.tensor_type
    if tensor.elem_type not in TYPES:
        raise Int8CudaError(f"input {value.name!r} is not a tensor of a supported type. Remove it.")
    if not tensor.HasField("shape"):
        return [f"{value.name}[{axis}]" for axis in range(1 if given_rank is None else given_rank)]
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param.strip("?") or f"{value.name}[{axis}]"
        for axis, dim in enumerate(tensor.shape.dim)
    ]


def sizes_by_dimension(
    given: dict[str, tuple[int, ...]], declared: dict[str, list[int | str]]
) -> dict[str, int]:
    free = list(dict.fromkeys(d for dims in declared.values() for d in dims if isinstance(d, str)))
    sizes: dict[str, int] = {}
    for name, shape in given.items():
        if name not in declared and name not in free:
            raise unknown_name(name, [*declared, *free], "input or free dimension")
        dims = declared.get(name, [name])
        fixed = [d if isinstance(d, int) else s for d, s in zip(dims, shape, strict=False)]
        if len(dims) != len(shape) or tuple(fixed) != shape:
            raise Int8CudaError(
                f"the shape {shape} does not fit {name!r}, which the model declares as {dims}. "
                "Give that rank, and keep the fixed sizes."
            )
        for dim, size in zip(dims, shape, strict=True):
            if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                raise Int8CudaError(
                    f"{dim!r} is given as both {sizes[dim]} and {size}. Use one size."
                )
    return sizes


def input_nodes(
    values: list[onnx.ValueInfoProto], shapes: Shapes, max_shapes: Shapes
) -> dict[str, Node]:
    """A dimension in `shapes` is fixed; one that is only in `max_shapes` becomes a symbol."""
    fixed, limits = parse_shapes(shapes), parse_shapes(max_shapes)
    ranks = {name: len(shape) for name, shape in (limits | fixed).items()}
    declared = {value.name: declared_dimensions(value, ranks.get(value.name)) for value in values}
    sizes: dict[int | str, Dim] = {
        name: variable(Symbol(index, limit)) if limit > 1 else 1
        for index, (name, limit) in enumerate(sizes_by_dimension(limits, declared).items())
    }
    sizes.update(sizes_by_dimension(fixed, declared).items())
    unset = [d for dims in declared.values() for d in dims if isinstance(d, str) and d not in sizes]
    if unset := list(dict.fromkeys(unset)):
        example = ",".join(f"{name}={128 if i else 1}" for i, name in enumerate(unset))
        raise Int8CudaError(
            f"the model leaves {', '.join(unset)} free. Set it with --shapes '{example}', "
            "or give upper limits with --max-shapes."
        )
    nodes = {}
    for value in values:
        shape = tuple(d if isinstance(d, int) else sizes[d] for d in declared[value.name])
        nodes[value.name] = ops.placeholder(shape, TYPES[value.type.tensor_type.elem_type])
        if largest(nodes[value.name].size) >= MOST_INPUT_ELEMENTS:
            raise Int8CudaError(
                f"input {value.name!r} is over the limit of 2^31 elements. Use smaller shapes."
            )
    return nodes


def _narrowed(difference: Dim) -> tuple[Symbol, Symbol] | None:
    """A symbol, and the same with only those values at which the difference is 0.

    So a U-Net takes multiples of its total stride, and no network an image smaller than its filters.
    """
    if len(found := symbols([difference])) != 1:
        return None
    old = found[0]
    sizes = np.array(old.values[:_MOST_TRIED])
    failing = sizes[substitute(difference, {old: sizes}, np.maximum) != 0]
    for multiple in range(old.multiple, min(old.limit, _LARGEST_MULTIPLE) + 1, old.multiple):
        if period(difference) % (multiple // old.multiple):  # it would fit only by chance
            continue
        too_small = max(failing[failing % multiple == 0], default=old.least - 1)
        least, limit = (int(too_small) // multiple + 1) * multiple, old.limit // multiple * multiple
        new = Symbol(old.index, limit, least, multiple)
        loses_none = len(new.values) >= len(old.values) - len(failing)
        if new != old and least <= limit and (loses_none or least <= sizes[-1] // 2):
            return old, new
    return None


def equated(inputs: dict[str, Node], unequal: Sequence[Dim]) -> dict[str, Node] | None:
    """The inputs with one symbol fewer or narrower, if that can make two sizes equal."""
    if not unequal:
        return None
    left, right = (symbols([size]) for size in unequal)
    only_left, only_right = [s for s in left if s not in right], [s for s in right if s not in left]
    new: Dim
    if narrower := _narrowed(unequal[0] - unequal[1]):
        old, new = narrower[0], variable(narrower[1])
    elif only_left and len(only_left) == len(only_right):
        kept, old = sorted((only_left[0], only_right[0]), key=lambda s: (s.limit, s.index))
        new = variable(kept)
    elif left and tuple(unequal) == (variable(left[0]), 1):
        old, new = left[0], 1
    else:
        return None
    return {
        name: ops.placeholder(tuple(new if d == variable(old) else d for d in x.shape), x.dtype)
        for name, x in inputs.items()
    }
