"""Bilinear sampling of images at given points, as deformable attention and warping do it."""

import itertools
from dataclasses import dataclass

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import Arrays, Problem, Spec


@dataclass(frozen=True)
class SampleGrid(Problem):
    """ONNX's GridSample in its linear mode, with a grid for each group of an image's channels.

    An image is `height * width` of the `pixels` in x, from `start` on. So the heads of each level
    of a pyramid are read where their projection left them.
    """

    op = "sample_grid"
    slots = ("x", "grid", "out")

    images: Dim
    pixels: Dim
    groups: Dim
    channels: Dim
    points: Dim
    start: Dim
    height: Dim
    width: Dim
    aligned: bool = False  # -1 and 1 are the centres of the outermost pixels, not their edges
    border: bool = False  # outside the image lie its nearest pixels, not zeros
    dtype: str = "float32"

    @property
    def inputs(self) -> dict[str, Spec]:
        return {
            "x": Spec((self.images, self.pixels, self.groups, self.channels), self.dtype),
            "grid": Spec((self.images, self.groups, self.points, 2), "float32"),
        }

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.images, self.groups, self.channels, self.points), "float32")}

    @property
    def sizes(self) -> dict[str, Dim]:
        names = "images", "pixels", "groups", "channels", "points", "start", "height", "width"
        return {name: getattr(self, name) for name in names}

    def _taps(self, position: np.ndarray, extent: int) -> list[tuple[np.ndarray, np.ndarray]]:
        at = (position + 1) * np.float32((extent - self.aligned) / 2)
        at = at if self.aligned else at - np.float32(0.5)
        at = np.clip(at, *((0, extent - 1) if self.border else (-1, extent)))
        low, taps = np.floor(at), []
        for pixel, weight in ((low, 1 - (at - low)), (low + 1, at - low)):
            inside = (pixel >= 0) & (pixel < extent)
            taps.append((np.where(inside, pixel, 0).astype("int64"), weight * inside))
        return taps

    def evaluate(self, operands: Arrays) -> Arrays:
        x, grid = operands["x"], operands["grid"]
        start, height, width = map(dims.largest, (self.start, self.height, self.width))
        image, group = np.arange(len(x))[:, None, None], np.arange(x.shape[2])[:, None]
        total = np.zeros((*grid.shape[:3], x.shape[3]), "float32")
        with np.errstate(all="ignore"):
            for (row, by_row), (column, by_column) in itertools.product(
                self._taps(grid[..., 1], height), self._taps(grid[..., 0], width)
            ):
                weight = (by_row * by_column)[..., None]
                read = x[image, start + row * width + column, group]
                total += np.where(weight != 0, weight * read, 0)
        return {"out": np.ascontiguousarray(total.swapaxes(2, 3))}

    def __str__(self) -> str:
        image = f"{self.images * self.groups} x {self.height} x {self.width} x {self.channels}"
        return f"{image} {self.dtype}, at {self.points} points"
