"""What an activation's channels looked like on the samples, in a fixed amount of memory."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ...problems import Arrays
from ...support.errors import Int8CudaError
from ..network import Network, is_constant
from ..running import Runner
from ..samples.layout import real_positions, without_padding
from .patches import Patches

# A histogram's bins are the leading bits of a float: 8 for each octave from 2^-16 to 2^16.
_DROPPED_BITS, _FIRST_BIN, _BINS = 20, (127 - 16) * 8, 256
_BIN_SIZES = ((2 * (_FIRST_BIN + np.arange(_BINS, dtype="int32")) + 1) << 19).view("float32")

_LAYERS = ("MatMul", "Conv", "ConvTranspose")


class Statistics:
    """Only images get a histogram: a transformer needs its outliers, so they are never clipped."""

    def __init__(self, channels: int, is_image: bool) -> None:
        self.low, self.high = np.full(channels, np.inf), np.full(channels, -np.inf)
        self.mean, self._count = np.zeros(channels), 0
        self._histogram = np.zeros((channels, _BINS)) if is_image else None
        self.divisors = np.ones(channels)
        self.is_smoothed = False
        self.patches: dict[str, Patches] = {}  # by convolution

    def add(self, values: np.ndarray) -> None:
        """`values` has a row for each channel."""
        self.low = np.minimum(self.low, values.min(1))
        self.high = np.maximum(self.high, values.max(1))
        self._count += values.shape[1]
        self.mean += (values.mean(1) - self.mean) * values.shape[1] / self._count
        if self._histogram is not None:
            bins = (np.abs(values).view("int32") >> _DROPPED_BITS) - _FIRST_BIN
            bins = bins.clip(0, _BINS - 1) + _BINS * np.arange(len(values))[:, None]
            counts = np.bincount(bins.ravel(), minlength=self._histogram.size)
            self._histogram += counts.reshape(-1, _BINS)

    def peaks(self) -> np.ndarray:
        return np.maximum(self.high, -self.low)

    def rescale(self, shift: np.ndarray | float, divisors: np.ndarray | float) -> None:
        """Updates them to describe (x - shift) / divisors. Images have no shift."""
        self.low, self.high, self.mean = (
            (each - shift) / divisors for each in (self.low, self.high, self.mean)
        )
        self.divisors = self.divisors * divisors

    def limit(self, steps: int) -> float:
        """The magnitude to saturate at, for the least squared error with `steps` levels up to it."""
        peak = float(self.peaks().max())
        if self._histogram is None:
            return peak
        channel, place = np.nonzero(self._histogram[:, 1:])  # zeros have no error
        sizes = _BIN_SIZES[place + 1] / self.divisors[channel]
        counts = self._histogram[channel, place + 1]

        def error(limit: float) -> float:
            return counts @ (np.maximum(sizes - limit, 0) ** 2 + (limit / steps) ** 2 / 12)

        return min(peak * np.geomspace(1, 1 / 8, 25), key=error)


Seen = Mapping[tuple[str, bool], Statistics]


def _patches_of(x: ir.Value) -> dict[str, Patches]:
    convolutions = (n for n in x.consumers() if n.op_type == "Conv" and is_constant(n.inputs[1]))
    dense = (node for node in convolutions if node.attributes.get_int("group", 1) == 1)
    return {node.outputs[0].name: Patches(node) for node in dense}


def gather(net: Network, tensors: Iterable[tuple[str, bool]], feeds: Iterable[Arrays]) -> Seen:
    """A tensor's key is its name, and whether it is read as an image, with channels first.

    One in a branch that no sample takes is left out.
    """
    tensors = list(tensors)
    run = Runner(net, [name for name, _ in tensors])
    found: dict[tuple[str, bool], Statistics] = {}
    for feed in feeds:
        values, real = run(feed), real_positions(feed)
        for key in tensors:
            name, is_image = key
            if not (x := values[name]).size:
                continue
            rows = np.moveaxis(x, 1, -1) if is_image else x
            rows = without_padding(rows, real).reshape(-1, rows.shape[-1])
            if not rows.size:
                continue
            if key not in found:
                found[key] = Statistics(rows.shape[1], is_image)
                found[key].patches = _patches_of(net.values[name]) if is_image else {}
            if rows.size < x.size:  # a patch could reach into a sequence's padding
                found[key].patches.clear()
            for patches in found[key].patches.values():
                patches.add(x)
            with np.errstate(invalid="ignore", over="ignore"):
                found[key].add(rows.T)
            # What only a pool or a slice reads may hold anything.
            is_multiplied = any(n.op_type in _LAYERS for n in net.values[name].consumers())
            if is_multiplied and not np.isfinite(found[key].peaks().max()):
                raise Int8CudaError(
                    f"on a sample, the float model computes NaN or infinity in {name!r}. "
                    "Check the samples and the model."
                )
    return found
