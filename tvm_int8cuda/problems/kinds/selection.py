"""Problems that choose places by value, or write to given places."""

from dataclasses import dataclass

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import Arrays, Problem, Spec

COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def best_first(x: np.ndarray) -> np.ndarray:
    """The places along the last axis, from NaN and the largest value down. Ties keep their order."""
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def tied_values(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    """Random values, of which many are equal and some are the type's extremes."""
    shape, dtype = spec.largest_shape, np.dtype(spec.dtype)
    if dtype.kind == "f":
        values = rng.standard_normal(shape).astype(dtype)
        odd = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 2, 2, -2, -2], dtype)
    else:
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, shape, dtype)
        odd = np.array([limits.min, limits.max, 0, 1], dtype)
    return np.where(rng.random(shape) < 0.05, rng.choice(odd, shape), values)


@dataclass(frozen=True)
class TopK(Problem):
    """The places of each row's k largest or smallest values, in order. NaN is the largest."""

    op = "top_k"
    slots = ("x", "out")

    rows: Dim
    length: Dim
    k: Dim
    dtype: str
    smallest: bool = False

    @property
    def inputs(self) -> dict[str, Spec]:
        return {"x": Spec((self.rows, self.length), self.dtype)}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.rows, self.k), "int64")}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"rows": self.rows, "length": self.length, "k": self.k}

    def evaluate(self, operands: Arrays) -> Arrays:
        x = operands["x"]
        order = np.argsort(x, kind="stable") if self.smallest else best_first(x)
        return {"out": np.array(order[:, : dims.largest(self.k)], "int64", order="C")}

    def sample(self, rng: np.random.Generator) -> Arrays:
        return {"x": tied_values(self.inputs["x"], rng)}

    def __str__(self) -> str:
        end = "smallest" if self.smallest else "largest"
        return f"{self.rows} x {self.length} {self.dtype}, the {self.k} {end}"


@dataclass(frozen=True)
class NonZero(Problem):
    """The places of the true flags in order, then those of the others, then how many are true."""

    op = "nonzero"
    slots = ("flags", "out")

    length: Dim

    @property
    def inputs(self) -> dict[str, Spec]:
        return {"flags": Spec((self.length,), "bool")}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.length + 1,), "int32")}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"length": self.length}

    def evaluate(self, operands: Arrays) -> Arrays:
        flags = operands["flags"]
        return {"out": np.append(np.argsort(~flags, kind="stable"), flags.sum()).astype("int32")}

    def sample(self, rng: np.random.Generator) -> Arrays:
        return {"flags": rng.random(dims.largest(self.length)) < 0.3}

    def __str__(self) -> str:
        return f"{self.length} flags"


@dataclass(frozen=True)
class Scatter(Problem):
    """x, with each row of `updates` combined into the row that `targets` names; -1 names none."""

    op = "scatter"
    slots = ("x", "targets", "updates", "out")

    rows: Dim
    width: Dim
    count: Dim
    dtype: str
    reduction: str

    @property
    def inputs(self) -> dict[str, Spec]:
        return {
            "x": self.outputs["out"],
            "targets": Spec((self.count,), "int32"),
            "updates": Spec((self.count, self.width), self.dtype),
        }

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.rows, self.width), self.dtype)}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"rows": self.rows, "width": self.width, "count": self.count}

    def evaluate(self, operands: Arrays) -> Arrays:
        out, targets = operands["x"].copy(), operands["targets"]
        counts = (targets >= 0) & (targets < len(out))
        with np.errstate(all="ignore"):
            COMBINERS[self.reduction].at(out, targets[counts], operands["updates"][counts])
        return {"out": out}

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = {
            name: (4 * rng.standard_normal(spec.largest_shape)).astype(spec.dtype)
            for name, spec in self.inputs.items()
        }
        targets = rng.integers(-1, dims.largest(self.rows), dims.largest(self.count), "int32")
        return drawn | {"targets": targets}

    def __str__(self) -> str:
        return f"{self.count} into {self.rows} x {self.width} {self.dtype}, {self.reduction}"
