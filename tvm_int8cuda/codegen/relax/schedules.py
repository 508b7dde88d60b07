"""Schedules for what TVM runs: the first of its defaults that builds and fits the GPU, else a plain one."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

from ...support.gpu import Gpu
from ...toolchain.tvm_source import launches_of
from ..targets import gpu_of
from .lift_scratch import sizes_as_called, with_scratch_as_params

SHARED_BYTES = "int8cuda.shared_bytes"  # on a function: the most that its launches need
WHY_PLAIN = "int8cuda.why_plain"  # the attribute of a function that TVM's defaults failed on
_MOST_BLOCKS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
_MOST_THREADS = 1024
_MOST_STATIC_BYTES = 48 * 1024
_PLAIN_THREADS = 256

Ranges = dict[Any, tuple[int, int]]


class _UnfitError(Exception):
    """The schedule builds, but its launch would fail."""


def _bounds(value: Any, ranges: Ranges) -> tuple[int, int]:
    analyzer = tvm.sym.Analyzer()
    for var, (low, high) in ranges.items():
        analyzer.update(var, tvm.sym.ConstIntBound(low, high))
    found = analyzer.const_int_bound(
        tirx.const(value, "int64") if isinstance(value, int) else value
    )
    return int(found.min_value), int(found.max_value)


def _ranges_by_function(module: Any) -> dict[Any, Ranges]:
    """What each TIR function's variables range over in all its calls. Unbounded ones count as 1."""
    found: dict[Any, Ranges] = defaultdict(dict)
    for caller in (f for f in module.functions.values() if isinstance(f, relax.Function)):
        limits = {str(k): int(v) for k, v in caller.attrs.get("tir_var_upper_bound", {}).items()}
        for call in (b.value for block in caller.body.blocks for b in block.bindings):
            if getattr(getattr(call, "op", None), "name", "") != "relax.call_tir":
                continue
            ranges = found[call.args[0]]
            for var, size in sizes_as_called(module[call.args[0]], call).items():
                free = {v: (1, limits.get(v.name, 1)) for v in tirx.analysis.undefined_vars(size)}
                both = *_bounds(size, free), *ranges.get(var, ())
                ranges[var] = min(both), max(both)
    return found


def _blocks(schedule: Any) -> list[Any]:
    return schedule.get_child_blocks(schedule.get_sblock("root"))


def _is_reduced(axis: Any) -> bool:
    return axis.iter_type == tirx.IterVar.CommReduce


def _bind_each_element(schedule: Any, loops: list[Any]) -> None:
    blocks, threads = schedule.split(schedule.fuse(*loops), [None, _PLAIN_THREADS])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")


def _bind_as_they_are(schedule: Any, loops: list[Any]) -> None:
    """Binds the loops as they are, for extents that TVM cannot multiply together."""
    schedule.bind(loops[0], "blockIdx.x")
    last = schedule.get(loops[-1]).extent
    if len(loops) > 1 and isinstance(last, tirx.IntImm) and last.value <= _MOST_THREADS:
        schedule.bind(loops[-1], "threadIdx.x")


def plain(function: Any) -> Any:
    """A launch for each block of the function, with a thread for each element of its result."""
    try:
        return _plain(function, _bind_each_element)
    except tvm.error.InternalError:  # TVM cannot join loops whose extents hold some quotients
        return _plain(function, _bind_as_they_are)


def _plain(function: Any, bind: Callable[[Any, list[Any]], None]) -> Any:
    schedule = s_tir.Schedule(function)
    for block in _blocks(schedule):
        axes = list(zip(schedule.get_loops(block), schedule.get(block).iter_vars, strict=False))
        reduced = [loop for loop, axis in axes if _is_reduced(axis)]
        free = [loop for loop, axis in axes if not _is_reduced(axis)]
        free = free or [schedule.add_unit_loop(reduced[0] if reduced else block)]
        schedule.reorder(*free, *reduced)
        bind(schedule, free)
        if reduced and schedule.get(block).init is not None:  # a sum of nothing is still stored
            schedule.decompose_reduction(block, reduced[0])
    return schedule.mod["main"]


