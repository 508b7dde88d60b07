"""What each column of a tensor looked like on the samples."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ...problems import Arrays
from ...support.errors import Int8CudaError
from ..network import Network
from ..running import Runner
from ..samples.layout import real_positions, without_padding
from .parts import Change, Linear

# Tensors are scaled, column by column, until this one step suits them.
STEP = np.float32(1 / 16)
_MOST_ROWS = 512


class Columns:
    """Of the rows of a tensor, after a change."""

    def __init__(self, x: ir.Value, change: Change = np.asarray, keeps_rows: bool = False) -> None:
        self._kept: list[np.ndarray] | None = [] if keeps_rows else None
        self._stride = 1
        self.name, self._change, self._count = x.name, change, 0
        self.low, self.high = np.array(np.inf), np.array(-np.inf)
        self.mean, self._square = np.zeros(()), np.zeros(())

    def add(self, rows: np.ndarray) -> None:
        rows = self._change(rows)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        if self._kept is not None:
            self._kept += list(rows[-self._count % self._stride :: self._stride].copy())
            while len(self._kept) > _MOST_ROWS:
                self._kept, self._stride = [row.copy() for row in self._kept[::2]], 2 * self._stride
        self._count += len(rows)
        share = len(rows) / self._count
        self.mean = self.mean + (rows.mean(0) - self.mean) * share
        self._square = self._square + (np.square(rows).mean(0) - self._square) * share

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(self._square - self.mean**2, 0))

    def rows(self) -> np.ndarray:
        """Some hundreds, from all of the samples."""
        return np.array(self._kept)

    def reach(self, centre: np.ndarray | float) -> np.ndarray:
        """How far from `centre` each column went."""
        return np.maximum(self.high - centre, centre - self.low)


class Projection:
    """A linear layer's outputs, after a linear change."""

    def __init__(self, linear: Linear, change: Change = np.asarray) -> None:
        self._linear, self._change = linear, change
        self._inputs, self.outputs = Columns(linear.input), Columns(linear.output, change)
        self.watched = [self._inputs, self.outputs]

    def spreads(self, least: np.ndarray | float = 0) -> np.ndarray:
        """Each column's deviation, if the inputs varied independently, and by `least` or more.

        It also knows of the directions that no sample has taken.
        """
        weights = self._change(self._linear.weights)
        spreads = np.sqrt(
            np.square(np.maximum(self._inputs.deviation, least), dtype="float32")
            @ np.square(weights)
        )
        return np.maximum(spreads, max(1e-3 * spreads.max(), 1e-12))


def inverse_variance(rows: np.ndarray) -> np.ndarray:
    return 1 / (rows.var(-1, keepdims=True) + 1e-12)


class Observer:
    """Passes feeds on, and adds what the network makes of each to the columns."""

    def __init__(self, net: Network, watched: Sequence[Columns]) -> None:
        self._net, self._watched = net, watched

    def __call__(self, feeds: Iterable[Arrays]) -> Iterator[Arrays]:
        if not self._watched:
            yield from feeds
            return
        run = Runner(self._net, [each.name for each in self._watched])
        for feed in feeds:
            values, real = run(feed), real_positions(feed)
            for each in self._watched:
                rows = without_padding(x := values[each.name], real).reshape(-1, x.shape[-1])
                if not np.isfinite(rows).all():
                    raise Int8CudaError(
                        f"on a sample, the float model computes NaN or infinity in {each.name!r}. "
                        "Check the samples and the model."
                    )
                if rows.size:
                    each.add(rows)
            yield feed

    @property
    def has_seen_all(self) -> bool:
        return all(each.mean.ndim for each in self._watched)
