"""LayerNorm or RMSNorm, with the residual sum or lookups before it and the quantization after it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...support import dims
from ...support.dims import Dim
from ...support.errors import Int8CudaError
from ..base import BYTES, RANGE, Arrays, Problem, Spec, enabled, middle, range_of, store
from ..rows import LIVE, RULE, live_only, quantize_groups, sample_operands, with_unwritten_rows

MAX_TERMS = 4
ROTATIONS = (16, 32, 64)


def index_error(index: int, table_rows: int, where: str = "an input") -> Int8CudaError:
    return Int8CudaError(
        f"{where} holds the index {index}, but the table that it looks up has {table_rows} rows. "
        "Use the tokenizer that belongs to this model."
    )


def hadamard(size: int) -> np.ndarray:
    """Sylvester's matrix of 1 and -1, for a power of two."""
    matrix = np.ones((1, 1), "float32")
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


@dataclass(frozen=True)
class Term:
    """Row r of the sum gets row r % period of this term, or that row's entry in a table."""

    dtype: str
    period: Dim
    index_dtype: str | None = None
    table_rows: int = 0
    placed: bool = False  # it is not packed, so r stands for places[r]


class NormScalars(NamedTuple):
    epsilon: float
    gain: float
    zero: float
    terms: Any  # (scale, zero) for each

    @staticmethod
    def of(vector: np.ndarray) -> "NormScalars":
        epsilon, gain, zero, *terms = vector
        return NormScalars(epsilon, gain, zero, np.reshape(terms, (-1, 2)))


