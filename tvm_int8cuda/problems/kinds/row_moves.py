"""Problems on whole rows: quantizing each, and packing those of real tokens."""

from dataclasses import dataclass, replace

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import Arrays, Problem, Spec, random_tensor
from ..rows import LIVE, RULE, live_only, quantize_groups, sample_operands, with_unwritten_rows


@dataclass(frozen=True)
class QuantizeRows(Problem):
    """x * factors as int8, with a scale for each `group` columns."""

    op = "quantize"
    slots = ("x", "factors", "rule", "live", "out", "scales")

    rows: Dim
    width: int
    group: int
    dtype: str
    smoothed: bool = False  # there are `factors`, one for each column
    ragged: bool = False

    @property
    def inputs(self) -> dict[str, Spec]:
        specs = {"x": Spec((self.rows, self.width), self.dtype), "rule": RULE}
        if self.smoothed:
            specs["factors"] = Spec((self.width,), "float32")
        return specs | ({"live": LIVE} if self.ragged else {})

    @property
    def outputs(self) -> dict[str, Spec]:
        scales = Spec((self.rows, self.width // self.group), "float32")
        return {"out": Spec((self.rows, self.width), "int8"), "scales": scales}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"rows": self.rows, "groups": self.width // self.group}

    def packed(self, rows: Dim) -> tuple["QuantizeRows", tuple[str, ...]] | None:
        return (replace(self, ragged=True), ("x",)) if self.rows == rows else None

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "QuantizeRows"]]]:
        return 0, [(0, replace(self.largest(), ragged=False))]

    def evaluate(self, operands: Arrays) -> Arrays:
        values = live_only(operands["x"], operands) * operands.get("factors", np.float32(1))
        out, scales = quantize_groups(values, self.group, operands["rule"])
        return with_unwritten_rows({"out": out, "scales": scales}, operands, self.rows)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng) | sample_operands(self.rows)
        drawn["x"][1:2] = 0
        return {name: drawn[name] for name in self.inputs}

    def __str__(self) -> str:
        shape = f"{self.rows} x {self.width} {'ragged ' if self.ragged else ''}{self.dtype}"
        return f"{shape} > int8, a scale for each {self.group}"


@dataclass(frozen=True)
class PlaceTokens(Problem):
    """Which rows of a padded batch are kept, and where they lie once they are packed.

    A token is kept if its mask is not 0. A sequence is kept whole if there is padding among its
    first `leading` or last `trailing` tokens, which are read and may attend to any other; or if
    there is a `largest_value`, and its mask has a value that is neither 0 nor from 1 to that.
    `places` lists the kept rows in order and then the others. Sequence b has its entries from
    starts[b] to starts[b + 1].
    """

    op = "place_tokens"
    slots = ("mask", "starts", "places", "live")

    batch: Dim
    length: Dim
    dtype: str
    leading: int = 0
    trailing: int = 0
    largest_value: int = 0

    @property
    def inputs(self) -> dict[str, Spec]:
        return {"mask": Spec((self.batch, self.length), self.dtype)}

    @property
    def outputs(self) -> dict[str, Spec]:
        starts, places = (Spec((n,), "int32") for n in (self.batch + 1, self.batch * self.length))
        return {"starts": starts, "places": places, "live": LIVE}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"batch": self.batch, "length": self.length}

    def kept(self, mask: np.ndarray) -> np.ndarray:
        real, at = mask != 0, np.arange(mask.shape[1])
        is_read = (at < self.leading) | (at >= len(at) - self.trailing)
        is_odd = ~((mask >= 1) & (mask <= self.largest_value)) & bool(self.largest_value)
        return real | np.where(real, is_odd, is_read).any(1, keepdims=True)

    def evaluate(self, operands: Arrays) -> Arrays:
        kept = self.kept(operands["mask"])
        starts = np.cumsum([0, *kept.sum(1)], dtype="int32")
        places = np.argsort(~kept.ravel(), kind="stable").astype("int32")
        return {"starts": starts, "places": places, "live": starts[-1:].copy()}

    def sample(self, rng: np.random.Generator) -> Arrays:
        batch, length = self.inputs["mask"].largest_shape
        mask = rng.random((batch, length)) < rng.uniform(-0.3, 1.3, (batch, 1))
        odd = rng.choice([-1, 0.5, 2], mask.shape) * (rng.random(mask.shape) < 0.2 / length)
        return {"mask": np.where(odd, odd, mask).astype("float32").astype(self.dtype)}

    def __str__(self) -> str:
        return f"{self.batch} x {self.length} {self.dtype}"


@dataclass(frozen=True)
class MoveRows(Problem):
    """Packs the live rows, or puts them back in their places with zeros between them."""

    op = "move_rows"
    slots = ("x", "places", "live", "out")

    rows: Dim
    width: int
    dtype: str
    unpacks: bool = False

    @property
    def inputs(self) -> dict[str, Spec]:
        return {"x": self.outputs["out"], "places": Spec((self.rows,), "int32"), "live": LIVE}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"out": Spec((self.rows, self.width), self.dtype)}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"rows": self.rows, "row_bytes": self.width * np.dtype(self.dtype).itemsize}

    def evaluate(self, operands: Arrays) -> Arrays:
        x, places = operands["x"], operands["places"]
        if self.unpacks:
            return {"out": live_only(x, operands)[np.argsort(places)]}
        return with_unwritten_rows({"out": x[places]}, operands, self.rows)

    def sample(self, rng: np.random.Generator) -> Arrays:
        return {
            "x": random_tensor(self.inputs["x"], rng),
            "places": rng.permutation(dims.largest(self.rows)).astype("int32"),
            "live": sample_operands(self.rows)["live"],
        }

    def __str__(self) -> str:
        result = "unpacked" if self.unpacks else "packed"
        return f"{self.rows} x {self.width} {self.dtype}, {result}"
