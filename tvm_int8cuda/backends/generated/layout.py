"""Which axes of a Program's grid a thread's lanes and chunks lie along, and how many it takes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ...problems import Affine, Program
from ...problems.kinds.program import GATHERING
from ...support import dims
from ...support.dims import Dim
from ...support.gpu import Gpu
from ..base import Config, alignment, ceil_div

# Each load that is under way holds a line of L1, however little of it is asked for.
LINE_BYTES = 128
_MANY_LOADS = 8  # of one operand, as in a pool: the grid then follows them, and not the result


@dataclass(frozen=True)
class Tiling(Config):
    kind = "generated"

    lanes: int  # neighbouring elements that a thread takes
    chunks: int  # how many such runs it holds at a time
    threads: int = 256
    team: int = 1  # threads that share a reduction
    side: int = 1  # neighbouring threads that take neighbouring columns, or tiles of a transpose


@dataclass(frozen=True)
class Stream:
    """A load or a store."""

    at: Affine
    itemsize: int
    bytes: int


def axes_of_lines(program: Program) -> list[set[int]]:
    """For each line, the axes that its value changes along."""
    rank, found = len(program.shape), list[set[int]]()
    reduced = set(range(rank - program.reduced, rank))
    for line in program.lines:
        axes = {axis for axis in range(rank) if line.at and line.at.strides[axis] != 0}
        axes = axes.union(*(found[i] for i in line.needs), reduced if line.op == "cumsum" else ())
        found.append(axes - reduced if line.op in GATHERING else axes)
    return found


def _power_of_two(least: float) -> int:
    return 1 << max(int(np.ceil(least)) - 1, 0).bit_length()


class Layout:
    def __init__(self, program: Program) -> None:
        self.program, self.changes = program, axes_of_lines(program)
        self.extents = list(map(dims.largest, program.shape))
        rank = len(program.shape)
        self.split = rank - program.reduced
        self.scans = any(line.op == "cumsum" for line in program.lines)
        loads = [
            self._stream(line.at, program.operands[dims.largest(line.number)].dtype, axes)
            for line, axes in zip(program.lines, self.changes, strict=True)
            if line.op == "load" and line.at
        ]
        stores = [
            self._stream(r.at, r.dtype, {a for a in range(rank) if r.at.strides[a] != 0})
            for r in program.results
        ]
        most = max(stream.bytes for stream in (*loads, *stores))
        self.heavy = [stream for stream in (*loads, *stores) if stream.bytes * 8 >= most]
        reads = Counter(line.number for line in program.lines if line.op == "load")
        self.reads_much = max(reads.values(), default=0) > _MANY_LOADS
        streams = (*loads, *stores) if program.reduced else loads if self.reads_much else stores
        leading = max(streams, key=lambda stream: stream.bytes)

        def distance(axis: int) -> float:
            in_order = self.scans and axis >= self.split
            return -axis if in_order else abs(dims.largest(leading.at.strides[axis])) or np.inf

        # Both have the fastest axis first.
        self.outer = sorted(range(self.split), key=lambda axis: (distance(axis), -axis))
        self.inner = sorted(range(self.split, rank), key=lambda axis: (distance(axis), -axis))
        columns = self.inner and leading.at.strides[self.outer[0]] == 1
        self.lane_axis = self.outer[0] if columns or not self.inner else self.inner[0]
        self.across = None if self.inner or self.reads_much else self._transposed_axis(loads)

    def _stream(self, at: Affine, dtype: str, axes: set[int]) -> Stream:
        itemsize = np.dtype(dtype).itemsize
        return Stream(at, itemsize, itemsize * int(np.prod([self.extents[a] for a in axes])))

    def _transposed_axis(self, loads: list[Stream]) -> int | None:
        """The axis along which a heavy operand is contiguous, if the result is not."""
        for load in sorted(loads, key=lambda stream: -stream.bytes):
            if load in self.heavy and load.at.strides[self.lane_axis] not in (0, 1):
                return next((axis for axis in self.outer if load.at.strides[axis] == 1), None)
        return None

    def chunk_axis(self, chunks: int) -> int:
        """Of a program without reductions. Off the lanes' axis, chunks share per-channel values."""
        if self.across is not None:
            return self.across
        even = (a for a in self.outer[1:] if -self.extents[a] % chunks * 16 <= self.extents[a])
        return next(even, max(self.outer, key=self.extents.__getitem__))

    def bounds_along(self, line: int, axis: int) -> list[Dim] | None:
        """For a test of an index that counts along the axis: where it may change."""
        test = self.program.lines[line]
        if test.op != "inside" or not test.at or test.at.strides[axis] != 1:
            return None
        if any(axis in self.changes[i] for i in test.args):
            return None
        return [test.at.offset, test.number, *test.at.strides[:axis], *test.at.strides[axis + 1 :]]

    def _lanes(self, most: int) -> int:
        lanes = alignment(self.program.shape[self.lane_axis], most)
        for line in range(len(self.program.lines)):
            edges = [alignment(x, lanes) for x in self.bounds_along(line, self.lane_axis) or ()]
            lanes = min(edges) if edges and min(edges) >= 4 else lanes
        return lanes

    def _transposing(self, across: int) -> Tiling:
        def run(axis: int, most: int) -> int:
            extent = self.program.shape[axis]
            sizes = [s.itemsize for s in self.heavy if s.at.strides[axis] == 1]
            whole = isinstance(extent, int) and extent <= 8
            return self.extents[axis] if whole else alignment(extent, min(16 // max(sizes), most))

        lanes = run(self.lane_axis, 8)
        chunks = run(across, _power_of_two(64 / lanes))
        if chunks == 1 and self.extents[across] >= 32:  # rows that no vector fits
            return Tiling(lanes, 8 if lanes <= 4 else 4, 128, side=8 if lanes == 1 else 4)
        return Tiling(lanes, chunks, 128, side=4 if lanes > 1 else 16)

    def _mapping(self, gpu: Gpu) -> Tiling:
        if self.across is not None:
            return self._transposing(self.across)
        # Elements that each thread can take before too few threads are left.
        share = int(np.prod(self.extents)) // (gpu.sm_count * 1024)
        widest = max(stream.itemsize for stream in self.heavy)
        lanes = self._lanes(min(16 // widest, max(_power_of_two(share), 4)))
        budget = (32 if widest == 1 else 16) // (2 if len(self.program.lines) > 40 else 1)
        chunks = 1 if self.reads_much else min(max(min(budget, share) // lanes, 1), 8)
        return Tiling(lanes, 1 << chunks.bit_length() - 1, 256 if share else 128)

    def _side(self, lanes: int) -> int:
        """Items that are reduced side by side, so that a warp reads whole lines of the cache."""
        leading, axis = max(self.heavy, key=lambda stream: stream.bytes), self.outer[0]
        run = lanes if axis == self.lane_axis else self.program.shape[self.lane_axis]
        if not isinstance(run, int):
            return 1
        if axis != self.lane_axis and (self.scans or leading.at.strides[axis] != run):
            return 1
        if axis != self.lane_axis and len(self.inner) == 1:  # reads run on into the next item
            return 1
        in_a_row = self.extents[axis] // (lanes if axis == self.lane_axis else 1)
        side = max(min(LINE_BYTES // (run * leading.itemsize), in_a_row, 32), 1)
        return 1 << side.bit_length() - 1

    def _reducing(self, gpu: Gpu) -> Tiling:
        program = self.program
        by_rows, widest = self.lane_axis in self.inner, max(s.itemsize for s in self.heavy)
        lanes = self._lanes(16 // widest)
        if widest == 1 and not by_rows:  # a team ends by sharing each lane's total, which is slow
            lanes = self._lanes(4 if np.prod(self.extents) < 2**24 else 8)
        items, depth = (
            int(np.prod([self.extents[a] for a in x])) for x in (self.outer, self.inner)
        )
        items, depth = (items, depth // lanes) if by_rows else (items // lanes, depth)
        # A free size may be far below its limit.
        busy = gpu.sm_count * 1024 / (items / 8 if dims.symbols(program.shape) else items)
        last = {axis for result in program.results for axis in self.changes[result.line]}
        rereads = not last.isdisjoint(self.inner)
        chunks = max(min(32 // lanes, 8) // (2 if lanes > 2 else 1), 2)
        team = _power_of_two(depth / chunks if rereads else min(depth / chunks, max(busy, 1)))
        side = self._side(lanes)
        if side == 1 and by_rows:
            most = 32 if self.scans else 1024 if busy > 512 else 512
            if dims.symbols(program.shape[self.split :]) and depth <= 2048:
                most = 32
            team = max(team, min(_power_of_two(depth / 2), 32), _power_of_two(min(busy, depth) / 2))
        else:
            chunks = max(chunks, 4 if widest * lanes == 16 else 8)
            team = _power_of_two(depth / chunks if rereads else min(depth / chunks, max(busy, 1)))
            most = (32 if self.scans else 512) // side
        team = min(team, most)
        needed = ceil_div(depth, team)
        chunks = needed if needed * lanes <= 32 and (rereads or needed <= chunks) else chunks
        return Tiling(lanes, min(chunks, 16), max(team * side, 128), team, side)

    def tiling(self, gpu: Gpu) -> Tiling:
        return self._reducing(gpu) if self.inner else self._mapping(gpu)
