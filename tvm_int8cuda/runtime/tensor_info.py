"""A model's inputs and outputs, as its users see them."""

from dataclasses import dataclass

from ..problems import Spec
from ..support import dims
from ..support.names import COUNTS
from .signature import Signature


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int | str, ...]  # a free dimension is its name, or a formula in those names
    dtype: str
    limits: tuple[int, ...]  # the largest size of each dimension


def describe(signature: Signature, specs: dict[str, Spec]) -> dict[str, TensorInfo]:
    names = {index: name for name, index in reversed(signature.dimensions.items())}

    def name_of(symbol: dims.Symbol) -> str:
        return names.get(symbol.index, str(symbol))

    def shown(dim: dims.Dim) -> int | str:
        whole = [name_of(each) for each in dims.symbols([dim]) if dims.variable(each) == dim]
        return dim if isinstance(dim, int) else whole[0] if whole else dims.spell(dim, name_of)

    def shape_of(name: str) -> tuple[int | str, ...]:
        return tuple(
            f"{name}[{axis}]" if (name, axis) in signature.counted else shown(dim)
            for axis, dim in enumerate(specs[name].shape)
        )

    return {
        name: TensorInfo(shape_of(name), spec.dtype, spec.largest_shape)
        for name, spec in specs.items()
        if name != COUNTS
    }
