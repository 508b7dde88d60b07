"""Dynamic quantization, as ONNX's DynamicQuantizeLinear defines it."""

from dataclasses import dataclass

import numpy as np

from ..support.dims import Dim
from .base import RANGE, Arrays, Problem, Spec, random_tensor, range_of, store


def dynamic_params(values: np.ndarray) -> np.ndarray:
    """The scale and zero point that map the values' range, and 0, onto uint8."""
    low, high = range_of(values)[0]
    scale = np.float32(1) if high == low else (high - low) / np.float32(255)
    return np.array([scale, min(np.rint(-low / scale), 255)], "float32")


@dataclass(frozen=True)
class FlatProblem(Problem):
    elements: Dim
    dtype: str

    @property
    def inputs(self) -> dict[str, Spec]:
        return {"x": Spec((self.elements,), self.dtype)}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"elements": self.elements}

    def sample(self, rng: np.random.Generator) -> Arrays:
        return {"x": random_tensor(self.inputs["x"], rng)}

    def __str__(self) -> str:
        return f"{self.elements} {self.dtype}"


@dataclass(frozen=True)
class FindRange(FlatProblem):
    op = "range"
    slots = ("x", "range")

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"range": RANGE}

    def evaluate(self, operands: Arrays) -> Arrays:
        return {"range": range_of(operands["x"])}


@dataclass(frozen=True)
class DynamicQuantize(FlatProblem):
    op = "quantize"
    slots = ("x", "range", "out", "params")

    @property
    def inputs(self) -> dict[str, Spec]:
        return super().inputs | {"range": RANGE}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.elements,), "uint8"), "params": Spec((2,), "float32")}

    def evaluate(self, operands: Arrays) -> Arrays:
        params = dynamic_params(operands["range"])
        out = store(operands["x"].astype("float32") / params[0], "uint8", params[1])
        return {"out": out, "params": params}

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        return drawn | {"range": rng.permuted(range_of(drawn["x"]), axis=0)}
