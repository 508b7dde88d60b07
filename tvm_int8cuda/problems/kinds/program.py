"""A small program that runs at every point of a grid: the work that no pattern has matched."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...support import dims
from ...support.dims import Dim, Shape
from ..base import Arrays, Problem, Spec, store
from ..elementwise import ELEMENTWISE, REDUCTIONS, Elementwise
from .norm import index_error

MAX_OPERANDS, MAX_RESULTS = 16, 4
GATHERING = ("sum", "max", "min")  # these give one value for all points along the reduced axes

# What a line may compute: the graph's elementwise operators, and three that together quantize.
OPERATORS = ELEMENTWISE | {
    "quotient": Elementwise(lambda x, scale, reciprocal: x / scale, "quotient(x, y, z)"),
    # Rounds, and adds the zero point. Users' files store this name.
    "steps": Elementwise(
        lambda x, zero: np.rint(x) + zero, "__fadd_rn(x, kRounder) - (kRounder - y)"
    ),
    "round_to_half": Elementwise(lambda x: x.astype("float16"), "round_to_half(x)"),
}


@dataclass(frozen=True)
class Affine:
    """offset + strides . (the point's coordinates, then the values of the line's `args`)"""

    offset: Dim
    strides: tuple[Dim, ...]


@dataclass(frozen=True)
class Line:
    """One value for each point. Floats are float32, however they are stored. By `op`:

    literal    `number`
    scalar     scalars[number]
    index      `at`
    inside     whether 0 <= at < number
    load       element `at` of operand `number`; 0 where `guard` is false
    checked    args[0] as a row of a table with `number` rows: it may count from the end
    saturate   the whole number args[0], clipped to the range of `dtype`
    sum, max, min, cumsum    of args[0], over the reduced axes
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()  # earlier lines
    at: Affine | None = None
    number: Dim = 0
    guard: int | None = None

    @property
    def needs(self) -> tuple[int, ...]:
        return self.args if self.guard is None else (*self.args, self.guard)


@dataclass(frozen=True)
class Result:
    """An output, whose element `at` is a line's value."""

    line: int
    at: Affine
    size: Dim
    dtype: str
    watched: bool = False  # an infinity in fp16 is an overflow to report, not the model's own


@dataclass(frozen=True)
class Operand:
    size: Dim
    dtype: str


