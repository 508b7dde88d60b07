"""Max pooling of bytes, in NHWC."""

from dataclasses import dataclass

from ...support.dims import Dim
from ..base import Arrays, Problem, Spec
from ..window import Window


@dataclass(frozen=True)
class MaxPool(Problem):
    op = "max_pool"
    slots = ("x", "out")

    images: Dim
    height: Dim
    width: Dim
    channels: int
    dtype: str
    window: Window

    @property
    def inputs(self) -> dict[str, Spec]:
        return {"x": Spec((self.images, self.height, self.width, self.channels), self.dtype)}

    @property
    def outputs(self) -> dict[str, Spec]:
        shape = self.images, *self.window.output(self.height, self.width), self.channels
        return {"out": Spec(shape, self.dtype)}

    @property
    def sizes(self) -> dict[str, Dim]:
        return self.window.sizes(self.inputs["x"].shape)

    def evaluate(self, operands: Arrays) -> Arrays:
        return {"out": self.window.maxima(operands["x"])}

    def __str__(self) -> str:
        image, (rows, columns) = " x ".join(map(str, self.inputs["x"].shape)), self.window.size
        return f"{image}, {rows}x{columns}/{self.window.stride[0]} {self.dtype}"
