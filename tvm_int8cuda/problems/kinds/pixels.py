"""A network's input, from planes of floats to the form that its first convolution reads."""

from dataclasses import dataclass

import numpy as np

from ...support.dims import Dim
from ..base import Arrays, Problem, Spec, middle, random_tensor, store
from ..window import Window

PIXEL_BYTES = 4


@dataclass(frozen=True)
class QuantizePixels(Problem):
    """NCHW to NHWC, padded with zeros all around and up to four channels, and then quantized.

    The scalars are the scale and the zero point.
    """

    op = "quantize_pixels"
    slots = ("x", "scalars", "out")

    images: Dim
    height: Dim
    width: Dim
    channels: int
    dtype: str  # of the result
    padding: tuple[int, int, int, int]  # top, left, bottom, right

    @property
    def _window(self) -> Window:
        return Window((1, 1), padding=self.padding)

    @property
    def inputs(self) -> dict[str, Spec]:
        planes = self.images, self.channels, self.height, self.width
        return {"x": Spec(planes, "float32"), "scalars": Spec((2,), "float32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        sides = self._window.output(self.height, self.width)
        return {"out": Spec((self.images, *sides, PIXEL_BYTES), self.dtype)}

    @property
    def sizes(self) -> dict[str, Dim]:
        return self._window.sizes((self.images, self.height, self.width, self.channels))

    def evaluate(self, operands: Arrays) -> Arrays:
        (top, left, bottom, right), (scale, zero) = self.padding, operands["scalars"]
        margins = (0, 0), (top, bottom), (left, right), (0, PIXEL_BYTES - self.channels)
        with np.errstate(over="ignore"):
            ratios = np.pad(operands["x"].transpose(0, 2, 3, 1), margins) / scale
        return {"out": store(ratios, self.dtype, zero)}

    def sample(self, rng: np.random.Generator) -> Arrays:
        # Values at ties, with a scale that is no power of two: only true division rounds them right.
        scale, normal = np.float32(0.017), random_tensor(self.inputs["x"], rng)
        scalars = np.array([scale, middle(self.dtype) - 7], "float32")
        return {"x": np.rint(normal * 120) / 2 * scale, "scalars": scalars}

    def __str__(self) -> str:
        return f"{' x '.join(map(str, self.inputs['x'].shape))} float32 > {self.dtype}"
