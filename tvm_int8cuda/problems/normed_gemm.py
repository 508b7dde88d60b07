"""A GEMM together with the norm of its rows."""

from dataclasses import dataclass, replace

import numpy as np

from ..support import dims
from ..support.dims import Dim
from .base import Arrays, Problem, Spec
from .norm import Norm
from .product import Gemm

BOARD_LINES = 32


@dataclass(frozen=True)
class NormedGemm(Problem):
    """`norm` of the fp32 result of `gemm`, which is its only term.

    No block holds a whole row, so blocks post what they know of it on a "board". That is scratch
    memory which all such kernels of a model share: the first opens it, the others write to it
    although it is their input, and each marks its posts with a "tag" of its own, which is not 0.
    """

    op = "gemm_norm"
    slots = (
        *Gemm.slots,
        *("gamma", "beta", "norm_scalars", "factors", "quantized", "scales", "sum", "board", "tag"),
    )

    gemm: Gemm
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
    def operations(self) -> Dim:
        return self.gemm.operations

    @property
    def traffic(self) -> int:
        return super().traffic - self._board["board"].largest_bytes

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "NormedGemm"]]]:
        size, ladder = self.gemm.typical_sizes()

        def around(gemm: Gemm) -> "NormedGemm":
            terms = (replace(self.norm.terms[0], period=gemm.m),)
            return NormedGemm(
                gemm, replace(self.norm, rows=gemm.m, terms=terms, ragged=False), True
            )

        return size, [(up_to, around(gemm)) for up_to, gemm in ladder]

    def evaluate(self, operands: Arrays) -> Arrays:
        (values,) = self.gemm.evaluate(operands)["out"]
        results = self.norm.evaluate(
            operands | {"data0": values, "scalars": operands["norm_scalars"]}
        )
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
