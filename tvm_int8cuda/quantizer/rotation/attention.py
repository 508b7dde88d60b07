"""Evening out attention's result, so that it fits one fixed scale.

Attention averages rows of V, so a rotation, an offset and a factor for each column pass through it.
They fold into V's layer, and their inverse into the layer after attention.
"""

import numpy as np

from ..network import Network
from .bases import in_blocks, signed_hadamard
from .heads import Attention
from .ranges import STEP, Columns, Projection

# A column's range is the larger of its peak with a margin, and a multiple of V's spread.
_MARGIN, _SPREADS = 1.5, 3.2


class EvenedAttention:
    def __init__(self, attention: Attention, least_deviations: np.ndarray | float) -> None:
        """`least_deviations` are what the inputs of V's layer are taken to vary by, at least."""
        self._least = least_deviations
        self._attention, self.site = attention, attention.out.site
        self._rotation = rotation = signed_hadamard(attention.heads.shape[1])
        self.seen = Columns(
            attention.out.input, lambda rows: in_blocks(rows, rotation), keeps_rows=True
        )
        self._values = Projection(
            attention.v, lambda rows: in_blocks(rows[:, attention.heads.ravel()], rotation)
        )
        self.watched = [self.seen, *self._values.watched]

    def _centres_and_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column of V's heads, which several of Q's may read."""
        heads, sources = self._attention.heads, self._attention.sources
        centres = np.bincount(sources, self.seen.mean) / np.bincount(sources)
        reach = np.zeros(heads.size)
        np.maximum.at(reach, sources, self.seen.reach(centres[sources]))
        # A few samples understate a column's reach, so none gets less than is usual in its head.
        by_head = reach.reshape(heads.shape)
        usual = np.quantile(by_head, 0.75, axis=1, keepdims=True)
        ranges = np.maximum(by_head, usual).ravel() * _MARGIN
        ranges = np.maximum(ranges, _SPREADS * self._values.spreads(self._least))
        return centres, np.maximum(ranges, max(1e-2 * ranges.max(), 1e-12))

    def rewrite(self, net: Network) -> np.ndarray:
        """Returns some of attention's new results."""
        attention, rotation = self._attention, self._rotation
        columns, sources = attention.heads.ravel(), attention.sources
        centres, ranges = self._centres_and_ranges()
        units = (ranges / (127 * STEP)).astype("float32")

        def evened(rows: np.ndarray) -> np.ndarray:
            rows = rows.copy()
            rows[:, columns] = in_blocks(rows[:, columns], rotation) / units
            return rows

        def undone(weights: np.ndarray) -> np.ndarray:
            by_head = weights.reshape(-1, len(rotation), weights.shape[1])
            return (rotation.T @ by_head).reshape(weights.shape) * units[sources, None]

        offset = np.zeros(attention.v.columns)
        offset[columns] = -centres / units
        attention.v.write_through(net, evened, offset)
        attention.out.read_through(net, undone, in_blocks(centres[sources], rotation.T))
        return (self.seen.rows() - centres[sources]) / units[sources]