def _may_reduce_nothing(function: Any, ranges: Ranges) -> bool:
    schedule = s_tir.Schedule(function)
    axes = [axis for block in _blocks(schedule) for axis in schedule.get(block).iter_vars]
    return any(_is_reduced(axis) and _bounds(axis.dom.extent, ranges)[0] < 1 for axis in axes)


def _reduces_one_value(function: Any) -> bool:
    schedule = s_tir.Schedule(function)
    return any(
        block.init is not None
        and all(_is_one(axis.dom.extent) for axis in block.iter_vars if _is_reduced(axis))
        for block in map(schedule.get, _blocks(schedule))
    )


def _is_one(extent: Any) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value == 1


def _check_launches(function: Any, ranges: Ranges, gpu: Gpu, target: Any) -> int:
    """Gives the most shared memory that one of them needs."""
    most_shared = 0
    named = {var.name: extent for var, extent in ranges.items()}
    whole = with_scratch_as_params(function, len(function.params))
    for launch in launches_of(whole, target):
        most = {
            key: _bounds(
                v, {x: named.get(x.name, (1, 1)) for x in tirx.analysis.undefined_vars(v)}
            )[1]
            for key, v in launch.extents.items()
        }
        shared = launch.static_bytes + most.get("tirx.use_dyn_shared_memory", 0)
        if shared > gpu.shared_bytes or launch.static_bytes > _MOST_STATIC_BYTES:
            raise _UnfitError(f"it needs {shared} bytes of shared memory, too many for {gpu.name}")
        for key, limit in _MOST_BLOCKS.items():
            if most.get(key, 1) > limit:
                raise _UnfitError(f"its {key} reaches {most[key]}, and the limit is {limit}")
        threads = (
            most.get("threadIdx.x", 1) * most.get("threadIdx.y", 1) * most.get("threadIdx.z", 1)
        )
        if threads > _MOST_THREADS:
            raise _UnfitError(f"it has {threads} threads in a block")
        most_shared = max(most_shared, shared)
    return most_shared


def _scheduled(function: Any, ranges: Ranges, target: Any) -> Any:
    if _may_reduce_nothing(function, ranges):
        return plain(function).with_attr(WHY_PLAIN, "it may sum over no values")
    if _reduces_one_value(function):  # TVM's rules would apply what follows to its first value too
        return plain(function)
    # TVM takes half a minute to lower its tensor-core matmul for a free size.
    function = function.with_attr("dlight.do_not_tensorize", True)
    reason, rules = "no rule matches it", dlight.gpu
    for rule in (rules.Matmul, rules.GEMV, rules.Reduction, rules.GeneralReduction, rules.Fallback):
        try:
            if not (found := rule().apply(function, target, False)):
                continue
            scheduled = (found[0] if isinstance(found, list) else found).mod["main"]
            if rule is rules.Fallback:  # which has one grid axis, and shares no memory
                return scheduled
            shared = _check_launches(scheduled, ranges, gpu_of(target), target)
            return scheduled.with_attr(SHARED_BYTES, shared)
        except _UnfitError as error:
            reason = str(error)
            break
        except Exception as error:  # the rules fail with errors of every class
            reason = f"its rule {rule.__name__} fails with {type(error).__name__}"
    return plain(function).with_attr(WHY_PLAIN, reason)


@tvm.transform.module_pass(opt_level=0, name="ApplySchedules")
def apply_schedules(module: Any, context: Any) -> Any:
    """In place of dlight's ApplyDefaultSchedule."""
    target, ranges, module = (
        tvm.target.Target.current(),
        _ranges_by_function(module),
        module.clone(),
    )
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled"):
            scheduled = _scheduled(function, ranges[name], target)
            module[name] = scheduled.with_attr("tirx.is_scheduled", True)
    return module
