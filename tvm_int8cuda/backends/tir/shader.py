"""The dp4a backend's kernel for Vulkan: products and convolutions, with sizes as arguments.

It is written out in TIR, as a schedule can tile only sizes that it knows.
"""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T  # noqa: N812

from ...problems import Conv2d, GroupedConv2d, Product
from ...problems.rows import GROUP
from ...support import dims
from ...support.dims import Dim, Symbol
from ..base import alignment
from .compute import finish
from .configs import Dot4

WORD = 4  # bytes


def _slot(c: Dot4, word: Any, thread: Any, repeat: Any) -> Any:
    """Where a tile keeps a word of the row `repeat * threads + thread`."""
    return (repeat * c.threads + thread) * (c.tile_k // WORD + 1) + word


def _tile_words(c: Dot4) -> int:
    return _slot(c, c.tile_k // WORD - 1, c.threads - 1, c.repeats - 1) + 1


class _Writer:
    """A workgroup computes a square tile. A thread's rows and columns are `threads` apart."""

    def __init__(
        self, problem: Product, config: Dot4, tensors: dict[str, Any], sizes: dict[Symbol, Any]
    ) -> None:
        self.problem, self.config, self.tensors, self.sizes = problem, config, tensors, sizes
        self.batch, self.m, self.n, self.k = map(self.size, problem.extents)
        self.groups = problem.groups if isinstance(problem, GroupedConv2d) else 1
        if self.groups > 1:  # each is an entry of the batch, with its own filters
            self.batch, self.n = self.size(self.groups), self.n // self.groups
        self.dtypes = {"a": problem.a_dtype, "b": problem.b_dtype}

    def size(self, dim: Dim) -> Any:
        return _size(dim, self.sizes)

    def _read(self, name: str, at: Any, lanes: int) -> Any:
        return self.tensors[name][at if lanes == 1 else tirx.Ramp(at, 1, lanes)]

    def _filled(self, name: str, value: Any, lanes: int) -> Any:
        byte = value.astype(self.dtypes[name])
        return byte if lanes == 1 else tirx.Broadcast(byte, lanes)

    def _entry_of(self, name: str) -> Any:
        is_shared = self.problem.batches[name == "b"] == self.groups == 1
        return 0 if is_shared else self.entry

    def _from_matrix(self, name: str, row: Any, at: Any, lanes: int) -> Any:
        first = self._entry_of(name) * (self.n if name == "b" else self.m)
        return self._read(name, (first + row) * self.k + at, lanes)

    def _from_image(self, conv: Conv2d, row: Any, at: Any, lanes: int) -> Any:
        window, height, width = conv.window, self.size(conv.height), self.size(conv.width)
        out_height, out_width = map(self.size, window.output(conv.height, conv.width))
        channels = conv.channels // self.groups
        line, tap = tirx.truncdiv(row, out_width), at // channels
        places = tirx.truncmod(line, out_height), tirx.truncmod(row, out_width)
        taps = tap // window.size[1], tap % window.size[1]
        y, x = (
            places[i] * window.stride[i] + taps[i] * window.dilation[i] - window.padding[i]
            for i in range(2)
        )
        pixel = (tirx.truncdiv(line, out_height) * height + y) * width + x
        channel = self._entry_of("a") * channels + at % channels
        found = self._read("a", pixel * conv.channels + channel, lanes)
        if not any(window.padding):
            return found
        if conv.epilogue.a_params:
            padding = self.tensors["a_params"][1].astype("int32")
        else:
            padding = tirx.const(conv.pad_value, "int32")
        is_inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
        return tirx.if_then_else(is_inside, found, self._filled("a", padding, lanes))

    def _word(self, name: str, row: Any, at: Any) -> Any:
        """Zeros past the end of a row. Rows past the last repeat it, and give nothing that is stored."""
        problem, depth = self.problem, self.problem.extents[3]
        conv = problem if isinstance(problem, Conv2d) and name == "a" else None
        row = tirx.min(row, (self.m if name == "a" else self.n) - 1)

        def read(at: Any, lanes: int) -> Any:
            if conv and not conv.is_pointwise:
                found = self._from_image(conv, row, at, lanes)
            else:
                found = self._from_matrix(name, row, at, lanes)
            if dims.divide(depth, self.config.tile_k) is not None:
                return found
            zeros = self._filled(name, tirx.const(0, "int32"), lanes)
            return tirx.if_then_else(at < self.k, found, zeros)

        if alignment(conv.channels // self.groups if conv else depth) >= WORD:
            return read(at, WORD)
        return tirx.Shuffle([read(at + i, 1) for i in range(WORD)], list(range(WORD)))

    def _shares(self) -> Iterator[tuple[str, int, Any, Any]]:
        """The words of each stage that a thread copies: the operand, a number, the row and the word."""
        c, words = self.config, self.config.tile_k // WORD
        thread = self.y * c.threads + self.x
        for name, i in product("ab", range(c.repeats * words // c.threads)):
            yield name, i, thread // words + i * (c.threads**2 // words), thread % words

    def _fetch(self, stage: Any) -> None:
        for name, i, row, word in self._shares():
            at = stage * self.config.tile_k + word * WORD
            found = self._word(name, self.corner[name] + row, at)
            T.buffer_store(self.fetched[name], found, [i])

    def _share(self) -> None:
        c = self.config
        for name, i, row, word in self._shares():
            slot = _slot(c, word, row % c.threads, row // c.threads)
            T.buffer_store(self.tiles[name], self.fetched[name][i], [slot])

    def _multiply(self) -> None:
        c = self.config
        for word in range(c.tile_k // WORD):
            rows, columns = (
                [T.Bind(self.tiles[name][_slot(c, word, thread, i)]) for i in range(c.repeats)]
                for name, thread in (("a", self.y), ("b", self.x))
            )
            for i, pair in enumerate(product(rows, columns)):
                total = tirx.call_pure_extern("int32", "__dp4a", *pair, self.sums[i])
                T.buffer_store(self.sums, total, [i])

    def _places(self) -> Iterator[tuple[int, Any, Any]]:
        """The number, the row and the column of each of a thread's sums."""
        c = self.config
        for i, (down, across) in enumerate(product(range(c.repeats), repeat=2)):
            row = self.corner["a"] + down * c.threads + self.y
            yield i, row, self.corner["b"] + across * c.threads + self.x

    def _zeros(self, dtype: str) -> Any:
        made = T.alloc_buffer((self.config.repeats**2,), dtype, scope="local")
        for i in range(self.config.repeats**2):
            T.buffer_store(made, tirx.const(0, dtype), [i])
        return made

    def _scale_group(self, totals: Any, stage: Any) -> None:
        """After the last stage of a group of columns, moves the sums into float totals."""
        stages = GROUP // self.config.tile_k
        with T.If(stage % stages == stages - 1), T.Then():
            for i, row, _ in self._places():
                at = self._entry_of("a"), tirx.min(row, self.m - 1), stage // stages
                scaled = self.sums[i].astype("float32") * self.tensors["a_scales"][at]
                T.buffer_store(totals, totals[i] + scaled, [i])
                T.buffer_store(self.sums, 0, [i])

    def _store(self, totals: Any) -> None:
        entry, first = (0, self.entry * self.n) if self.groups > 1 else (self.entry, 0)
        for i, row, column in self._places():
            with T.If(tirx.all(row < self.m, column < self.n)), T.Then():
                place = entry, row, first + column
                value = finish(self.problem, self.tensors, totals[i], *place, self.k)
                T.buffer_store(self.tensors["out"], value, list(place))

    def write(self) -> None:
        c, side = self.config, self.config.tile[0]
        down, across = (tirx.truncdiv(n + side - 1, side) for n in (self.m, self.n))
        stages = tirx.truncdiv(self.k + c.tile_k - 1, c.tile_k)
        with (
            T.launch_thread("blockIdx.x", self.batch * down * across) as tile,
            T.launch_thread("threadIdx.y", c.threads) as self.y,
            T.launch_thread("threadIdx.x", c.threads) as self.x,
        ):
            self.entry = tirx.truncdiv(tile, down * across)
            self.corner = {
                "a": tirx.truncmod(tirx.truncdiv(tile, across), down) * side,
                "b": tirx.truncmod(tile, across) * side,
            }
            self.tiles, self.fetched = (
                {x: T.alloc_buffer((n,), f"{self.dtypes[x]}x4", scope=scope) for x in "ab"}
                for n, scope in (
                    (_tile_words(c), "shared"),
                    (c.repeats * c.tile_k // WORD // c.threads, "local"),
                )
            )
            self.sums, has_scales = self._zeros("int32"), self.problem.epilogue.group_scales
            totals = self._zeros("float32") if has_scales else self.sums
            self._fetch(0)
            with T.serial(stages) as stage:
                self._share()
                T.evaluate(T.tvm_storage_sync("shared"))
                # The next stage travels while this one is multiplied.
                with T.If(stage + 1 < stages), T.Then():
                    self._fetch(stage + 1)
                self._multiply()
                if has_scales:
                    self._scale_group(totals, stage)
                T.evaluate(T.tvm_storage_sync("shared"))
            self._store(totals)


def _size(dim: Dim, sizes: Mapping[Symbol, Any]) -> Any:
    found = dims.substitute(dim, sizes, tirx.max)
    return tirx.const(found, "int32") if isinstance(found, int) else found


def shader(
    problem: Product,
    configs: Mapping[int, Dot4],
    size: Dim = 0,
    shapes: Mapping[str, tuple[int | None, ...]] = {},
) -> Any:
    """Takes the problem's inputs, the values of its symbols, and "out".

    Each of `configs` is keyed by the largest `size` that it serves, in rising order.
    A tensor may come in any of `shapes` that has as many elements, so that no reshape copies it.
    None is a free size.
    """
    specs = problem.inputs | problem.outputs

    def argument(name: str) -> Any:
        shape = [
            tirx.const(dim, "int64") if isinstance(dim, int) else T.int64()
            for dim in shapes.get(name, specs[name].shape)
        ]
        return T.arg(name, T.Buffer(shape, specs[name].dtype))

    with IRBuilder() as builder, T.prim_func(s_tir=True, private=True):
        T.func_attr({"tirx.is_scheduled": True, "tirx.noalias": True})
        given = {name: argument(name) for name in problem.inputs}
        sizes = {s: T.arg(str(s), T.int64()).astype("int32") for s in problem.symbols}
        given["out"] = argument("out")
        with T.sblock("root"):
            # Nothing needs these regions, and TVM divides by zero if it works them out.
            T.reads()
            T.writes()
            tensors = {}
            for name, spec in specs.items():
                shape = [dims.product(spec.shape)] if name in ("a", "b") else spec.shape
                extents = [_size(dim, sizes) for dim in shape]
                tensors[name] = T.decl_buffer(extents, spec.dtype, data=given[name].data)
            *smaller, (_, last) = configs.items()
            with contextlib.ExitStack() as otherwise:
                for up_to, config in smaller:
                    otherwise.enter_context(T.If(_size(size, sizes) <= up_to))
                    with T.Then():
                        _Writer(problem, config, tensors, sizes).write()
                    otherwise.enter_context(T.Else())
                _Writer(problem, last, tensors, sizes).write()
    return builder.get()
