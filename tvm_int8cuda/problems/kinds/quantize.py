"""Dynamic quantization, as ONNX's DynamicQuantizeLinear defines it."""

from dataclasses import dataclass, replace

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import RANGE, Arrays, Problem, Spec, random_tensor, range_of, store
from ..rows import LIVE, live_only, sample_operands, with_unwritten_rows


def dynamic_params(values: np.ndarray) -> np.ndarray:
    """The scale and zero point that map the values' range, and 0, onto uint8."""
    low, high = range_of(values)[0]
    with np.errstate(all="ignore"):
        scale = np.float32(1) if high == low else (high - low) / np.float32(255)
        return np.array([scale, np.fmin(np.rint(-low / scale), 255)], "float32")


@dataclass(frozen=True)
class FlatProblem(Problem):
    elements: Dim
    dtype: str
    ragged_width: int = 0  # if not 0, it is ragged (see rows.py), with rows of this many elements

    @property
    def inputs(self) -> dict[str, Spec]:
        specs = {"x": Spec((self.elements,), self.dtype)}
        return specs | ({"live": LIVE} if self.ragged_width else {})

    @property
    def rows(self) -> int:
        return dims.largest(self.elements) // self.ragged_width if self.ragged_width else 1

    def values(self, operands: Arrays) -> np.ndarray:
        return live_only(operands["x"].reshape(self.rows, -1), operands).ravel()

    def packed(self, rows: Dim) -> tuple["FlatProblem", tuple[str, ...]] | None:
        width = dims.divide(self.elements, rows)
        return (replace(self, ragged_width=width), ("x",)) if isinstance(width, int) else None

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "FlatProblem"]]]:
        return 0, [(0, replace(self.largest(), ragged_width=0))]

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"elements": self.elements, "ragged_width": self.ragged_width}

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = {"x": random_tensor(self.inputs["x"], rng)} | sample_operands(self.rows)
        return {name: array for name, array in drawn.items() if name in self.inputs}

    def __str__(self) -> str:
        return f"{self.elements} {'ragged ' if self.ragged_width else ''}{self.dtype}"


@dataclass(frozen=True)
class FindRange(FlatProblem):
    op = "range"
    slots = ("x", "range", "out", "params", "live")  # quantize.cuh holds both launchers

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"range": RANGE}

    def evaluate(self, operands: Arrays) -> Arrays:
        return {"range": range_of(self.values(operands))}


@dataclass(frozen=True)
class DynamicQuantize(FlatProblem):
    op = "quantize"
    slots = ("x", "range", "out", "params", "live")

    @property
    def inputs(self) -> dict[str, Spec]:
        return super().inputs | {"range": RANGE}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.elements,), "uint8"), "params": Spec((2,), "float32")}

    def evaluate(self, operands: Arrays) -> Arrays:
        params = dynamic_params(operands["range"])
        out = store(self.values(operands).astype("float32") / params[0], "uint8", params[1])
        return with_unwritten_rows({"out": out, "params": params}, operands, self.rows)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        return drawn | {"range": rng.permuted(range_of(drawn["x"]), axis=0)}
