"""From the shapes of a call's inputs to its symbols and the shapes of its outputs, quickly."""

import functools
from collections.abc import Sequence

from ..support import dims
from .signature import Signature

Extents = tuple[int, ...]


class Layouts:
    """Does the work of `Signature.sizes` faster, and calls it only for the error's message."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        inputs = [spec.shape for spec in signature.inputs.values()]
        outputs = [spec.shape for spec in signature.outputs.values()]
        self._symbols = dims.symbols(dim for shape in inputs for dim in shape)
        self._allowed = [symbol.values for symbol in self._symbols]
        variables = list(map(dims.variable, self._symbols))
        self._sources = [
            next((i, shape.index(each)) for i, shape in enumerate(inputs) if each in shape)
            for each in variables
        ]
        # Each dimension is a place in one table: the symbols, the numbers, then the formulas.
        others = dict.fromkeys(d for shape in inputs + outputs for d in shape if d not in variables)
        self._numbers = [dim for dim in others if isinstance(dim, int)]
        self._formulas = [dim for dim in others if not isinstance(dim, int)]
        table = [*variables, *self._numbers, *self._formulas]
        self._inputs, self._outputs = (
            [list(map(table.index, shape)) for shape in shapes] for shapes in (inputs, outputs)
        )
        self.of = functools.lru_cache(256)(self._of)

    def _of(self, *shapes: Sequence[int]) -> tuple[list[int], list[Extents]]:
        sizes = [shapes[i][axis] if axis < len(shapes[i]) else 0 for i, axis in self._sources]
        table = sizes + self._numbers
        if self._formulas:
            values = dict(zip(self._symbols, sizes, strict=True))
            table += [dims.substitute(formula, values) for formula in self._formulas]
        pick, fits = table.__getitem__, True
        for shape, places in zip(shapes, self._inputs, strict=True):
            fits = fits and shape == tuple(map(pick, places))
        for size, allowed in zip(sizes, self._allowed, strict=True):
            fits = fits and size in allowed
        if not fits:
            self._signature.sizes(
                dict(zip(self._signature.inputs, map(tuple, shapes), strict=True))
            )
            raise AssertionError(f"the signature takes {shapes}, and its layout does not")
        return sizes, [tuple(map(pick, places)) for places in self._outputs]
