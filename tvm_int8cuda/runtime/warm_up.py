"""The calls that load a model's kernels and make its CUDA graphs."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..problems import Arrays
from ..support import dims
from ..support.dims import Symbol
from ..support.errors import Int8CudaError, unknown_name
from ..support.shape_text import Shapes, parse_shapes
from .signature import Signature

# kFrequent calls (executor/replay.cuh) give a shape its own graph, whose first launch is slow too.
_REPEATS = 5
Sizes = dict[Symbol, int]


def _limits(signature: Signature) -> Sizes:
    return {symbol: symbol.limit for symbol in signature.symbols}


def _shapes_at(signature: Signature, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(dims.substitute(dim, sizes) for dim in spec.shape)
        for name, spec in signature.inputs.items()
    }


def _asked_for(signature: Signature, shapes: Shapes) -> Sizes:
    """A dimension that is not given is at its limit."""
    sizes, whole = _limits(signature), {}
    by_index = {symbol.index: symbol for symbol in sizes}
    for name, shape in parse_shapes(shapes).items():
        if spec := signature.inputs.get(name):
            whole[name] = shape
            pairs = zip(spec.shape, shape, strict=False)
            sizes |= {symbol: size for dim, size in pairs for symbol in dims.symbols([dim])}
        elif name in signature.dimensions:
            if len(shape) != 1:
                raise Int8CudaError(f"{name!r} is one dimension. Give it one size.")
            sizes[by_index[signature.dimensions[name]]] = shape[0]
        elif name not in signature.unused:
            known = [*signature.inputs, *signature.dimensions]
            raise unknown_name(name, known, "input or free dimension")
    return signature.sizes(_shapes_at(signature, sizes) | whole)


def _sweep(sizes: Sizes) -> list[Sizes]:
    """Size picks the kernels, so each dimension in turn is halved down to its least."""
    found = [sizes]
    for symbol in sizes:
        place = len(symbol.values) - 1
        while place:
            place //= 2
            found.append(found[-1] | {symbol: symbol.values[place]})
    return found


def warm_up_calls(signature: Signature, shapes: Shapes | Sequence[Shapes]) -> list[Arrays]:
    if shapes is None:
        wanted = _sweep(_limits(signature))
    else:
        several = [shapes] if isinstance(shapes, str | Mapping) else shapes
        if not all(isinstance(each, str | Mapping) for each in several):
            raise Int8CudaError(
                f"cannot read the shapes {shapes!r}. Name the input, as in {{'input_ids': (8, 128)}}."
            )
        wanted = [_asked_for(signature, each) for each in several for _ in range(_REPEATS)]

    def filled(name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Ones are a full mask, and every table has a row 0."""
        value = np.array(name not in signature.table_rows, signature.inputs[name].dtype)
        return np.broadcast_to(value, shape)

    return [
        {name: filled(name, shape) for name, shape in _shapes_at(signature, sizes).items()}
        for sizes in wanted
    ]
