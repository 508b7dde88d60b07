"""Self-attention together with the GEMM that makes its Q, K and V."""

from dataclasses import dataclass, replace

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import Arrays, Problem, Spec, Split
from .attention import Attention
from .product import Gemm

MOST_TOKENS = 128  # of a sequence: kTileTokens in backends/attention/token_tiles.cuh


@dataclass(frozen=True)
class ProjectedAttention(Problem):
    """`attention` of the result of `gemm`, whose columns are all of Q, K and V.

    The epilogue has no steps and the attention no bias, so their operands' names differ.
    """

    op = "projected_attention"
    slots = (
        *("a", "b", "scale", "bias", "offset", "a_params", "b_sums", "a_scales", "live"),
        *("mask", "starts", "places", "scalars", "out", "range"),
    )

    gemm: Gemm
    attention: Attention
    may_overflow: bool = False  # otherwise fp16 holds Q, K and V for any bytes in `a`

    @property
    def inputs(self) -> dict[str, Spec]:
        specs = self.gemm.inputs | self.attention.inputs
        return {name: spec for name, spec in specs.items() if name not in ("q", "k", "v")}

    @property
    def outputs(self) -> dict[str, Spec]:
        return self.attention.outputs

    @property
    def sizes(self) -> dict[str, Dim]:
        names = "batch", "heads", "q_offset", "k_offset", "v_offset", "mask_batch_stride"
        sizes = {name: self.attention.sizes[name] for name in names}
        return sizes | {"length": self.attention.keys, "k": self.gemm.k}

    @property
    def operations(self) -> Dim:
        return self.gemm.operations + self.attention.operations

    @property
    def split(self) -> Split | None:
        if dims.largest(self.attention.keys) <= MOST_TOKENS:
            return None
        return Split(self.attention.keys, MOST_TOKENS, self.gemm, self.attention, ("q", "k", "v"))

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "ProjectedAttention"]]]:
        """Short sequences share tiles, so it is the number of tokens that matters."""
        top = self.attention.typical_sizes()[1][-1][1]
        length = min(dims.largest(top.keys), MOST_TOKENS)

        def around(gemm: Gemm) -> "ProjectedAttention":
            batch = max(dims.largest(gemm.m) // length, 1)
            mask = top.mask and (min(batch, dims.largest(top.mask[0])), 1, 1)
            attention = replace(top, batch=batch, queries=length, keys=length, mask=mask)
            return replace(self, gemm=replace(gemm, m=batch * length), attention=attention)

        size, ladder = self.gemm.typical_sizes()
        return size, [(up_to, around(gemm)) for up_to, gemm in ladder]

    def evaluate(self, operands: Arrays) -> Arrays:
        projected = self.gemm.evaluate(operands)["out"]
        return self.attention.evaluate(operands | dict.fromkeys("qkv", projected))

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = self.gemm.sample(rng) | self.attention.sample(rng)
        if self.attention.ragged:
            drawn["live"] = drawn["starts"][-1:]
        return {name: drawn[name] for name in self.inputs}

    def __str__(self) -> str:
        projection = str(self.gemm).rpartition(" > ")[0].replace(" > ragged", "")
        return f"{projection} > attention {self.attention}"
