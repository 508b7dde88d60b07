"""Some of the patches that a convolution's filters meet, for rounding its weights with care."""

import numpy as np
import onnx_ir as ir

from ..rounding import Compensation

_MOST = 512


class Patches:
    """A fair draw from all samples, in a fixed amount of memory."""

    def __init__(self, conv: ir.Node) -> None:
        size = tuple(conv.inputs[1].const_value.shape)[2:]
        dilations = conv.attributes.get_ints("dilations") or [1] * len(size)
        self._taps = np.indices(size).reshape(len(size), -1) * np.array(dilations)[:, None]
        self._rng, self._lots = np.random.default_rng(0), np.zeros(0)
        self._kept = np.zeros((0, conv.inputs[1].const_value.shape[1], self._taps.shape[1]), "f4")
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # each trial asks for the same

    def add(self, images: np.ndarray) -> None:
        """Channels come first. A patch that reaches past an edge repeats that edge."""
        count, _, *size = images.shape
        lots = np.concatenate([self._lots, self._rng.random(count * int(np.prod(size)))])
        winners = np.sort(np.argsort(lots)[:_MOST])
        old, new = np.split(winners, [np.searchsorted(winners, len(self._lots))])
        image, *centres = np.unravel_index((new - len(self._lots))[:, None], (count, *size))
        places = (
            (centre + taps - taps.max() // 2).clip(0, side - 1)
            for centre, taps, side in zip(centres, self._taps, size, strict=True)
        )
        drawn = np.moveaxis(images, 1, -1)[(image, *places)].swapaxes(1, 2)
        self._kept, self._lots = np.concatenate([self._kept[old], drawn]), lots[winners]

    def rounded(self, filters: np.ndarray, scales: np.ndarray, divisors: np.ndarray) -> np.ndarray:
        """The filters in int8, for images whose channels have been divided by `divisors`."""
        if not (self._last and np.array_equal(self._last[0], scales)):
            rows = self._kept / divisors.astype("float32")[:, None]
            rounding = Compensation(rows.reshape(len(rows), -1))
            values = rounding(filters.reshape(len(filters), -1).T / scales)
            self._last = scales, np.ascontiguousarray(values.T).reshape(filters.shape)
        return self._last[1]
