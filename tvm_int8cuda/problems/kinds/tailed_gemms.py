"""GEMMs whose epilogue goes on with a tail: another problem, which needs neighbouring columns."""

from dataclasses import dataclass, replace

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ..base import Arrays, Problem, Spec
from .heads import PARTS, PrepareHeads
from .norm import Norm
from .product import Gemm

BOARD_LINES = 32


@dataclass(frozen=True)
class TailedGemm(Problem):
    gemm: Gemm  # into fp32

    @property
    def operations(self) -> Dim:
        return self.gemm.operations


@dataclass(frozen=True)
class NormedGemm(TailedGemm):
    """`norm` of the fp32 result of `gemm`, which is its only term. It stores `quantized`, and
    perhaps `sum`.

    No block holds a whole row, so blocks exchange their partial statistics through the slot
    "board". All such kernels of a model share that scratch memory: it is an output of the first, and
    an input of the others, which also write to it. Each marks its entries with its "tag", never 0.
    """

    op = "gemm_norm"
    slots = (*Gemm.slots, "gamma", "beta", "norm_scalars", "quantized", "sum", "board", "tag")

    norm: Norm
    opens_board: bool = False

    @property
    def _board(self) -> dict[str, Spec]:
        return {"board": Spec((BOARD_LINES, self.gemm.m, 4), "int32")}

    @property
    def inputs(self) -> dict[str, Spec]:
        of_norm = dict(self.norm.inputs)
        del of_norm["data0"]
        of_norm["norm_scalars"] = of_norm.pop("scalars")
        board = {} if self.opens_board else self._board
        return self.gemm.inputs | of_norm | board | {"tag": Spec((1,), "int32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        return self.norm.outputs | (self._board if self.opens_board else {})

    @property
    def sizes(self) -> dict[str, Dim]:
        return self.gemm.sizes | {"opens_board": int(self.opens_board)}

    @property
    def traffic(self) -> int:
        return super().traffic - self._board["board"].largest_bytes

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "NormedGemm"]]]:
        size, ladder = self.gemm.typical_sizes()

        def around(gemm: Gemm) -> "NormedGemm":
            terms = (replace(self.norm.terms[0], period=gemm.m),)
            norm = replace(self.norm, rows=gemm.m, terms=terms, ragged=False)
            return NormedGemm(gemm, norm, opens_board=True)

        return size, [(up_to, around(gemm)) for up_to, gemm in ladder]

    def evaluate(self, operands: Arrays) -> Arrays:
        (values,) = self.gemm.evaluate(operands)["out"]
        given = {"data0": values, "scalars": operands["norm_scalars"]}
        results = self.norm.evaluate(operands | given)
        if self.opens_board:
            results["board"] = np.zeros(self._board["board"].largest_shape, "int32")
        return results

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = self.norm.sample(rng)
        drawn["norm_scalars"] = drawn["scalars"]
        drawn["board"] = np.zeros((BOARD_LINES, dims.largest(self.gemm.m), 4), "int32")
        drawn |= self.gemm.sample(rng) | {"tag": np.array([7], "int32")}
        return {name: drawn[name] for name in self.inputs}

    def __str__(self) -> str:
        kind = "norm" if self.norm.centres else "rms norm"
        stored = str(self.norm).partition(" > ")[2]
        return f"{str(self.gemm).removesuffix('float32')}{kind} > {stored}"


@dataclass(frozen=True)
class HeadedGemm(TailedGemm):
    """`heads` of the fp32 result of `gemm`, whose columns are all of the parts, in order.

    The parts have no zero points.
    """

    op = "gemm_heads"
    slots = (*Gemm.slots, "affine", "cos", "sin", "head_scalars", "places")

    heads: PrepareHeads

    @property
    def inputs(self) -> dict[str, Spec]:
        of_heads = {name: spec for name, spec in self.heads.inputs.items() if name not in PARTS}
        of_heads["head_scalars"] = of_heads.pop("scalars")
        return self.gemm.inputs | of_heads

    @property
    def outputs(self) -> dict[str, Spec]:
        return self.heads.outputs

    @property
    def sizes(self) -> dict[str, Dim]:
        _, start1, start2, *_ = *self.heads.offsets, self.gemm.n, self.gemm.n
        table_rows = self.heads.sizes["table_rows"]
        return self.gemm.sizes | {"start1": start1, "start2": start2, "table_rows": table_rows}

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "HeadedGemm"]]]:
        size, ladder = self.gemm.typical_sizes()

        def around(gemm: Gemm) -> "HeadedGemm":
            heads = replace(self.heads, ragged=False)
            if heads.symbols:
                heads = replace(heads, batch=1, length=gemm.m, tables=1)
            return HeadedGemm(gemm, heads)

        return size, [(up_to, around(gemm)) for up_to, gemm in ladder]

    def evaluate(self, operands: Arrays) -> Arrays:
        values = self.gemm.evaluate(operands)["out"].reshape(self.outputs["out"].largest_shape)
        given = dict.fromkeys(PARTS, values) | {"scalars": operands["head_scalars"]}
        return self.heads.evaluate(operands | given)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = self.heads.sample(rng)
        drawn["head_scalars"] = drawn["scalars"]
        drawn |= self.gemm.sample(rng)
        return {name: drawn[name] for name in self.inputs}

    def __str__(self) -> str:
        heads = str(self.heads).split(" x ", 2)[2].replace(" float32", "", 1).replace(" ragged", "")
        return f"{str(self.gemm).removesuffix('float32')}heads {heads}"
