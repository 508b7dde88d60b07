"""Tensorization patterns for TVM's WMMA builtins and for dp4a.

TVM's own collection has int8 fragments of 16 x 16 x 16 only, and takes half a minute to import.
"""

import functools
from collections.abc import Callable
from typing import Any

from tvm.s_tir import TensorIntrin
from tvm.script import tirx as T  # noqa: N812

SHARED = "shared.dyn"
ACCUMULATOR = "wmma.accumulator"


def _register(name: str, pattern: Any, replacement: Any) -> str:
    TensorIntrin.register(f"int8cuda_{name}", pattern, replacement, override=True)
    return f"int8cuda_{name}"


def _fragment_number(tile: Any) -> Any:
    """TVM numbers the fragments of a buffer row by row."""
    (rows, columns), pitch, offset = tile.shape, tile.strides[0], tile.elem_offset
    return offset // pitch // rows * (pitch // columns) + offset % pitch // columns


def _tile(handle: Any, shape: tuple[int, int], dtype: str, scope: str, strides: Any = ()) -> Any:
    return T.match_buffer(
        handle, shape, dtype, scope=scope, strides=strides, align=64, offset_factor=shape[1]
    )


def _copy(
    name: str, shape: Any, dtype: str, scopes: tuple[str, str], builtin: Callable[..., Any]
) -> str:
    rows, columns = shape

    @T.prim_func(s_tir=True)
    def pattern(a: T.handle, b: T.handle) -> None:
        source = _tile(a, shape, dtype, scopes[0])
        target = _tile(b, shape, dtype, scopes[1])
        with T.sblock("root"):
            T.reads(source[0:rows, 0:columns])
            T.writes(target[0:rows, 0:columns])
            for i, j in T.grid(rows, columns):
                with T.sblock("copy"):
                    y, x = T.axis.remap("SS", [i, j])
                    target[y, x] = source[y, x]

    @T.prim_func(s_tir=True)
    def replacement(a: T.handle, b: T.handle) -> None:
        source = _tile(a, shape, dtype, scopes[0], _any_strides())
        target = _tile(b, shape, dtype, scopes[1], _any_strides())
        with T.sblock("root"):
            T.reads(source[0:rows, 0:columns])
            T.writes(target[0:rows, 0:columns])
            T.evaluate(builtin(source, target))

    return _register(name, pattern, replacement)


def _any_strides() -> list[Any]:
    return [T.int32(), T.int32()]


def _fill(m: int, n: int) -> str:
    @T.prim_func(s_tir=True)
    def pattern(c: T.handle) -> None:
        sums = _tile(c, (m, n), "int32", ACCUMULATOR)
        with T.sblock("root"):
            T.reads()
            T.writes(sums[0:m, 0:n])
            for i, j in T.grid(m, n):
                with T.sblock("fill"):
                    y, x = T.axis.remap("SS", [i, j])
                    sums[y, x] = 0

    @T.prim_func(s_tir=True)
    def replacement(c: T.handle) -> None:
        sums = _tile(c, (m, n), "int32", ACCUMULATOR, _any_strides())
        with T.sblock("root"):
            T.reads()
            T.writes(sums[0:m, 0:n])
            T.evaluate(T.tvm_fill_fragment(sums.data, m, n, 16, _fragment_number(sums), 0))

    return _register(f"fill_{m}x{n}", pattern, replacement)


def _multiply(m: int, n: int) -> str:
    def builtin(*tiles: Any) -> Any:
        return T.tvm_mma_sync(
            *(part for tile in tiles for part in (tile.data, _fragment_number(tile)))
        )

    @T.prim_func(s_tir=True)
    def pattern(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = _tile(a, (m, 16), "int8", "wmma.matrix_a")
        right = _tile(b, (n, 16), "int8", "wmma.matrix_b")
        sums = _tile(c, (m, n), "int32", ACCUMULATOR)
        with T.sblock("root"):
            T.reads(sums[0:m, 0:n], left[0:m, 0:16], right[0:n, 0:16])
            T.writes(sums[0:m, 0:n])
            for i, j, k in T.grid(m, n, 16):
                with T.sblock("multiply"):
                    y, x, r = T.axis.remap("SSR", [i, j, k])
                    sums[y, x] = sums[y, x] + T.cast(left[y, r], "int32") * T.cast(
                        right[x, r], "int32"
                    )

    @T.prim_func(s_tir=True)
    def replacement(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = _tile(a, (m, 16), "int8", "wmma.matrix_a", _any_strides())
        right = _tile(b, (n, 16), "int8", "wmma.matrix_b", _any_strides())
        sums = _tile(c, (m, n), "int32", ACCUMULATOR, _any_strides())
        with T.sblock("root"):
            T.reads(sums[0:m, 0:n], left[0:m, 0:16], right[0:n, 0:16])
            T.writes(sums[0:m, 0:n])
            T.evaluate(builtin(sums, left, right, sums))

    return _register(f"multiply_{m}x{n}", pattern, replacement)


@functools.cache
def wmma(m: int, n: int) -> dict[str, str]:
    """By role, for fragments of m x n x 16."""

    def load(layout: str) -> Callable[..., Any]:
        return lambda shared, tile: T.tvm_load_matrix_sync(
            tile.data,
            m,
            n,
            16,
            _fragment_number(tile),
            shared.access_ptr("r", ptr_type="int8"),
            shared.strides[0],
            layout,
        )

    def store(tile: Any, shared: Any) -> Any:
        return T.tvm_store_matrix_sync(
            tile.data,
            m,
            n,
            16,
            _fragment_number(tile),
            shared.access_ptr("w", ptr_type="int32"),
            shared.strides[0],
            "row_major",
        )

    return {
        "a": _copy(f"a_{m}x{n}", (m, 16), "int8", (SHARED, "wmma.matrix_a"), load("row_major")),
        "b": _copy(f"b_{m}x{n}", (n, 16), "int8", (SHARED, "wmma.matrix_b"), load("col_major")),
        "store": _copy(f"store_{m}x{n}", (m, n), "int32", (ACCUMULATOR, SHARED), store),
        "fill": _fill(m, n),
        "multiply": _multiply(m, n),
    }


@functools.cache
def dp4a(a_dtype: str, b_dtype: str) -> str:
    """TVM's CUDA and SPIR-V generators both know the extern function __dp4a."""

    def vector(handle: Any, length: int, dtype: str, scope: str) -> Any:
        return T.match_buffer(handle, (length,), dtype, scope=scope, align=4, offset_factor=1)

    @T.prim_func(s_tir=True)
    def pattern(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = vector(a, 4, a_dtype, "shared")
        right = vector(b, 4, b_dtype, "shared")
        total = vector(c, 1, "int32", "local")
        with T.sblock("root"):
            T.reads(total[0], left[0:4], right[0:4])
            T.writes(total[0])
            for k in range(4):
                with T.sblock("multiply"):
                    r = T.axis.reduce(4, k)
                    total[0] = total[0] + T.cast(left[r], "int32") * T.cast(right[r], "int32")

    @T.prim_func(s_tir=True)
    def replacement(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = vector(a, 4, a_dtype, "shared")
        right = vector(b, 4, b_dtype, "shared")
        total = vector(c, 1, "int32", "local")
        with T.sblock("root"):
            T.reads(total[0], left[0:4], right[0:4])
            T.writes(total[0])
            total[0] = total[0] + T.call_pure_extern(
                "int32",
                "__dp4a",
                left.vload([0], a_dtype + "x4"),
                right.vload([0], b_dtype + "x4"),
                0,
            )

    return _register(f"dp4a_{a_dtype}_{b_dtype}", pattern, replacement)
