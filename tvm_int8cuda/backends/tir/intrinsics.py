"""Tensorization patterns for tensor-core fragments and for dp4a.

TVM's own collection has int8 fragments of 16 x 16 x 16 only, and takes half a minute to import.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm.s_tir import TensorIntrin
from tvm.script import tirx as T  # noqa: N812

SHARED = "shared.dyn"
Builtin = Callable[..., None]  # emits statements, given the tiles


def _register(name: str, pattern: Any, replacement: Any) -> str:
    TensorIntrin.register(f"int8cuda_{name}", pattern, replacement, override=True)
    return f"int8cuda_{name}"


def _tile(handle: Any, shape: tuple[int, int], dtype: str, scope: str, strides: Any = ()) -> Any:
    return T.match_buffer(
        handle, shape, dtype, scope=scope, strides=strides, align=64, offset_factor=shape[1]
    )


def _copy(name: str, shape: Any, dtype: str, scopes: tuple[str, str], builtin: Builtin) -> str:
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
            builtin(source, target)

    return _register(name, pattern, replacement)


def _any_strides() -> list[Any]:
    return [T.int32(), T.int32()]


def _fill(name: str, shape: tuple[int, int], scope: str, builtin: Builtin) -> str:
    m, n = shape

    @T.prim_func(s_tir=True)
    def pattern(c: T.handle) -> None:
        sums = _tile(c, shape, "int32", scope)
        with T.sblock("root"):
            T.reads()
            T.writes(sums[0:m, 0:n])
            for i, j in T.grid(m, n):
                with T.sblock("fill"):
                    y, x = T.axis.remap("SS", [i, j])
                    sums[y, x] = 0

    @T.prim_func(s_tir=True)
    def replacement(c: T.handle) -> None:
        sums = _tile(c, shape, "int32", scope, _any_strides())
        with T.sblock("root"):
            T.reads()
            T.writes(sums[0:m, 0:n])
            builtin(sums)

    return _register(name, pattern, replacement)


def _multiply(name: str, shape: tuple[int, ...], scopes: Sequence[str], builtin: Builtin) -> str:
    m, n, depth = shape

    @T.prim_func(s_tir=True)
    def pattern(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = _tile(a, (m, depth), "int8", scopes[0])
        right = _tile(b, (n, depth), "int8", scopes[1])
        sums = _tile(c, (m, n), "int32", scopes[2])
        with T.sblock("root"):
            T.reads(sums[0:m, 0:n], left[0:m, 0:depth], right[0:n, 0:depth])
            T.writes(sums[0:m, 0:n])
            for i, j, k in T.grid(m, n, depth):
                with T.sblock("multiply"):
                    y, x, r = T.axis.remap("SSR", [i, j, k])
                    sums[y, x] = sums[y, x] + T.cast(left[y, r], "int32") * T.cast(
                        right[x, r], "int32"
                    )

    @T.prim_func(s_tir=True)
    def replacement(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = _tile(a, (m, depth), "int8", scopes[0], _any_strides())
        right = _tile(b, (n, depth), "int8", scopes[1], _any_strides())
        sums = _tile(c, (m, n), "int32", scopes[2], _any_strides())
        with T.sblock("root"):
            T.reads(sums[0:m, 0:n], left[0:m, 0:depth], right[0:n, 0:depth])
            T.writes(sums[0:m, 0:n])
            builtin(left, right, sums)

    return _register(name, pattern, replacement)


def register_fragment(
    shape: tuple[int, int, int], scopes: Sequence[str], builtins: Mapping[str, Builtin]
) -> dict[str, str]:
    """The names of the intrinsics, by role. `scopes` are those of A, B and the sums."""
    (m, n, k), name = shape, {role: "{}_{}x{}x{}".format(role, *shape) for role in builtins}
    return {
        "a": _copy(name["a"], (m, k), "int8", (SHARED, scopes[0]), builtins["a"]),
        "b": _copy(name["b"], (n, k), "int8", (SHARED, scopes[1]), builtins["b"]),
        "store": _copy(name["store"], (m, n), "int32", (scopes[2], SHARED), builtins["store"]),
        "fill": _fill(name["fill"], (m, n), scopes[2], builtins["fill"]),
        "multiply": _multiply(name["multiply"], shape, scopes, builtins["multiply"]),
    }


@functools.cache
def dp4a(a_dtype: str, b_dtype: str) -> str:
    """TVM's CUDA generator knows the extern function __dp4a."""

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
