"""What is known of the size of a tensor's values: see passes/precision."""

import math
from dataclasses import dataclass, replace

_HUGE = 1e60  # stands for infinity and NaN, so that arithmetic gives neither


@dataclass(frozen=True)
class Tolerance:
    """How much of a tensor its readers can do without."""

    ceiling: float = math.inf  # fp16's rounding shows if the root mean square is above this
    error: float = math.inf  # an error of this size in every value does not show
    fragile: bool = False  # they magnify small values, however large the others are

    def __and__(self, other: "Tolerance") -> "Tolerance":
        least = min(self.ceiling, other.ceiling), min(self.error, other.error)
        return Tolerance(*least, self.fragile or other.fragile)


@dataclass(frozen=True)
class Magnitude:
    """A value is the sum of three parts. An unbounded tensor's sizes are those for inputs of 1."""

    mean: float = 0  # an offset that all values share
    pattern: float = 0  # the root mean square of offsets that a column or a row shares
    spread: float = 0  # the same of the rest, which carries the information
    least: float = 0  # the root mean square if the model's float inputs are near 0
    peak: float = 0  # that of the channel with the largest values
    unbounded: bool = False  # it grows with a float input
    unrounded: bool = False  # and no quantizer came between, so any digit of it may matter
    filtered: bool = False  # a convolution came between
    tolerance: Tolerance | None = None

    @property
    def level(self) -> float:
        return math.hypot(self.mean, self.pattern)

    @property
    def usual(self) -> float:
        return math.hypot(self.mean, self.pattern, self.spread)

    def finite(self) -> "Magnitude":
        sizes = self.mean, self.pattern, self.spread, self.least, self.peak
        if all(abs(size) <= _HUGE for size in sizes):
            return self
        return replace(self, mean=0, pattern=_HUGE, spread=min(1, self.spread), least=0, peak=_HUGE)
