"""The inputs to verify a model on."""

import dataclasses

import numpy as np

from ...problems import Arrays, Spec
from ...runtime.ragged import ragged_masks
from ...runtime.signature import Signature
from ...support import dims

Shapes = dict[str, tuple[int, ...]]


def shapes_of(inputs: Arrays) -> Shapes:
    return {name: array.shape for name, array in inputs.items()}


def _shapes_to_try(signature: Signature) -> list[Shapes]:
    """A medium size, both extremes, and a batch of one long sample. Each may get other kernels."""
    free = dims.symbols(dim for spec in signature.inputs.values() for dim in spec.shape)
    ranges = [symbol.values for symbol in free]
    middle = [each[min(len(each) * 2 // 5 + 1, len(each) - 1)] for each in ranges]
    least, largest = ([each[end] for each in ranges] for end in (0, -1))
    return [
        {
            name: tuple(dims.substitute(d, dict(zip(free, sizes, strict=True))) for d in spec.shape)
            for name, spec in signature.inputs.items()
        }
        for sizes in (middle, largest, least[:1] + largest[1:], least)
    ]


def _made_up(signature: Signature, shapes: Shapes) -> Arrays:
    specs = {name: Spec(shapes[name], spec.dtype) for name, spec in signature.inputs.items()}
    inputs = dataclasses.replace(signature, inputs=specs).sample()
    return inputs | ragged_masks(signature, inputs)


def _resized(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array


def cases_for(signature: Signature, given: Arrays | None) -> list[Arrays]:
    """The given inputs, and those cut or repeated to other shapes; or else random, padded ones."""
    cases = [signature.host_arrays(given)] if given else []
    for shapes in _shapes_to_try(signature):
        if shapes in map(shapes_of, cases):
            continue
        resized = given and {name: _resized(cases[0][name], shapes[name]) for name in shapes}
        cases.append(resized or _made_up(signature, shapes))
    return cases