@dataclass(frozen=True)
class Norm(Problem):
    """With NormScalars:

    sum = (term0 - zero0) * scale0 + (term1 - zero1) * scale1 + ...
    out = layer_norm(sum) * gamma + beta, then each `rotation` columns times hadamard(rotation)
    quantized = store(out * factors * gain), or with row_scales as rows.py says
    """

    op = "norm"
    slots = (
        *(f"{part}{i}" for i in (0, 1, 2, 3) for part in ("data", "ids")),
        *("gamma", "beta", "scalars", "out", "quantized", "range"),
        *("factors", "rule", "scales", "live", "places", "sum"),
    )

    rows: Dim
    width: int
    terms: tuple[Term, ...]
    out_dtype: str | None = "float32"
    quantized_dtype: str | None = None
    out_zero: bool = False
    range: bool = False
    smoothed: bool = False  # there are `factors`, one for each column
    row_scales: bool = False
    ragged: bool = False  # see rows.py
    unpacks: bool = False  # row r goes to places[r] of `out`, and is zeros if it is not live
    centres: bool = True  # RMSNorm does not subtract the mean
    sum_dtype: str | None = None  # a pre-norm model's residual stream goes on from the sum
    rotation: int = 0  # spreads loud channels over their neighbours, so that one scale fits all

    @property
    def inputs(self) -> dict[str, Spec]:
        specs = {}
        for i, term in enumerate(self.terms):
            specs[f"data{i}"] = Spec((term.table_rows or term.period, self.width), term.dtype)
            if term.index_dtype:
                specs[f"ids{i}"] = Spec((term.period,), term.index_dtype)
        specs["gamma"] = specs["beta"] = Spec((self.width,), "float32")
        if self.smoothed:
            specs["factors"] = specs["gamma"]
        if self.row_scales:
            specs["rule"] = RULE
        if self.ragged:
            specs["live"] = LIVE
        if self.unpacks or any(term.placed for term in self.terms):
            specs["places"] = Spec((self.rows,), "int32")
        return specs | {"scalars": Spec((3 + 2 * len(self.terms),), "float32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        dtypes = {"out": self.out_dtype, "quantized": self.quantized_dtype, "sum": self.sum_dtype}
        specs = {name: Spec((self.rows, self.width), t) for name, t in dtypes.items() if t}
        if self.row_scales:
            specs["scales"] = Spec((self.rows, 1), "float32")
        return specs | ({"range": RANGE} if self.range else {})

    @property
    def sizes(self) -> dict[str, Dim]:
        sizes = {"rows": self.rows}
        for i, term in enumerate((*self.terms, *[Term("", 0)] * (MAX_TERMS - len(self.terms)))):
            sizes |= {f"period{i}": term.period, f"table_rows{i}": term.table_rows}
        return sizes

    def packed(self, rows: Dim) -> tuple["Norm", tuple[str, ...]] | None:
        whole = (i for i, t in enumerate(self.terms) if t.period == rows and not t.index_dtype)
        packed = replace(self, ragged=True), tuple(f"data{i}" for i in whole)
        return packed if self.rows == rows else None

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "Norm"]]]:
        terms = tuple(replace(term, placed=False) for term in self.terms)
        return replace(self, terms=terms, ragged=False, unpacks=False).ladder("rows", (512,))

    @property
    def traffic(self) -> int:
        read = sum(dims.largest(t.period) * np.dtype(t.dtype).itemsize for t in self.terms)
        return read * self.width + sum(spec.largest_bytes for spec in self.outputs.values())

    def evaluate(self, operands: Arrays) -> Arrays:
        epsilon, gain, zero, affine = NormScalars.of(operands["scalars"])
        total = np.zeros((dims.largest(self.rows), self.width), "float32")
        for i, term in enumerate(self.terms):
            data = operands[f"data{i}"]
            if term.index_dtype:
                ids = operands[f"ids{i}"]
                for index in ids.min(), ids.max():
                    if not -term.table_rows <= index < term.table_rows:
                        raise index_error(index, term.table_rows)
                data = data[ids]
            rows = operands["places"] if term.placed else np.arange(len(total))
            data = live_only(data[rows % len(data)], operands)
            total += (data.astype("float32") - affine[i, 1]) * affine[i, 0]
        centred = total - total.mean(-1, keepdims=True) if self.centres else total
        deviation = np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon)
        values = centred / deviation * operands["gamma"] + operands["beta"]
        if self.rotation:
            values = (values.reshape(-1, self.rotation) @ hadamard(self.rotation)).reshape(
                total.shape
            )
        values = live_only(values, operands)
        if self.unpacks:
            return {"out": store(values, str(self.out_dtype))[np.argsort(operands["places"])]}
        results = {"range": range_of(values)} if self.range else {}
        if self.sum_dtype:
            results["sum"] = store(total, self.sum_dtype)
        if self.out_dtype:
            results["out"] = store(values, self.out_dtype)
        values = values * operands["factors"] if self.smoothed else values
        if self.row_scales:
            rule = operands["rule"]
            results["quantized"], results["scales"] = quantize_groups(values, self.width, rule)
        elif self.quantized_dtype:
            zero = zero if self.out_zero else 0
            results["quantized"] = store(values * gain, self.quantized_dtype, zero)
        return with_unwritten_rows(results, operands, self.rows)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        scalars = [1e-5, 30 / max(self.rotation, 1) ** 0.5, middle(self.quantized_dtype or "") - 7]
        for i, term in enumerate(self.terms):
            scalars += [0.02, middle(term.dtype) + 5] if term.dtype in BYTES else [1, 0]
            if term.index_dtype:
                ids = rng.integers(-term.table_rows, term.table_rows, dims.largest(term.period))
                drawn[f"ids{i}"] = ids.astype(term.index_dtype)
        drawn |= sample_operands(self.rows) | {"scalars": np.array(scalars, "float32")}
        drawn["places"] = rng.permutation(dims.largest(self.rows)).astype("int32")
        return {name: drawn[name] for name in self.inputs}

    def __str__(self) -> str:
        terms = " + ".join(f"{t.dtype} table" if t.index_dtype else t.dtype for t in self.terms)
        extras = enabled(range=self.range, scales=self.row_scales)
        out = "+".join(filter(None, (self.out_dtype, self.quantized_dtype, *extras)))
        kind = enabled(ragged=self.ragged, rms=not self.centres)
        words = [*kind, terms, ">", *enabled(rotated=self.rotation), out]
        words += enabled(unpacked=self.unpacks)
        text = f"{self.rows} x {self.width} {' '.join(words)}"
        return f"{text}, sum {self.sum_dtype}" if self.sum_dtype else text
