"""Writes a Program as CUDA, a line for a line, in the terms of tile.cuh and team.cuh."""

import math
from collections.abc import Iterable

import numpy as np

from ...problems import Affine, Line
from ...problems.base import BYTES
from ...problems.kinds.program import GATHERING, OPERATORS
from ...support import dims
from ..base import alignment, ceil_div
from .layout import Layout, Tiling
from .types import REGISTERS, STORED

_ALWAYS = "uniform(true)"


def _each(c_type: str, expression: str, tiles: dict[str, str]) -> str:
    parameters = ", ".join(f"auto {name}" for name in tiles)
    function = f"[&]({parameters}) {{ return {expression}; }}"
    return f"each<{c_type}>({', '.join([function, *tiles.values()])})"


class Writer:
    """Extents and strides stay arguments, so that problems of other sizes share the kernel."""

    def __init__(self, layout: Layout, tiling: Tiling) -> None:
        self.layout, self.tiling, self.program = layout, tiling, layout.program
        self.lane_axis = layout.lane_axis
        self.chunk_axis = None if layout.inner else layout.chunk_axis(tiling.chunks)
        self.folded = tiling.lanes if self.lane_axis in layout.inner else 1
        self.body: list[str] = []
        self.written: set[int] = set()
        # Whether a line's lanes differ. Those of a test do not, if no edge falls among them.
        self.has_lanes: list[bool] = []
        for i, line in enumerate(self.program.lines):
            own = bool(line.at and line.at.strides[self.lane_axis] != 0) and not self._is_coarse(i)
            varies = own or line.op == "cumsum" or any(self.has_lanes[j] for j in line.needs)
            self.has_lanes.append(varies and self.lane_axis in layout.changes[i])

    def _is_coarse(self, line: int) -> bool:
        bounds = self.layout.bounds_along(line, self.lane_axis)
        return bool(bounds) and all(
            dims.divide(bound, self.tiling.lanes) is not None for bound in bounds or ()
        )

    def _lanes_along(self, axis: int) -> int:
        return self.tiling.lanes if axis == self.lane_axis else 1

    def _count(self, axis: int) -> str:
        return f"a.extent{axis} / {self._lanes_along(axis)}"

    def _define_axis(self, axis: int, first: str) -> None:
        """`first` is a tile of coordinates in units of the axis's lanes."""
        lanes = self._lanes_along(axis)
        self.body.append(f"const auto first{axis} = {_each('int', f'x * {lanes}', {'x': first})};")
        self.body.append(f"const auto axis{axis} = spread<{lanes}>(first{axis});")

    def _chunks_touch(self, across: int) -> bool:
        """Whether a thread's chunks are neighbours. If they do not divide the axis, they are not."""
        return dims.divide(self.program.shape[across], self.tiling.chunks) is not None

    def _walk_transposed(self, across: int) -> list[str]:
        """A warp takes a patch, so that it reads and writes whole sectors."""
        layout, chunks, along = self.layout, self.tiling.chunks, self.lane_axis
        runs = {along: self.tiling.lanes, across: chunks if self._chunks_touch(across) else 1}
        repeats = {along: 1, across: chunks // runs[across]}  # patches that a warp takes
        counts = {axis: f"a.extent{axis} / {run}" for axis, run in runs.items()}
        most = {
            axis: 1 << (layout.extents[axis] // run).bit_length() - 1 for axis, run in runs.items()
        }
        side = min(max(self.tiling.side, 32 // most[across]), most[along])
        patch = {along: side, across: min(32 // side, most[across])}
        places = {}
        for place, axis in enumerate(patch):
            nth = f"outer.digit(item, {place + 2})"
            nth = f"({nth} * {repeats[axis]} + u)" if repeats[axis] > 1 else nth
            digits = f"{nth} * {patch[axis]} + outer.digit(item, {place})"
            places[axis] = f"min({digits}, int(a.extent{axis}) / {runs[axis]} - 1)"
        self._define_axis(along, f"uniform({places[along]})")
        row = f"{places[across]} * {chunks} + u" if runs[across] > 1 else places[across]
        rows = f"[&](int u, int) {{ return {row}; }}"
        self._define_axis(across, f"fill<int, {chunks}, 1>({rows})")
        rest = [axis for axis in layout.outer if axis not in patch]
        for place, axis in enumerate(rest, 4):
            self._define_axis(axis, f"uniform(outer.digit(item, {place}))")
        patches = [f"ceil_div<int64_t>({counts[a]}, {patch[a] * repeats[a]})" for a in patch]
        return [*map(str, patch.values()), *patches, *map(self._count, rest)]

    def _walk_outer(self) -> list[str]:
        """Defines the outer coordinates, and gives the radices that number the items."""
        self.body.append("const uint32_t item = Team::item();")
        if self.layout.across is not None:
            return self._walk_transposed(self.layout.across)
        radices, chunks = [], self.tiling.chunks
        for place, axis in enumerate(self.layout.outer):
            digit, count = f"outer.digit(item, {place})", self._count(axis)
            if axis == self.chunk_axis and chunks > 1:  # far apart, so that each load coalesces
                last = f"int(a.extent{axis}) / {self._lanes_along(axis)} - 1"
                apart = f"min({digit} + u * int(outer.radix[{place}]), {last})"
                first = f"fill<int, {chunks}, 1>([&](int u, int) {{ return {apart}; }})"
                count = f"ceil_div<int64_t>({count}, {chunks})"
            else:
                first = f"uniform({digit})"
            self._define_axis(axis, first)
            radices.append(count)
        return radices

    def _walk_inner(self, first: str) -> None:
        self.body.append(f"const auto places = Team::places({first});")
        valid = _each("bool", "x < uint32_t(inner.total)", {"x": "places"})
        self.body.append(f"const auto valid = {valid};")
        for place, axis in enumerate(self.layout.inner):
            self._define_axis(axis, _each("int", f"inner.digit(x, {place})", {"x": "places"}))

    def _address(self, name: str, at: Affine, args: Iterable[int], coarse: bool = False) -> str:
        axes = [f"{'first' if coarse else 'axis'}{axis}" for axis in range(len(self.program.shape))]
        terms, tiles = [f"int(a.{name}_offset)"] if at.offset != 0 else [], {}
        for i, tile in enumerate([*axes, *(f"v{arg}" for arg in args)]):
            if at.strides[i] != 0:
                tiles[f"i{i}"] = tile
                terms.append(f"i{i}" if at.strides[i] == 1 else f"i{i} * int(a.{name}_stride{i})")
        return _each("int", " + ".join(terms) or "0", tiles)

    def _access(self, at: Affine, dtype: str, needs: tuple[int, ...]) -> str:
        """The widest aligned vectors of memory that a tile's addresses fall into."""
        runs, shape = {self.lane_axis: self.tiling.lanes}, self.program.shape
        if self.layout.across is not None and self._chunks_touch(self.layout.across):
            runs[self.layout.across] = self.tiling.chunks
        is_even = {
            axis: not any(
                self.has_lanes[i] if axis == self.lane_axis else axis in self.layout.changes[i]
                for i in needs
            )
            for axis in runs
        }
        together, length = list[int](), 1
        for _ in runs:
            for axis in runs:
                if axis not in together and is_even[axis] and at.strides[axis] == length:
                    together.append(axis)
                    length *= runs[axis]
        strides = [s * runs[i] if i in together else s for i, s in enumerate(at.strides)]
        # An axis that is one run has no second vector to misalign.
        strides = [s for i, s in enumerate(strides) if i not in together or shape[i] != runs[i]]
        most = math.gcd(length, 16 // np.dtype(dtype).itemsize)
        vector = min(alignment(stride, most) for stride in (at.offset, *strides))
        across = vector > 1 and together[0] != self.lane_axis
        return f"Access<{STORED[dtype]}, {vector}, {str(across).lower()}>"

    def _arithmetic(self, line: Line) -> str:
        expression, source = OPERATORS[line.op].cuda, self.program.lines[line.args[0]].dtype
        assert expression
        if line.op == "cast" and line.dtype == "float32" and source[-1] in "86":
            return "small_to_float(x)"
        wraps = "int" in line.dtype and np.dtype(line.dtype).itemsize < 4
        if wraps and line.op not in ("where", "maximum", "minimum"):
            return f"{STORED[line.dtype]}(int({expression}))"
        return expression

    def _expression(self, i: int, line: Line) -> str:
        c_type, guard = REGISTERS[line.dtype], _ALWAYS if line.guard is None else f"v{line.guard}"
        if line.op == "literal":
            return f"uniform({c_type}(int64_t({dims.largest(line.number) % 2**64}ull)))"
        if line.op == "scalar":
            return f"uniform(static_cast<const float*>(a.scalars)[{line.number}])"
        if line.at:
            at = self._address(f"v{i}", line.at, line.args, self._is_coarse(i))
            if line.op == "load":
                dtype = self.program.operands[dims.largest(line.number)].dtype
                access = self._access(line.at, dtype, line.needs)
                return f"{access}::load(a.x{line.number}, {at}, {guard})"
            test = "x" if line.op == "index" else f"uint32_t(x) < uint32_t(a.v{i}_limit)"
            return _each(c_type, test, {"x": at})
        tiles = {name: f"v{arg}" for name, arg in zip("xyz", line.args, strict=False)}
        if line.op == "checked":
            return _each("int", f"checked_row(x, a.v{i}_limit, y, fault)", tiles | {"y": guard})
        if line.op == "saturate":
            return _each("int", f"saturate_to<{STORED[line.dtype]}>(x)", tiles)
        if line.op == "cumsum":
            return f"Team::scan<{self.folded}>(total{i}, v{line.args[0]})"
        return _each(c_type, self._arithmetic(line), tiles)

    def _missing(self, targets: Iterable[int]) -> list[int]:
        wanted = set(targets)
        for i in reversed(range(len(self.program.lines))):
            if i in wanted and i not in self.written:
                wanted |= set(self.program.lines[i].needs)
        return sorted(wanted - self.written)

    def _write(self, lines: Iterable[int]) -> None:
        for i in lines:
            self.body.append(f"const auto v{i} = {self._expression(i, self.program.lines[i])};")
            self.written.add(i)

    def _is_inner(self, line: int) -> bool:
        return not self.layout.changes[line].isdisjoint(self.layout.inner)

    @property
    def _is_held(self) -> bool:
        """Whether a team's tiles cover the reduced axes at once, so that nothing is read twice."""
        low, high = dims.bounds(dims.product(self.program.shape[self.layout.split :]))
        return low > 0 and ceil_div(high, self.folded) <= self.tiling.team * self.tiling.chunks

    def _sweep(self, targets: list[int], totals: list[int], statements: list[str]) -> None:
        """Computes the targets, and runs the statements, all along the reduced axes."""
        missing = self._missing(targets)
        self._write(i for i in missing if not self._is_inner(i))
        for i in [*totals, *(i for i in missing if self.program.lines[i].op == "cumsum")]:
            line = self.program.lines[i]
            lanes = self.tiling.lanes if self.folded == 1 and self.has_lanes[i] else 1
            start = f"Team::start<{_combiner(line)}, {REGISTERS[line.dtype]}, {lanes}>()"
            again = any(text.startswith(f"auto total{i} ") for text in self.body)
            self.body.append(f"{'' if again else 'auto '}total{i} = {start};")
        before = set(self.written)
        if not self._is_held:
            self.body.append(
                "for (uint32_t at = 0; at < uint32_t(inner.total); at += Team::kStep) {"
            )
            self._walk_inner("at")
        self._write(i for i in missing if self._is_inner(i))
        self.body += statements
        if not self._is_held:
            self.body.append("}")
            self.written = before

    def _reduce(self) -> None:
        lines, depths = self.program.lines, list[int]()
        for line in lines:
            depths.append(max((depths[i] for i in line.needs), default=0) + (line.op in GATHERING))
        for depth in range(1, max(depths) + 1):
            totals = [i for i, x in enumerate(lines) if x.op in GATHERING and depths[i] == depth]
            folds = [
                f"Team::fold<{_combiner(lines[i])}, {self.folded}>"
                f"(total{i}, v{lines[i].args[0]}, valid);"
                for i in totals
            ]
            self._sweep([lines[i].args[0] for i in totals], totals, folds)
            for i in totals:
                finish = f"Team::finish<{_combiner(lines[i])}>(total{i}, scratch)"
                self.body.append(f"const auto v{i} = {finish};")
            self.written |= set(totals)

    def _stores(self, inner: bool, guard: str) -> tuple[list[int], list[str]]:
        values, statements = [], []
        for i, result in enumerate(self.program.results):
            if any(result.at.strides[axis] != 0 for axis in self.layout.inner) == inner:
                line = self.program.lines[result.line]
                # Packing bytes saturates too.
                packs = line.op == "saturate" and result.dtype in BYTES
                values.append(line.args[0] if packs else result.line)
                at = self._address(f"out{i}", result.at, ())
                access = self._access(result.at, result.dtype, ())
                store = f"{access}::store<{str(result.watched).lower()}>"
                statements.append(f"{store}(a.out{i}, {at}, {guard}, v{values[-1]}, fault);")
        return values, statements

    def source(self) -> str:
        tiling, lines = self.tiling, self.program.lines
        outer = self._walk_outer()
        inner = [self._count(axis) for axis in self.layout.inner] or ["1"]
        self._write(i for i, line in enumerate(lines) if line.op in ("scalar", "literal"))
        if self.layout.inner:
            entries = tiling.threads // 32 * tiling.lanes // self.folded * tiling.side
            self.body.append(f"__shared__ int64_t scratch[{entries}];")
            if self._is_held:
                self._walk_inner("0")
        self.body.append("await_inputs();")
        self._reduce()
        values, statements = self._stores(True, "valid")
        if values:
            self._sweep(values, [], statements)
        values, statements = self._stores(False, "uniform(Team::member() == 0)")
        self._write(self._missing(values))
        body = "\n    ".join([*self.body, *statements])
        side = tiling.side if self.layout.inner else 1
        return f"""namespace {{
struct Program {{
  using Team = ::int8cuda::Team<{tiling.threads}, {tiling.team}, {side}, {tiling.chunks}>;
  using Outer = Counter<{len(outer)}>;
  using Inner = Counter<{len(inner)}>;
  static Outer outer(const Arguments& a) {{ return {{{", ".join(outer)}}}; }}
  static Inner inner(const Arguments& a) {{ return {{{", ".join(inner)}}}; }}

  __device__ __forceinline__ static void run(const Arguments& a, const Outer& outer,
                                             const Inner& inner, Fault* fault) {{
    {body}
  }}
}};
}}"""


def _combiner(line: Line) -> str:
    return line.op.removeprefix("cum").capitalize()