@dataclass(frozen=True)
class Program(Problem):
    op = "generated"
    slots = (
        *(f"x{i}" for i in range(MAX_OPERANDS)),
        "scalars",
        *(f"out{i}" for i in range(MAX_RESULTS)),
    )

    shape: Shape  # of the grid
    reduced: int  # how many of its last axes the reductions run over
    operands: tuple[Operand, ...]
    lines: tuple[Line, ...]
    results: tuple[Result, ...]

    @property
    def inputs(self) -> dict[str, Spec]:
        specs = {f"x{i}": Spec((x.size,), x.dtype) for i, x in enumerate(self.operands)}
        scalars = sum(line.op == "scalar" for line in self.lines)
        return specs | {"scalars": Spec((max(scalars, 1),), "float32")}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {f"out{i}": Spec((r.size,), r.dtype) for i, r in enumerate(self.results)}

    @property
    def sizes(self) -> dict[str, Dim]:
        sizes = {f"extent{axis}": extent for axis, extent in enumerate(self.shape)}
        for name, at in self.addresses():
            sizes[f"{name}_offset"] = at.offset
            sizes |= {f"{name}_stride{i}": stride for i, stride in enumerate(at.strides)}
        for i, line in enumerate(self.lines):
            if line.op in ("inside", "checked"):
                sizes[f"v{i}_limit"] = line.number
        return sizes | {f"x{i}_size": x.size for i, x in enumerate(self.operands)}

    @property
    def is_smooth(self) -> bool:
        """Whether rounding its floats to fp16 changes its results only a little."""
        sensitive = ["sin", "cos", "cast", "cumsum"]
        sensitive += [op for op, entry in ELEMENTWISE.items() if entry.jumps]
        operands = (self.lines[line.args[0]] for line in self.lines if line.op in sensitive)
        return all(operand.dtype != "float32" for operand in operands)

    def addresses(self) -> Iterator[tuple[str, Affine]]:
        yield from ((f"v{i}", line.at) for i, line in enumerate(self.lines) if line.at)
        yield from ((f"out{i}", result.at) for i, result in enumerate(self.results))

    @property
    def traffic(self) -> int:
        points = dims.largest(dims.product(self.shape))
        loads = [line.number for line in self.lines if line.op == "load"]
        read = sum(
            min(dims.largest(x.size), points * loads.count(i)) * np.dtype(x.dtype).itemsize
            for i, x in enumerate(self.operands)
        )
        return read + sum(spec.largest_bytes for spec in self.outputs.values())

    def tables(self) -> Iterator[tuple[str, int]]:
        """Each operand of which every element picks a row of a table, and that table's rows."""
        for line in self.lines:
            if line.op != "checked" or line.guard is not None:
                continue
            ids = self.lines[line.args[0]]
            ids = self.lines[ids.args[0]] if ids.op == "cast" else ids
            if ids.op == "load" and ids.at and not ids.needs:
                read = dims.product(n for n, s in zip(self.shape, ids.at.strides, strict=True) if s)
                if read == self.operands[dims.largest(ids.number)].size:
                    yield f"x{ids.number}", dims.largest(line.number)

    def _address(self, at: Affine, computed: list[np.ndarray]) -> np.ndarray:
        grid = np.ogrid[tuple(slice(dims.largest(extent)) for extent in self.shape)]
        total = np.full((1,) * len(self.shape), at.offset, "int64")
        for stride, values in zip(at.strides, (*grid, *computed), strict=True):
            total = total + values.astype("int64") * stride if stride else total
        return total

    def _view(self, flat: np.ndarray, at: Affine) -> np.ndarray:
        """What `flat[address]` gives, without the addresses."""
        strides = [dims.largest(stride) * flat.itemsize for stride in at.strides]
        shape = [dims.largest(n) if s else 1 for n, s in zip(self.shape, strides, strict=True)]
        return np.ndarray(shape, flat.dtype, flat, dims.largest(at.offset) * flat.itemsize, strides)

    def _load(self, line: Line, flat: np.ndarray, args: list[np.ndarray], guard: Any) -> np.ndarray:
        assert line.at
        if not line.needs:
            return self._view(np.ascontiguousarray(flat), line.at)
        address = np.where(guard, self._address(line.at, args), 0)
        assert address.min() >= 0
        return np.where(guard, flat[address], 0)

    def _reduce(self, op: str, values: np.ndarray) -> np.ndarray:
        outer = values.shape[: len(self.shape) - self.reduced]
        inner = tuple(map(dims.largest, self.shape[len(outer) :]))
        rows = np.broadcast_to(values, outer + inner).reshape(*outer, -1)
        rows = rows.astype("float64") if "sum" in op and rows.dtype.kind == "f" else rows
        if op == "cumsum":
            return np.cumsum(rows, -1).reshape(outer + inner)
        return REDUCTIONS[op](rows, -1).reshape(outer + (1,) * self.reduced)

    def _value(self, line: Line, values: list[np.ndarray], operands: Arrays) -> Any:
        args, number = [values[i] for i in line.args], dims.largest(line.number)
        guard = True if line.guard is None else values[line.guard]
        if line.op in ("literal", "scalar"):
            value = number if line.op == "literal" else operands["scalars"][number]
            return np.full((1,) * len(self.shape), value)
        if line.op == "load":
            return self._load(line, operands[f"x{number}"], args, guard)
        if line.at:
            address = self._address(line.at, args)
            return address if line.op == "index" else (address >= 0) & (address < number)
        if line.op == "checked":
            ids = np.where(guard, args[0], 0).astype("int64")
            for index in ids.min(), ids.max():
                if not -number <= index < number:
                    raise index_error(index, number)
            return ids % number
        if line.op == "saturate":
            limits = np.iinfo(line.dtype)
            return np.clip(np.nan_to_num(args[0]), limits.min, limits.max)
        if line.op in (*GATHERING, "cumsum"):
            return self._reduce(line.op, args[0])
        return OPERATORS[line.op].numpy(*args)

    def evaluate(self, operands: Arrays) -> Arrays:
        outputs = {name: np.zeros(s.largest_shape, s.dtype) for name, s in self.outputs.items()}
        if 0 in self.shape:
            return outputs
        values: list[np.ndarray] = []
        with np.errstate(all="ignore"):
            for line in self.lines:
                values.append(np.asarray(self._value(line, values, operands), line.dtype))
        for result, flat in zip(self.results, outputs.values(), strict=True):
            value = values[result.line]
            narrow = store(value, "float16") if result.dtype == "float16" else value
            self._view(flat, result.at)[...] = narrow
        return outputs

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        for name, spec in self.inputs.items():
            if spec.dtype in ("bool", "int32", "int64"):  # masks and indices
                rows = dict(self.tables()).get(name, 2)
                drawn[name] = rng.integers(0, rows, spec.largest_shape).astype(spec.dtype)
        return drawn | {"scalars": 1 + np.abs(drawn["scalars"])}

    def __str__(self) -> str:
        split = len(self.shape) - self.reduced
        grid = [*map(str, self.shape[:split]), *(f"({n})" for n in self.shape[split:])]
        plumbing = ("literal", "scalar", "index", "inside", "load", "cast", "quotient", "steps")
        names = {"checked": "lookup", "saturate": "quantize"}
        work = dict.fromkeys(names.get(x.op, x.op) for x in self.lines if x.op not in plumbing)
        parts = dict.fromkeys(x.dtype for x in self.operands), work, (r.dtype for r in self.results)
        return " x ".join(grid) + " " + " > ".join(filter(None, map(", ".join, parts)))
