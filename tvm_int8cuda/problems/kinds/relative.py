"""DeBERTa's terms of attention: each query and each key times a vector for their distance."""

from dataclasses import dataclass, replace

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import BYTES, Arrays, Problem, Spec


@dataclass(frozen=True)
class RelativeScores(Problem):
    """For query i and key j of a head, with d = j - i + reach - 1:

    scores[i, j] = q[i]·for_q[d] * scalars[0] + k[j]·for_k[d] * scalars[1]

    If it is ragged, q and k are packed as for Attention. The scores keep their padded layout, and a
    token that is left out counts as zeros.
    """

    op = "relative"
    slots = ("q", "k", "for_q", "for_k", "scalars", "starts", "places", "scores")

    batch: Dim
    heads: int
    length: Dim
    head_size: int
    dtype: str
    reach: int  # the greatest length
    widths: tuple[int, int]  # q and k are some columns of a tensor, which they may share
    offsets: tuple[int, int]
    ragged: bool = False

    @property
    def inputs(self) -> dict[str, Spec]:
        table = Spec((self.heads, 2 * self.reach - 1, self.head_size), self.dtype)
        specs = {
            name: Spec((self.batch, self.length, width), self.dtype)
            for name, width in zip("qk", self.widths, strict=True)
        }
        if self.ragged:
            specs["starts"] = Spec((self.batch + 1,), "int32")
            specs["places"] = Spec((self.batch * self.length,), "int32")
        return specs | {"for_q": table, "for_k": table, "scalars": Spec((2,), "float32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {"scores": Spec((self.batch, self.heads, self.length, self.length), "float32")}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {
            **{name: getattr(self, name) for name in ("batch", "heads", "length", "reach")},
            **{f"{name}_width": width for name, width in zip("qk", self.widths, strict=True)},
            **{f"{name}_offset": at for name, at in zip("qk", self.offsets, strict=True)},
        }

    @property
    def operations(self) -> Dim:
        return 4 * self.head_size * dims.product(self.outputs["scores"].shape)

    def packed(self, rows: Dim) -> tuple["RelativeScores", tuple[str, ...]] | None:
        fits = self.batch * self.length == rows
        return (replace(self, ragged=True), ("q", "k")) if fits else None

    def _heads(self, operands: Arrays, name: str, offset: int) -> np.ndarray:
        columns = operands[name][..., offset : offset + self.heads * self.head_size]
        rows = columns.reshape(-1, self.heads, self.head_size).astype("float32")
        if self.ragged:
            live, packed, rows = operands["starts"][-1], rows, np.zeros_like(rows)
            rows[operands["places"][:live]] = packed[:live]
        return rows.reshape(*columns.shape[:2], *rows.shape[1:]).swapaxes(1, 2)

    def evaluate(self, operands: Arrays) -> Arrays:
        at = np.arange(dims.largest(self.length))
        distances = slice(self.reach - len(at), self.reach + len(at) - 1)
        by_q, by_k = (
            self._heads(operands, name, offset)
            @ operands[f"for_{name}"][:, distances].astype("float32").swapaxes(1, 2)
            * scale
            for name, offset, scale in zip("qk", self.offsets, operands["scalars"], strict=True)
        )
        diagonals = at - at[:, None] + len(at) - 1
        scores = by_q[:, :, at[:, None], diagonals] + by_k[:, :, at, diagonals]
        return {"scores": np.ascontiguousarray(scores)}

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        drawn["scalars"] = np.array([0.11, 0.07], "float32") / (74**2 if self.dtype in BYTES else 1)
        if self.ragged:
            real = rng.random(drawn["q"].shape[:2]) < 0.6
            drawn["starts"] = np.cumsum([0, *real.sum(1)]).astype("int32")
            drawn["places"] = np.argsort(~real.ravel(), kind="stable").astype("int32")
        return drawn

    def __str__(self) -> str:
        extents = self.batch, self.heads, self.length, self.length, self.head_size
        kind = f"ragged {self.dtype}" if self.ragged else self.dtype
        return f"{' x '.join(map(str, extents))} {kind} > float32"
