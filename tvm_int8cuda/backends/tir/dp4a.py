"""The dp4a backend's schedule: four-byte dot products, for GPUs without int8 tensor cores."""

from typing import Any

from tvm.s_tir import Schedule

from ...problems import Gemm
from ...support.gpu import Gpu
from .compute import bind_to_threads, describe, finished, load_width
from .configs import Dot4, padded
from .intrinsics import dp4a


def scheduled(problem: Gemm, c: Dot4, gpu: Gpu) -> Any:
    s = Schedule(describe(problem, padded(problem, c.tile)))
    product, out = s.get_sblock("product"), s.get_sblock("out")
    entry, rows, columns, depth = s.get_loops(product)
    tile_m, thread_m, repeat_m = s.split(rows, [None, c.threads, c.repeats])
    tile_n, thread_n, repeat_n = s.split(columns, [None, c.threads, c.repeats])
    stage, k_inner, four = s.split(depth, [None, c.tile_k // 4, 4])
    s.reorder(entry, tile_m, tile_n, thread_m, thread_n, stage, k_inner, repeat_m, repeat_n, four)
    s.bind(s.fuse(entry, tile_m, tile_n), "blockIdx.x")
    s.bind(thread_m, "threadIdx.y")
    s.bind(thread_n, "threadIdx.x")
    s.set_scope(product, 0, "local")
    s.reverse_compute_at(out, thread_n, preserve_unit_loops=True)
    for name in "ab":
        shared = s.get_sblock(f"{name}_tile")
        s.set_scope(shared, 0, "shared")
        s.compute_at(shared, stage, preserve_unit_loops=True)
        bind_to_threads(s, shared, (c.threads, c.threads), min(4, load_width(problem, c.tile_k)))
        s.storage_align(shared, 0, -2, 8, 4)  # an odd count of words: fewer bank conflicts
    s.decompose_reduction(product, stage)
    for loop in (repeat_m, repeat_n, *s.get_loops(out)[-2:]):
        s.unroll(loop)
    if gpu.arch >= 61:
        s.tensorize(four, dp4a(problem.a_dtype, problem.b_dtype))
    else:
        s.unroll(four)
    return finished(s)
