"""Scaled dot-product attention, reading and writing tensors laid out as [batch, token, feature]."""

from dataclasses import dataclass

import numpy as np

from ..support import dims
from ..support.dims import Dim
from .base import BYTES, RANGE, Arrays, Problem, Spec, middle, random_tensor, range_of, rungs, store

# Unquantized probabilities are scaled by this, which keeps small ones normal in fp16.
FLOAT_PROBABILITY_GAIN = 4096.0


@dataclass(frozen=True)
class Attention(Problem):
    """With scalars = (score_scale, probability_gain, out_scale, out_zero, ...):

    p = store(softmax(q·kᵀ * score_scale + mask) * probability_gain)
    out = store(p·v * out_scale)

    The rest of the scalars are the zero points of q, k and v, if they have any; then (gain, low,
    high) for each rounding x = rint(clip(x * gain, low, high)); then the size of one step of the
    rounding after the mask.
    """

    op = "attention"
    slots = ("q", "k", "v", "mask", "scalars", "out", "range")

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

    @property
    def inputs(self) -> dict[str, Spec]:
        lengths = self.queries, self.keys, self.keys
        specs = {
            name: Spec((self.batch, length, width), self.dtype)
            for name, length, width in zip("qkv", lengths, self.widths, strict=True)
        }
        if self.mask:
            specs["mask"] = Spec((*self.mask, self.keys), "float32")
        count = 4 + 3 * (self.zero_points + self.roundings) + 4 * self.rounds_masked
        return specs | {"scalars": Spec((count,), "float32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        out = Spec((self.batch, self.queries, self.heads * self.head_size), self.out_dtype)
        return {"out": out} | ({"range": RANGE} if self.range else {})

    @property
    def sizes(self) -> dict[str, Dim]:
        batch, heads, queries = self.mask or (1, 1, 1)
        return {
            **{name: getattr(self, name) for name in ("batch", "heads", "queries", "keys")},
            **{f"{name}_width": width for name, width in zip("qkv", self.widths, strict=True)},
            **{f"{name}_offset": at for name, at in zip("qkv", self.offsets, strict=True)},
            "mask_batch_stride": heads * queries * self.keys * (batch != 1),
            "mask_head_stride": queries * self.keys * (heads != 1),
        }

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "Attention"]]]:
        if len(found := dims.symbols([self.keys])) != 1:
            return super().typical_sizes()
        limits = {symbol: symbol.limit for symbol in self.symbols}
        lengths = rungs(dims.variable(found[0]), (64, 128, 256, 384, 512))
        sized = [self.at(limits | {found[0]: length}) for length in lengths]
        return self.keys, [(dims.largest(each.keys), each) for each in sized]

    @property
    def operations(self) -> Dim:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.head_size

    @property
    def traffic(self) -> int:
        read = self.batch * (self.queries + 2 * self.keys) * self.heads * self.head_size
        return (
            dims.largest(read) * np.dtype(self.dtype).itemsize + self.outputs["out"].largest_bytes
        )

    def evaluate(self, operands: Arrays) -> Arrays:
        score_scale, gain, out_scale, out_zero, *more = operands["scalars"]
        rest = iter(more)

        def rounded(x: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore"):
                return np.rint(np.clip(x * next(rest), next(rest), next(rest)))

        def heads_of(name: str, offset: int) -> np.ndarray:
            columns = operands[name][..., offset : offset + self.heads * self.head_size]
            split = columns.reshape(*columns.shape[:2], self.heads, self.head_size)
            return split.swapaxes(1, 2).astype("float32") - (next(rest) if self.zero_points else 0)

        q, k, v = map(heads_of, "qkv", self.offsets)
        scores = q @ k.swapaxes(2, 3)
        for _ in range(self.roundings):
            scores = rounded(scores)
        scores = scores * score_scale + operands.get("mask", np.float32(0))
        if self.rounds_masked:
            scores = rounded(scores) * next(rest)
        with np.errstate(invalid="ignore", over="ignore"):
            weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = weights / weights.sum(-1, keepdims=True)
        if self.empty_rows_zero:
            weights = np.nan_to_num(weights)
        weights = store(weights * gain, self.probability_dtype)
        values = (weights.astype("float32") @ v * out_scale).swapaxes(1, 2)
        values = values.reshape(self.outputs["out"].largest_shape)
        out = store(values, self.out_dtype, out_zero if self.out_zero else 0)
        return {"out": out} | ({"range": range_of(values)} if self.range else {})

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = {name: random_tensor(spec, rng) for name, spec in self.inputs.items()}
        if self.mask:
            hidden = rng.random(drawn["mask"].shape) < 0.2
            hidden[1:2] = True  # one batch entry is fully masked
            drawn["mask"][hidden] = -np.inf if self.empty_rows_zero else np.finfo("float32").min
        spread = 74.0 if self.dtype in BYTES else 1.0
        gain = 250.0 if self.dtype in BYTES else FLOAT_PROBABILITY_GAIN
        out_scale = (60 if self.out_dtype in BYTES else 1) / spread / gain
        score_scale = 2 / spread**2 / self.head_size**0.5
        zero = middle(self.out_dtype) - 7
        more = [middle(self.dtype) + x for x in (9.0, -14.0, 5.0)] * self.zero_points
        for i in range(self.roundings):
            step = 0.0513 + 0.0214 * i
            more, score_scale = [*more, score_scale / step, -141, 83], step
        more += [1 / 0.0931, -170, 51, 0.0931] * self.rounds_masked
        return drawn | {"scalars": np.array([score_scale, gain, out_scale, zero, *more], "float32")}

    def __str__(self) -> str:
        extents = self.batch, self.heads, self.queries, self.keys, self.head_size
        out = self.out_dtype + "+range" * self.range
        flags = [
            *["zero_points"] * self.zero_points,
            *["rounded"] * self.roundings,
            *["masked"] * bool(self.mask),
            *["rounded"] * self.rounds_masked,
        ]
        return " ".join([" x ".join(map(str, extents)), self.dtype, *flags, ">", out])
