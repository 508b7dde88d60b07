"""Self-attention together with the GEMM that makes its Q, K and V."""

from dataclasses import dataclass, replace

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import BYTES, Arrays, Problem, Spec, Split
from .attention import Attention
from .heads import PartScalars, PrepareHeads
from .product import Gemm
from .tailed_gemms import HeadedGemm

# The attention's operands whose names are taken by the GEMM's.
RENAMED = {"bias": "score_bias"}
MOST_TOKENS = 128  # of a sequence: kTileTokens in backends/attention/token_tiles.cuh


@dataclass(frozen=True)
class ProjectedAttention(Problem):
    """`attention` of the result of `gemm`, whose columns are all of Q, K and V.

    The epilogue has no steps. `heads` comes between the two, as in HeadedGemm, and has no zero
    points.
    """

    op = "projected_attention"
    slots = (
        *("a", "b", "scale", "bias", "offset", "a_params", "b_sums", "a_scales", "live"),
        *("cos", "sin", "head_scalars", "mask", "outside", "score_bias"),
        *("starts", "places", "scalars", "out", "range"),
    )

    gemm: Gemm
    attention: Attention
    may_overflow: bool = False  # otherwise fp16 holds Q, K and V for any bytes in `a`
    heads: PrepareHeads | None = None
    # A head's second half has the cosines of the first, and the opposite of its sines.
    shared_angles: bool = False

    @property
    def projection(self) -> Gemm | HeadedGemm:
        return HeadedGemm(self.gemm, self.heads) if self.heads else self.gemm

    @property
    def inputs(self) -> dict[str, Spec]:
        given = self.attention.inputs.items()
        kept = {RENAMED.get(name, name): x for name, x in given if name not in ("q", "k", "v")}
        return self.projection.inputs | kept

    @property
    def outputs(self) -> dict[str, Spec]:
        return self.attention.outputs

    @property
    def sizes(self) -> dict[str, Dim]:
        names = "batch", "heads", "q_offset", "k_offset", "v_offset", "mask_batch_stride"
        sizes = {n: self.attention.sizes[n] for n in (*names, "bias_heads", "before", "after")}
        return sizes | {"length": self.attention.keys, "k": self.gemm.k}

    @property
    def operations(self) -> Dim:
        return self.gemm.operations + self.attention.operations

    @property
    def _fewest_tokens(self) -> int:
        """With fewer, two launches were measured to be faster: they spread over more of the GPU."""
        a = self.attention
        if self.heads or a.bias or a.band:
            return 2 * MOST_TOKENS + 1
        return MOST_TOKENS + 1 if a.dtype in BYTES and a.head_size == 64 else 0

    @property
    def split(self) -> Split | None:
        limits = (self.attention.keys, MOST_TOKENS), (self._fewest_tokens, self.gemm.m)
        when = tuple((x, y) for x, y in limits if dims.largest(x - y) > 0)
        parts = self.projection, self.attention
        return Split(when, *parts, ("q", "k", "v"), RENAMED) if when else None

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "ProjectedAttention"]]]:
        """Short sequences share tiles, so it is the number of tokens that matters."""
        top = self.attention.typical_sizes()[1][-1][1]
        length = min(dims.largest(top.keys), MOST_TOKENS)

        def around(gemm: Gemm) -> "ProjectedAttention":
            batch = max(dims.largest(gemm.m) // length, 1)
            mask = top.mask and (min(batch, dims.largest(top.mask[0])), 1, 1)
            attention = replace(top, batch=batch, queries=length, keys=length, mask=mask)
            heads = self.heads and replace(self.heads, batch=batch, length=length, ragged=False)
            gemm = replace(gemm, m=batch * length)
            return replace(self, gemm=gemm, attention=attention, heads=heads)

        size, ladder = self.gemm.typical_sizes()
        return size, [(up_to, around(gemm)) for up_to, gemm in ladder]

    def evaluate(self, operands: Arrays) -> Arrays:
        projected = self.projection.evaluate(operands)["out"]
        renamed = {name: operands[here] for name, here in RENAMED.items() if here in operands}
        return self.attention.evaluate(operands | dict.fromkeys("qkv", projected) | renamed)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = self.projection.sample(rng)
        drawn |= {RENAMED.get(name, name): x for name, x in self.attention.sample(rng).items()}
        if self.heads:
            drawn["head_scalars"][:, PartScalars._fields.index("out_zero")] = 0
        if self.shared_angles:
            for name, sign in ("cos", 1), ("sin", -1):
                first, second = np.split(drawn[name], 2, -1)
                second[...] = sign * first
        if self.attention.ragged:
            drawn["live"] = drawn["starts"][-1:]
        return {name: drawn[name] for name in self.inputs}

    def __str__(self) -> str:
        projection = str(self.projection).rpartition(" > ")[0].replace(" > ragged", "")
        return f"{projection} > attention {self.attention}"
