"""What happens to each head of Q, K and V between their projection and attention."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import BYTES, Arrays, Problem, Spec, enabled, middle, store
from ..rows import LIVE, live_only, sample_operands, with_unwritten_rows

PARTS = ("x0", "x1", "x2")


@runtime_checkable
class ReadsColumns(Protocol):
    """A problem whose first slots are each some columns of a tensor, which they may share."""

    @property
    def widths(self) -> tuple[int, ...]: ...

    @property
    def offsets(self) -> tuple[int, ...]: ...


def partners(head_size: int, rotary_size: int, interleaved: bool) -> np.ndarray:
    """The column that each is rotated with. Those past `rotary_size` have themselves."""
    columns = np.arange(head_size)
    turned = columns ^ 1 if interleaved else (columns + rotary_size // 2) % (rotary_size or 1)
    return np.where(columns < rotary_size, turned, columns)


class PartScalars(NamedTuple):
    zero: float = 0
    gain: float = 1
    out_zero: float = 0
    epsilon: float = 0


@dataclass(frozen=True)
class PrepareHeads(Problem):
    """Writes the heads of up to three parts side by side. Each has a row of PartScalars.
    Only the first `changed` parts have the norm and the rotation:

    x = part - zero
    x = norm(x) * affine[i, 0] + affine[i, 1]
    x = x * cos[position] + x[partners] * sin[position]
    out = store(x * gain)

    If it is ragged (see rows.py), places[row] is the row's b * length + position.
    """

    op = "heads"
    slots = (*PARTS, "affine", "cos", "sin", "scalars", "live", "places", "out")

    batch: Dim
    length: Dim
    head_size: int
    dtype: str
    out_dtype: str
    heads: tuple[int, ...]  # of each part, which is some columns of a tensor
    widths: tuple[int, ...]
    offsets: tuple[int, ...]
    changed: int = 0
    norm: str | None = None  # "rms", or "layer", which subtracts the mean first
    rotary_size: int = 0
    interleaved: bool = False
    tables: Dim = 1  # one pair for the whole batch, or one for each entry
    ragged: bool = False

    @property
    def needs_places(self) -> bool:
        return self.ragged and self.rotary_size > 0

    @property
    def inputs(self) -> dict[str, Spec]:
        specs = {
            name: Spec((self.batch, self.length, width), self.dtype)
            for name, width in zip(PARTS, self.widths, strict=False)
        }
        if self.norm:
            specs["affine"] = Spec((self.changed, 2, self.head_size), "float32")
        if self.rotary_size:
            table = self.tables, self.length, self.head_size
            specs["cos"] = specs["sin"] = Spec(table, "float32")
        if self.ragged:
            specs["live"] = LIVE
        if self.needs_places:
            specs["places"] = Spec((self.batch * self.length,), "int32")
        return specs | {"scalars": Spec((len(self.heads), 4), "float32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        width = sum(self.heads) * self.head_size
        return {"out": Spec((self.batch, self.length, width), self.out_dtype)}

    @property
    def sizes(self) -> dict[str, Dim]:
        by_part = {"heads": self.heads, "width": self.widths, "offset": self.offsets}
        return {
            "rows": self.batch * self.length,
            "table_rows": self.tables * self.length,
            **{f"{name}{i}": (*each, 0, 0)[i] for name, each in by_part.items() for i in range(3)},
        }

    def packed(self, rows: Dim) -> tuple["PrepareHeads", tuple[str, ...]] | None:
        fits = self.batch * self.length == rows
        return (replace(self, ragged=True), PARTS[: len(self.heads)]) if fits else None

    @property
    def traffic(self) -> int:
        out = self.outputs["out"]
        return out.largest_bytes + Spec(out.shape, self.dtype).largest_bytes

    def evaluate(self, operands: Arrays) -> Arrays:
        rows, size, parts = dims.largest(self.batch * self.length), self.head_size, []
        places = operands["places"] if self.needs_places else np.arange(rows)
        places = places % dims.largest(self.tables * self.length)
        for i, (heads, offset) in enumerate(zip(self.heads, self.offsets, strict=True)):
            zero, gain, out_zero, epsilon = operands["scalars"][i]
            columns = operands[PARTS[i]][..., offset : offset + heads * size].astype("float32")
            x = live_only(columns - zero, operands).reshape(rows, heads, size)
            if i < self.changed and self.norm:
                x = x - x.mean(-1, keepdims=True) if self.norm == "layer" else x
                with np.errstate(invalid="ignore"):
                    x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)
                x = x * operands["affine"][i, 0] + operands["affine"][i, 1]
            if i < self.changed and self.rotary_size:
                cos, sin = (operands[n].reshape(-1, 1, size)[places] for n in ("cos", "sin"))
                x = x * cos + x[..., partners(size, self.rotary_size, self.interleaved)] * sin
            parts.append(store(x * gain, self.out_dtype, out_zero))
        out = np.concatenate(parts, 1).reshape(self.outputs["out"].largest_shape)
        return with_unwritten_rows({"out": out}, operands, rows)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        drawn |= sample_operands(self.batch * self.length)
        drawn["places"] = rng.permutation(dims.largest(self.batch * self.length)).astype("int32")
        reads, writes = self.dtype in BYTES, self.out_dtype in BYTES
        for i, scalars in enumerate(drawn["scalars"]):
            spread = 74 if reads and not (self.norm and i < self.changed) else 1
            zeros = (middle(self.dtype) + i) * reads, (middle(self.out_dtype) - 3 * i) * writes
            scalars[:] = zeros[0], (31.7 + i if writes else 0.7) / spread, zeros[1], 0.01 * (i + 1)
        return {name: drawn[name] for name in self.inputs}

    def __str__(self) -> str:
        extents = self.batch, self.length, "+".join(map(str, self.heads)), self.head_size
        rotary = "interleaved_rotary" if self.interleaved else "rotary"
        flags = enabled(ragged=self.ragged)
        flags += enabled(**{f"{self.norm}_norm": self.norm, rotary: self.rotary_size})
        return " ".join([" x ".join(map(str, extents)), self.dtype, *flags, ">", self.out_dtype])
