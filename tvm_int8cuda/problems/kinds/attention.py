"""Scaled dot-product attention, reading and writing tensors laid out as [batch, token, feature]."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import BYTES, RANGE, Arrays, Problem, Spec, enabled, middle, range_of, rungs, store
from ..grid_terms import Grid, grid_terms, table_shape
from ..rows import with_unwritten_rows

# Unquantized probabilities are scaled by this, which keeps small ones normal in fp16.
FLOAT_PROBABILITY_GAIN = 4096.0
UNBOUNDED = 2**29  # a side of a band that no sequence reaches


def _band_name(before: int, after: int) -> str:
    return "causal" if (before, after) == (UNBOUNDED, 0) else f"window({before},{after})"


class AttentionScalars(NamedTuple):
    score_scale: float
    probability_gain: float
    out_scale: float
    out_zero: float
    rest: Any

    @staticmethod
    def of(vector: np.ndarray) -> "AttentionScalars":
        score_scale, probability_gain, out_scale, out_zero, *rest = vector
        return AttentionScalars(score_scale, probability_gain, out_scale, out_zero, rest)


@dataclass(frozen=True)
class Attention(Problem):
    """With AttentionScalars:

    p = store(softmax(q·kᵀ * score_scale + mask + bias) * probability_gain)
    out = store(p·v * out_scale)

    The rest of the scalars are the zero points of q, k and v, if they have any; then (gain, low,
    high) for each rounding x = rint(clip(x * gain, low, high)); then the scale of the
    rounding after the mask.

    If it is ragged, sequence b is the rows from starts[b] to starts[b + 1] of q, k, v and out.
    Later rows are neither read nor written. Masks and biases keep their padded layout, and
    places[row] is where a row was in that: b * keys + position, in rising order.
    """

    op = "attention"
    slots = (
        *("q", "k", "v", "mask", "outside", "bias", "starts", "places"),
        *("scalars", "out", "range", "distances"),
    )

    batch: Dim
    heads: int
    queries: Dim
    keys: Dim
    head_size: int
    dtype: str  # of q, k and v: bytes or float16
    probability_dtype: str
    out_dtype: str
    # Each of q, k and v is some columns of a tensor, which they may share.
    widths: tuple[int, int, int]
    offsets: tuple[int, int, int] = (0, 0, 0)
    mask: tuple[Dim, Dim, Dim] | None = None  # its batch, heads and queries; 1 broadcasts
    empty_rows_zero: bool = False  # a row masked with -inf throughout gives 0, not NaN
    out_zero: bool = False
    range: bool = False
    zero_points: bool = False
    roundings: int = 0  # of q·kᵀ, before score_scale
    rounds_masked: bool = False  # one more follows the mask
    group: int = 1  # neighbouring heads of q that share one head of k and v
    # (before, after): keys further than that from the query get `outside` in the mask's place.
    band: tuple[int, int] | None = None
    bias: tuple[Dim, Dim] | None = None  # its batch, which repeats, and its heads
    ragged: bool = False
    grid: Grid | None = None  # then grid_terms(q, distances) is added to the scores too

    @property
    def head_counts(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        return self.heads, self.heads // self.group, self.heads // self.group

    @property
    def needs_places(self) -> bool:
        return self.ragged and bool(self.mask or self.bias)

    @property
    def inputs(self) -> dict[str, Spec]:
        lengths = self.queries, self.keys, self.keys
        specs = {
            name: Spec((self.batch, length, width), self.dtype)
            for name, length, width in zip("qkv", lengths, self.widths, strict=True)
        }
        if self.mask:
            specs["mask"] = Spec((*self.mask, self.keys), "float32")
            if self.band:
                specs["outside"] = specs["mask"]
        if self.bias:
            specs["bias"] = Spec((*self.bias, self.queries, self.keys), "float32")
        if self.grid:
            specs["distances"] = Spec(table_shape(self.grid, self.head_size), "float16")
        if self.ragged:
            specs["starts"] = Spec((self.batch + 1,), "int32")
        if self.needs_places:
            specs["places"] = Spec((self.batch * self.keys,), "int32")
        count = 4 + 3 * (self.zero_points + self.roundings) + 4 * self.rounds_masked
        return specs | {"scalars": Spec((count,), "float32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        out = Spec((self.batch, self.queries, self.heads * self.head_size), self.out_dtype)
        return {"out": out} | ({"range": RANGE} if self.range else {})

    @property
    def sizes(self) -> dict[str, Dim]:
        batch, heads, queries = self.mask or (1, 1, 1)
        bias_batch, bias_heads = self.bias or (1, 1)
        return {
            **{name: getattr(self, name) for name in ("batch", "heads", "queries", "keys")},
            **{f"{name}_width": width for name, width in zip("qkv", self.widths, strict=True)},
            **{f"{name}_offset": at for name, at in zip("qkv", self.offsets, strict=True)},
            "mask_batch_stride": heads * queries * self.keys if batch != 1 else 0,
            "mask_head_stride": queries * self.keys if heads != 1 else 0,
            "bias_batch": bias_batch,
            "bias_heads": bias_heads,
            "group": self.group,
            **dict(zip(("before", "after"), self.band or (UNBOUNDED, UNBOUNDED), strict=True)),
        }

    def packed(self, rows: Dim) -> tuple["Attention", tuple[str, ...]] | None:
        fits = self.batch * self.queries == self.batch * self.keys == rows and not self.grid
        return (replace(self, ragged=True), ("q", "k", "v")) if fits else None

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "Attention"]]]:
        if self.ragged:  # one tuning record serves whether padding is kept or skipped
            full = replace(self, ragged=False, mask=self.mask or (self.batch, 1, 1))
            return full.typical_sizes()
        if len(found := dims.symbols([self.keys])) != 1:
            return super().typical_sizes()
        limits = {symbol: symbol.limit for symbol in self.symbols}
        (length,) = found
        stride = 1
        if not dims.substitute(self.keys, {length: 64}):  # as with audio, many samples make one key
            stride = max(length.limit // max(dims.largest(self.keys), 1), 1)
        lengths = rungs(dims.variable(length), [stride * n for n in (64, 128, 256, 384, 512)])
        *shorter, longest = (self.at(limits | {length: each}) for each in lengths)
        sized = [*(each for each in shorter if each.keys), longest]
        return self.keys, [(dims.largest(each.keys), each) for each in sized]

    @property
    def operations(self) -> Dim:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.head_size

    @property
    def traffic(self) -> int:
        rows = self.queries * self.heads + 2 * self.keys * self.head_counts[1]
        read = self.batch * rows * self.head_size
        itemsize = np.dtype(self.dtype).itemsize
        return dims.largest(read) * itemsize + self.outputs["out"].largest_bytes

    def evaluate(self, operands: Arrays) -> Arrays:
        batch, queries, width = self.outputs["out"].largest_shape
        keys = dims.largest(self.keys)
        values: np.ndarray = np.zeros((batch * queries, width), "float32")
        for entry in range(batch):
            rows = [slice(entry * length, (entry + 1) * length) for length in (queries, keys)]
            places = [np.arange(queries), np.arange(keys)]
            if self.ragged:
                rows = [slice(*operands["starts"][entry : entry + 2])] * 2
            if self.needs_places:
                places = [operands["places"][rows[0]] - entry * keys] * 2
            if rows[0].stop > rows[0].start:
                added = self.added_to_scores(operands, entry, *places)
                values[rows[0]] = self._attend(operands, rows[0], rows[1], added)
        values = values.reshape(batch, queries, width)
        zero = AttentionScalars.of(operands["scalars"]).out_zero if self.out_zero else 0
        out = store(values, self.out_dtype, zero)
        results = {"out": out} | ({"range": range_of(values)} if self.range else {})
        live = {"live": operands["starts"][-1:]} if self.ragged else {}
        return with_unwritten_rows(results, live, batch * queries)

    def added_to_scores(
        self, operands: Arrays, entry: int, queries: np.ndarray, keys: np.ndarray
    ) -> np.ndarray:
        """To the scores of the queries and keys at these positions, in one entry of the batch."""

        def part(name: str) -> np.ndarray:
            whole = operands[name][entry % len(operands[name])]
            return (whole if whole.shape[1] == 1 else whole[:, queries])[..., keys]

        added = part("mask") if self.mask else np.zeros((), "float32")
        if self.band:
            ahead = keys - queries[:, None]
            inside = (-self.band[0] <= ahead) & (ahead <= self.band[1])
            added = np.where(inside, added, part("outside"))
        with np.errstate(over="ignore"):
            return added + part("bias") if self.bias else added

    def _attend(
        self, operands: Arrays, queries: slice, keys: slice, added: np.ndarray
    ) -> np.ndarray:
        """One sequence's outputs, before they are stored."""
        score_scale, gain, out_scale, _, more = AttentionScalars.of(operands["scalars"])
        rest = iter(more)

        def rounded(x: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore"):
                return np.rint(np.clip(x * next(rest), next(rest), next(rest)))

        def heads_of(name: str, rows: slice, offset: int, heads: int) -> np.ndarray:
            tensor = operands[name].reshape(-1, operands[name].shape[-1])
            columns = tensor[rows, offset : offset + heads * self.head_size].astype("float32")
            split = columns.reshape(-1, heads, self.head_size).swapaxes(0, 1)
            return split.repeat(self.heads // heads, 0) - (next(rest) if self.zero_points else 0)

        q, k, v = map(heads_of, "qkv", (queries, keys, keys), self.offsets, self.head_counts)
        scores = q @ k.swapaxes(1, 2)
        for _ in range(self.roundings):
            scores = rounded(scores)
        scores = scores * score_scale + added
        if self.grid:
            scores += grid_terms(q, operands["distances"], self.grid)
        if self.rounds_masked:
            scores = rounded(scores) * next(rest)
        with np.errstate(invalid="ignore", over="ignore"):
            weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = weights / weights.sum(-1, keepdims=True)
        if self.empty_rows_zero:
            weights = np.nan_to_num(weights)
        weights = store(weights * gain, self.probability_dtype)
        values = (weights.astype("float32") @ v * out_scale).swapaxes(0, 1)
        return values.reshape(len(values), -1)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        if self.mask:
            hidden = rng.random(drawn["mask"].shape) < 0.2
            hidden[1:2] = True  # one batch entry is fully masked
            drawn["mask"][hidden] = -np.inf if self.empty_rows_zero else np.finfo("float32").min
        if self.grid:
            drawn["distances"] *= np.float16(self.head_size**-0.5)
        if self.band:
            drawn["outside"][...] = drawn["mask"].min()
        if self.ragged:
            batch, length = dims.largest(self.batch), dims.largest(self.keys)
            drawn["starts"] = np.arange(batch + 1, dtype="int32") * length
        if self.needs_places:
            drawn["places"] = np.arange(drawn["places"].size, dtype="int32")
        spread = 74.0 if self.dtype in BYTES else 1.0
        gain = 250.0 if self.probability_dtype in BYTES else FLOAT_PROBABILITY_GAIN
        out_scale = (60 if self.out_dtype in BYTES else 1) / spread / gain
        score_scale = 2 / spread**2 / self.head_size**0.5
        zero = middle(self.out_dtype) - 7
        more = [middle(self.dtype) + x for x in (9.0, -14.0, 5.0)] if self.zero_points else []
        for i in range(self.roundings):
            scale = 0.0513 + 0.0214 * i
            more, score_scale = [*more, score_scale / scale, -141, 83], scale
        more += [1 / 0.0931, -170, 51, 0.0931] if self.rounds_masked else []
        return drawn | {"scalars": np.array([score_scale, gain, out_scale, zero, *more], "float32")}

    def __str__(self) -> str:
        extents = self.batch, self.heads, self.queries, self.keys, self.head_size
        out = "+".join([self.out_dtype, *enabled(range=self.range)])
        flags = enabled(ragged=self.ragged, **{f"groups_of_{self.group}": self.group > 1})
        flags += enabled(zero_points=self.zero_points) + ["rounded"] * self.roundings
        flags += enabled(masked=self.mask) + ([_band_name(*self.band)] if self.band else [])
        flags += enabled(biased=self.bias, rounded=self.rounds_masked)
        flags += ["grid({},{})".format(*self.grid)] if self.grid else []
        if self.dtype not in BYTES and self.probability_dtype in BYTES:
            flags.append(f"{self.probability_dtype}_probabilities")
        return " ".join([" x ".join(map(str, extents)), self.dtype, *flags, ">", out])
