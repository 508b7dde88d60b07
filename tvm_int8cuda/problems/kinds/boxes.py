"""Problems on a detector's boxes: suppressing those that overlap, and pooling what they cover."""

from dataclasses import dataclass

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import Arrays, Problem, Spec
from .selection import best_first


@dataclass(frozen=True)
class Suppress(Problem):
    """For each image and class, the boxes that non-maximum suppression keeps, and then -1.

    `thresholds` has the overlap above which a box goes, and the score at or below which it does
    (NaN for none). A box whose score is NaN is never kept.
    """

    op = "suppress"
    slots = ("boxes", "scores", "thresholds", "out")

    images: Dim
    classes: Dim
    length: Dim
    most: Dim
    centred: bool = False  # a box is its centre and its size, not two corners

    @property
    def inputs(self) -> dict[str, Spec]:
        return {
            "boxes": Spec((self.images, self.length, 4), "float32"),
            "scores": Spec((self.images, self.classes, self.length), "float32"),
            "thresholds": Spec((2,), "float32"),
        }

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.images, self.classes, self.most), "int32")}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {name: getattr(self, name) for name in ("images", "classes", "length", "most")}

    def _corners(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a, b = boxes[:, :2], boxes[:, 2:]
        return (a - b / 2, a + b / 2) if self.centred else (np.minimum(a, b), np.maximum(a, b))

    def evaluate(self, operands: Arrays) -> Arrays:
        out = np.full(self.outputs["out"].largest_shape, -1, "int32")
        most_overlap, least_score = operands["thresholds"]
        with np.errstate(all="ignore"):
            for image, kind in np.ndindex(out.shape[:2]):
                low, high = self._corners(operands["boxes"][image])
                areas, scores = (high - low).prod(1), operands["scores"][image, kind]
                left = best_first(scores)
                left = left[~np.isnan(scores[left]) & ~(scores[left] <= least_score)]
                for place in range(out.shape[2]):
                    if not left.size:
                        break
                    best, left = left[0], left[1:]
                    out[image, kind, place] = best
                    sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
                    shared = sides.prod(1)
                    overlap = shared / (areas[left] + areas[best] - shared)
                    left = left[~((sides > 0).all(1) & (overlap > most_overlap))]
        return {"out": out}

    def sample(self, rng: np.random.Generator) -> Arrays:
        shape = self.inputs["boxes"].largest_shape[:2]
        centres, sizes = rng.uniform(0, 100, (*shape, 2)), rng.uniform(-2, 20, (*shape, 2))
        halves = (centres, sizes) if self.centred else (centres - sizes / 2, centres + sizes / 2)
        scores = rng.standard_normal(self.inputs["scores"].largest_shape).round(2)
        scores[..., 3::97] = np.nan
        scores[:, 1::2] -= 3
        drawn = np.concatenate(halves, -1), scores, [0.3, np.nan if self.centred else -0.5]
        return {n: np.array(x, "float32") for n, x in zip(self.inputs, drawn, strict=True)}

    def __str__(self) -> str:
        return f"{self.images} x {self.classes} x {self.length} boxes, up to {self.most} each"


@dataclass(frozen=True)
class RoiAlign(Problem):
    """Pools bilinear samples of NHWC images in the bins of each region, as ONNX's RoiAlign does.

    A region is x1, y1, x2, y2 in pixels, and `owners` names its image. With `samples` of 0, a bin
    has about one for each pixel.
    """

    op = "roi_align"
    slots = ("x", "regions", "owners", "out")

    images: Dim
    height: Dim
    width: Dim
    channels: Dim
    count: Dim
    bins: tuple[int, int]
    samples: int = 0
    takes_max: bool = False
    widens: bool = False  # a region is at least a pixel wide and high

    @property
    def inputs(self) -> dict[str, Spec]:
        return {
            "x": Spec((self.images, self.height, self.width, self.channels), "float32"),
            "regions": Spec((self.count, 4), "float32"),
            "owners": Spec((self.count,), "int32"),
        }

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.count, *self.bins, self.channels), "float32")}

    @property
    def sizes(self) -> dict[str, Dim]:
        names = ("images", "height", "width", "channels", "count")
        bins = {"rows": self.bins[0], "columns": self.bins[1]}
        return {name: getattr(self, name) for name in names} | bins

    def _taps(
        self, start: np.float32, end: np.float32, bins: int, extent: int
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Along one axis, for each bin: the pixels that it reads, their weights, and its samples."""
        size = (np.maximum(end - start, 1) if self.widens else end - start) / np.float32(bins)
        count = np.float32(self.samples or np.ceil(size))
        starts, first = start + np.arange(bins, dtype="float32")[:, None] * size, np.float32(0)
        # A region may be far larger than the image. Only the samples near that are made.
        most = self.samples or 2 * extent + 8
        if count > most:
            first = np.fmax(np.fmin(np.floor((-1 - starts) / (size / count)) - 1, count - most), 0)
        steps = first + np.arange(int(np.fmin(np.fmax(count, 0), most)), dtype="float32")
        at = starts + (steps + np.float32(0.5)) * size / count
        inside = (at >= -1) & (at <= extent)
        at = np.where(inside, np.clip(at, 0, extent - 1), 0)
        pixels = np.hstack([np.floor(at), np.minimum(np.floor(at) + 1, extent - 1)]).astype("int64")
        weights = np.hstack([(1 - at % 1) * inside, at % 1 * inside])
        return pixels, weights, float(count)

    def evaluate(self, operands: Arrays) -> Arrays:
        out = np.zeros(self.outputs["out"].largest_shape, "float32")
        with np.errstate(all="ignore"):
            for i, (left, top, right, bottom) in enumerate(operands["regions"]):
                image = operands["x"][operands["owners"][i]]
                ys, by_y, rows = self._taps(top, bottom, self.bins[0], image.shape[0])
                xs, by_x, columns = self._taps(left, right, self.bins[1], image.shape[1])
                if ys.size and xs.size:
                    weights = (by_y[:, :, None, None] * by_x)[..., None]
                    terms = np.where(weights != 0, weights * image[ys[:, :, None, None], xs], 0)
                    mean = terms.sum((1, 3), "float64") / (rows * columns)
                    out[i] = terms.max((1, 3)) if self.takes_max else mean
        return {"out": out}

    def sample(self, rng: np.random.Generator) -> Arrays:
        count, extents = dims.largest(self.count), self.inputs["x"].largest_shape
        corners = np.sort(rng.uniform(-0.3, 1.3, (count, 2, 2)), 1) * extents[2:0:-1]
        corners[:1] = corners[:1, ::-1]
        corners[1:2] = [[-300, -200], [250, 400]]
        return super().sample(rng) | {
            "regions": corners.reshape(count, 4).astype("float32"),
            "owners": rng.integers(0, extents[0], count, "int32"),
        }

    def __str__(self) -> str:
        image = " x ".join(map(str, self.inputs["x"].shape))
        pooling = "max" if self.takes_max else "mean"
        return f"{self.count} regions of {image}, {self.bins[0]}x{self.bins[1]} {pooling}"
