"""The tensorcore backend's schedule, on TVM's int8 WMMA and MMA builtins."""

from typing import Any

from tvm.s_tir import Schedule

from ...problems import Gemm
from ..base import alignment
from .compute import bind_to_threads, describe, finished, load_width
from .configs import Wmma, padded
from .fragments import fragment_of
from .intrinsics import SHARED


def _by_fragments(s: Schedule, block: Any, shape: tuple[int, int], intrinsic: str) -> Any:
    rows, columns = s.get_loops(block)[-2:]
    down, row = s.split(rows, [None, shape[0]])
    across, column = s.split(columns, [None, shape[1]])
    s.reorder(down, across, row, column)
    s.unroll(down)
    s.unroll(across)
    fragment = s.blockize(row)
    s.tensorize(fragment, intrinsic)
    return fragment


def apply(s: Schedule, problem: Gemm, c: Wmma) -> None:
    """Schedules what `describe` made."""
    kind = fragment_of(c.fragment_m, c.fragment_n, c.fragment_k)
    intrinsics = kind.intrinsics
    warps = c.warps_m * c.warps_n
    product, out = s.get_sblock("product"), s.get_sblock("out")
    entry, rows, columns, depth = s.get_loops(product)
    tile_m, warp_m, repeat_m, row = s.split(rows, [None, c.warps_m, c.repeats_m, c.fragment_m])
    tile_n, warp_n, repeat_n, column = s.split(
        columns, [None, c.warps_n, c.repeats_n, c.fragment_n]
    )
    stage, k_inner, at = s.split(depth, [None, c.tile_k // c.fragment_k, c.fragment_k])
    s.reorder(
        entry, tile_m, tile_n, warp_m, warp_n, stage, k_inner, repeat_m, repeat_n, row, column, at
    )
    fragment = s.blockize(row)
    tile, warp = s.fuse(entry, tile_m, tile_n), s.fuse(warp_m, warp_n)
    s.bind(tile, "blockIdx.x")
    s.bind(warp, "threadIdx.y")

    for index, (name, height) in enumerate((("a", c.fragment_m), ("b", c.fragment_n))):
        shared = s.get_sblock(f"{name}_tile")
        s.set_scope(shared, 0, SHARED)
        s.compute_at(shared, stage, preserve_unit_loops=True)
        shifted = name == "a" and problem.a_dtype == "uint8"
        bind_to_threads(s, shared, (warps, 32), load_width(problem, c.tile_k, shifted))
        s.storage_align(shared, 0, -2, 32, 16)  # an odd count of 16 bytes: no bank conflicts
        registers = s.cache_read(fragment, index, kind.scopes[index])
        s.compute_at(registers, k_inner, preserve_unit_loops=True)
        _by_fragments(s, registers, (height, c.fragment_k), intrinsics[name])

    s.set_scope(fragment, 0, SHARED)
    store = s.cache_write(fragment, 0, kind.scopes[2])
    s.reverse_compute_at(store, warp, preserve_unit_loops=True)
    s.reverse_compute_at(out, tile, preserve_unit_loops=True)
    bind_to_threads(s, out, (warps, 32), alignment(problem.n, 4))
    store = _by_fragments(s, store, (c.fragment_m, c.fragment_n), intrinsics["store"])
    s.storage_align(store, 0, -2, 16, 8)

    fill = s.decompose_reduction(fragment, stage)
    s.tensorize(s.get_loops(s.get_child_blocks(fill)[0])[-2], intrinsics["fill"])
    s.tensorize(s.get_loops(s.get_child_blocks(fragment)[0])[-3], intrinsics["multiply"])
    for loop in (k_inner, repeat_m, repeat_n):
        s.unroll(loop)
    if c.stages > 1:
        s.annotate(stage, "software_pipeline_stage", [0, 0, c.stages - 1])
        s.annotate(stage, "software_pipeline_order", [0, 1, 2])
        s.annotate(stage, "software_pipeline_async_stages", [0])


def unscheduled(problem: Gemm, c: Wmma) -> Any:
    return describe(problem, padded(problem, c.tile), shift_a=problem.a_dtype == "uint8")


def scheduled(problem: Gemm, c: Wmma) -> Any:
    s = Schedule(unscheduled(problem, c))
    apply(s, problem, c)
    return finished(s)
