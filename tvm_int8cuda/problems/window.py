"""The geometry of convolutions and pools."""

from dataclasses import dataclass

import numpy as np

from ..support import dims
from ..support.dims import Dim, Shape
from .elementwise import extremes

_SIZE_NAMES = (
    *("images", "height", "width", "channels", "out_height", "out_width", "rows", "columns"),
    *("stride_y", "stride_x", "dilation_y", "dilation_x", "top", "left", "bottom", "right"),
)


@dataclass(frozen=True)
class Part:
    """A run of the channels of a tensor that has `width` of them."""

    channels: int
    first: int
    width: int

    def of(self, tensor: np.ndarray) -> np.ndarray:
        return tensor[..., self.first : self.first + self.channels]

    def describe(self) -> str:
        return (
            str(self.width) if self.channels == self.width else f"{self.channels} of {self.width}"
        )


@dataclass(frozen=True)
class Window:
    """How a filter or a pool slides over an image. Pairs are (y, x)."""

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def reach(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def along(self, axis: int) -> "Window":
        """Its part that slides along y (0) or x (1) alone."""
        pairs = self.size, self.stride, self.dilation
        size, stride, dilation = ((1, x) if axis else (y, 1) for y, x in pairs)
        top, left, bottom, right = self.padding
        return Window(size, stride, dilation, (0, left, 0, right) if axis else (top, 0, bottom, 0))

    def output(self, height: Dim, width: Dim) -> tuple[Dim, Dim]:
        spans = (n + sum(self.padding[i::2]) - self.reach(i) for i, n in enumerate((height, width)))
        y, x = (dims.quotient(n + by, by) for n, by in zip(spans, self.stride, strict=True))
        return y, x

    def sizes(self, image: Shape) -> dict[str, Dim]:
        """For a launcher, over an NHWC image."""
        output = self.output(*image[1:3])
        numbers = *image, *output, *self.size, *self.stride, *self.dilation, *self.padding
        return dict(zip(_SIZE_NAMES, numbers, strict=True))

    def patches(self, image: np.ndarray, pad_value: float) -> np.ndarray:
        """NHWC to [N, out height, out width, filter height, filter width, C]."""
        top, left, bottom, right = self.padding
        margins = ((0, 0), (top, bottom), (left, right), (0, 0))
        padded = np.pad(image, margins, constant_values=pad_value)
        reach = self.reach(0), self.reach(1)
        views = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))
        (sy, sx), (dy, dx) = self.stride, self.dilation
        return views[:, ::sy, ::sx, :, ::dy, ::dx].transpose(0, 1, 2, 4, 5, 3)

    def maxima(self, image: np.ndarray) -> np.ndarray:
        lowest = extremes(image.dtype.name)[0]
        return self.patches(image, lowest).max((3, 4))
