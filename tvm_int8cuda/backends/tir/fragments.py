"""How a warp loads, multiplies and stores a fragment, in TVM's WMMA or MMA builtins."""

import functools
from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T  # noqa: N812

from .intrinsics import Builtin, register_fragment


@dataclass(frozen=True)
class Fragment:
    scopes: tuple[str, ...]  # of A, B and the sums
    intrinsics: dict[str, str]  # by role


def _number(tile: Any) -> Any:
    """TVM numbers the fragments of a buffer row by row."""
    (rows, columns), pitch, offset = tile.shape, tile.strides[0], tile.elem_offset
    return offset // pitch // rows * (pitch // columns) + offset % pitch // columns


def _wmma(m: int, n: int) -> dict[str, Builtin]:
    def move(builtin: Any, tile: Any, shared: Any, access: str, layout: str) -> None:
        address = shared.access_ptr(access, ptr_type=str(shared.dtype))
        T.evaluate(builtin(tile.data, m, n, 16, _number(tile), address, shared.strides[0], layout))

    def multiply(a: Any, b: Any, sums: Any) -> None:
        T.evaluate(T.tvm_mma_sync(*(x for t in (sums, a, b, sums) for x in (t.data, _number(t)))))

    return {
        "a": lambda shared, tile: move(T.tvm_load_matrix_sync, tile, shared, "r", "row_major"),
        "b": lambda shared, tile: move(T.tvm_load_matrix_sync, tile, shared, "r", "col_major"),
        "store": lambda tile, shared: move(T.tvm_store_matrix_sync, tile, shared, "w", "row_major"),
        "fill": lambda tile: T.evaluate(T.tvm_fill_fragment(tile.data, m, n, 16, _number(tile), 0)),
        "multiply": multiply,
    }


def _mma() -> dict[str, Builtin]:
    """16 x 16 x 32, as two m16n8k32.

    A lane keeps its 16 bytes of A or B, or its 8 sums, at the start of its own copy of the tile, and
    nvcc drops the rest. TVM's scope "warp" needs StorageRewrite, which WMMA_LOWERING turns off.
    """

    def held(tile: Any, first: int = 0) -> tuple[Any, Any]:
        return tile.data, tile.elem_offset + first

    def load(shared: Any, tile: Any, is_b: bool) -> None:
        # Eight lanes give the rows of each 8 x 16 block. A's go down first, and B's across.
        with T.thread_binding(0, 32, "threadIdx.x") as lane:
            down, across = (lane // 16, lane // 8 % 2) if is_b else (lane // 8 % 2, lane // 16)
            at = (down * 8 + lane % 8) * shared.strides[0] + across * 16
            source = shared.access_ptr("r", ptr_type="int8"), at
            T.evaluate(T.ptx_legacy.ldmatrix(False, 4, ".b16", *held(tile), *source, dtype="int8"))

    def multiply(a: Any, b: Any, sums: Any) -> None:
        kind = "m16n8k32", "row", "col", "int8", "int8", "int32"
        for half in range(2):
            operands = *held(a), *held(b, 8 * half), *held(sums, 4 * half)
            T.evaluate(T.ptx_legacy.mma(*kind, *operands, False, dtype="int32"))

    def store(tile: Any, shared: Any) -> None:
        with T.thread_binding(0, 32, "threadIdx.x") as lane:
            for i in range(8):
                row, column = lane // 4 + i // 2 % 2 * 8, i // 4 * 8 + lane % 4 * 2 + i % 2
                T.buffer_store(shared, tile[0, i], [row, column])

    def fill(tile: Any) -> None:
        for i in range(8):
            T.buffer_store(tile, 0, [0, i])

    return {
        "a": functools.partial(load, is_b=False),
        "b": functools.partial(load, is_b=True),
        "store": store,
        "fill": fill,
        "multiply": multiply,
    }


@functools.cache
def fragment_of(m: int, n: int, k: int) -> Fragment:
    is_wmma = k == 16
    scopes = ("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator") if is_wmma else ("local",) * 3
    return Fragment(
        scopes, register_fragment((m, n, k), scopes, _wmma(m, n) if is_wmma else _mma())
    )
