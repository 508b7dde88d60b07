"""How close an int8 model's outputs are to the float model's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..problems import Arrays
from ..support.errors import Int8CudaError
from .network import Network
from .running import Padding, Runner, without_padding

_MIN_VALUES = 16  # samples with fewer, such as scores, are joined and compared as one vector


@dataclass(frozen=True)
class Cosine:
    """Cosine similarity, summarized over the samples."""

    mean: float
    least: float
    uncertainty: float  # two standard errors of the mean


def dot_products(have: np.ndarray, want: np.ndarray, real: np.ndarray | None) -> list[float]:
    """All that a cosine needs: the three dot products, and the number of values."""
    if have.shape != want.shape:  # such as detections, of which there are now more or fewer
        return [0, 1, 1, want.size]
    x, y = (
        np.nan_to_num(without_padding(each, real).astype("float64").ravel()).clip(-1e30, 1e30)
        for each in (have, want)
    )
    return [x @ y, x @ x, y @ y, y.size]


def cosine_of(samples: Sequence[Sequence[float]]) -> Cosine:
    table = np.array(samples)
    if table[:, 3].max() < _MIN_VALUES:
        table = table.sum(0, keepdims=True)
    both, mine, theirs, _ = table.T
    cosines = np.where(mine + theirs == 0, 1, both / np.maximum(np.sqrt(mine * theirs), 1e-300))
    error = cosines.std() / max(len(cosines) - 1, 1) ** 0.5
    return Cosine(float(cosines.mean()), float(cosines.min()), float(2 * error))


def float_outputs(values: Arrays) -> Arrays:
    """Indices and flags have no cosine, and count only if there is nothing else."""
    arrays = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
    if not arrays:
        raise Int8CudaError("none of the model's outputs is a tensor. Export it with one.")
    return {name: x for name, x in arrays.items() if x.dtype.kind == "f"} or arrays


class Evaluator:
    """Compares networks with the float one, on a few samples."""

    def __init__(self, net: Network, feeds: Iterable[Arrays]) -> None:
        run, padding = Runner(net), Padding(net)
        self._cases = [(f, padding.real_positions(f), float_outputs(run(f))) for f in feeds]

    def worst(self, net: Network) -> Cosine:
        """The cosine of the output that is furthest off."""
        run = Runner(net)
        found: dict[str, list[list[float]]] = {}
        for feed, real, expected in self._cases:
            outputs = run(feed)
            for name, want in expected.items():
                found.setdefault(name, []).append(dot_products(outputs[name], want, real))
        return min(map(cosine_of, found.values()), key=lambda cosine: cosine.mean)
