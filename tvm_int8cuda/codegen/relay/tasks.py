"""AutoTVM tasks, for fused problems of every kind and for single operators.

Both have the name OP_BACKEND.int8cuda. A fused task's one argument is its problem as JSON; an
operator's are its tensors and attributes.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import autotvm, te, topi

from ...backends.base import Config
from ...backends.cudnn.int8x32 import CudnnInt8x32
from ...backends.registry import BACKENDS, backends_for
from ...problems import Gemm, Problem, Program, Spec, serial
from ...strategy.choice import Choice, Variant
from ...strategy.selection import Strategy
from ...support import dims
from ...support.gpu import Gpu
from ...support.names import NAME
from ..targets import gpu_of, make_target
from . import knobs
from .launching import embedding
from .launching.commands import MEASURED_LAUNCHES, CommandList
from .operators import LOWER, lowered

LIBRARIES = ("cutlass", "cublas", "cudnn")  # the backends whose kernels serve single operators


def _with_config(choice: Choice, config: Config) -> Choice:
    return dataclasses.replace(choice, variants=(Variant(0, config, "AutoTVM"),))


@functools.cache
def candidates(problem: Problem, backend: str, gpu: Gpu) -> list[Choice]:
    """What a tuner may pick. The first is what is built with no log."""
    usual = Strategy(gpu, backend if backend in BACKENDS else None).choose(problem)
    chosen = backends_for(problem)[backend]
    configs = [usual.variants[0].config] if usual.backend is chosen else []
    configs += chosen.configs(problem, gpu, problem)
    usual = dataclasses.replace(usual, backend=chosen)
    every = [_with_config(usual, config) for config in dict.fromkeys(configs)]
    # The weights are packed when the module is partitioned, so all must read them alike.
    return [each for each in every if bool(each.kernels[0].pack) == bool(every[0].kernels[0].pack)]


@functools.cache
def workspace_of(choice: Choice) -> int:
    """Enough for any config that a log may put in its place."""
    others = candidates(choice.problem, choice.backend.name, choice.gpu)
    return max(each.workspace for each in (choice, *others))


def picked(choice: Choice, point: Any) -> Choice:
    """The choice with the config of a log's line or a tuner's pick, if that one is valid."""
    problem, backend, gpu = choice.problem, choice.backend, choice.gpu
    config = knobs.config_of(point, backend.config_kinds)
    fault = "it has no such config"
    if config and not (fault := backend.config_refusal(problem, config, gpu, problem) or ""):
        other = _with_config(choice, config)
        same_weights = bool(other.kernels[0].pack) == bool(choice.kernels[0].pack)
        if same_weights and other.workspace <= workspace_of(choice):
            return other
        fault = "it needs other operands"
    warnings.warn(
        f"{NAME}: the log's {backend.name} config for {problem.op} {problem} is ignored: {fault}. "
        "Tune it again.",
        stacklevel=1,
    )
    return choice


def _choice(cfg: Any, problem: Problem, backend: str) -> Choice:
    every = candidates(problem, backend, gpu_of(None))
    if isinstance(cfg, autotvm.ConfigEntity):
        return picked(every[0], cfg)
    if not cfg.is_fallback:
        knobs.define(cfg, [each.variants[0].config for each in every])
    return every[0]


def _extern(choice: Choice, inputs: dict[str, Any], out: str, spec: Spec, measured: bool) -> Any:
    def launch(read: Sequence[Any], written: Sequence[Any]) -> Any:
        builder = tvm.tir.ir_builder.create()
        buffers = zip((*inputs, out), (*read, *written), strict=True)
        pointers = {slot: buffer.data for slot, buffer in buffers}
        if choice.workspace and "workspace" not in pointers:
            scratch = builder.allocate("uint8", (choice.workspace,), "workspace", scope="global")
            pointers["workspace"] = scratch.asobject().data
        embedding.call(
            builder, CommandList.of_one(choice, [*pointers], measured), [*pointers.values()]
        )
        return builder.get()

    name = f"{_op_of(choice.problem)}_{choice.backend.name}"
    return te.extern([spec.shape], list(inputs.values()), launch, name, spec.dtype)


def _fused(backend: str, cfg: Any, stored: str) -> Any:
    """It is only ever timed, so all of its tensors but the first output can be arguments."""
    problem = serial.loads(stored)
    choice = _choice(cfg, problem, backend)
    # A problem with no product counts bytes, so that a tuner still has a rate to raise.
    cfg.add_flop((problem.operations or problem.traffic) * MEASURED_LAUNCHES)
    specs = problem.inputs | problem.outputs
    if pack := choice.kernels[0].pack:
        packed = pack(np.zeros(specs["b"].largest_shape, specs["b"].dtype))
        specs["packed"] = Spec(packed.shape, packed.dtype.name)
    if size := workspace_of(choice):
        specs["workspace"] = Spec((size,), "uint8")
    out = next(iter(problem.outputs))
    inputs = {
        name: te.placeholder(s.shape, s.dtype, name) for name, s in specs.items() if name != out
    }
    return _extern(choice, inputs, out, specs[out], measured=True)


def _single(op: str, backend: str, cfg: Any, *arguments: Any) -> Any:
    problem, a, b, shape, finish = lowered(op, *arguments)
    choice = _choice(cfg, problem, backend)
    cfg.add_flop(problem.operations)
    return finish(_extern(choice, {"a": a, "b": b}, "out", Spec(shape, "int32"), measured=False))


def _compute(op: str, backend: str, cfg: Any, *arguments: Any) -> Any:
    if isinstance(arguments[0], str):
        return _fused(backend, cfg, *arguments)
    return _single(op, backend, cfg, *arguments)


def _schedule(cfg: Any, outs: Any) -> Any:
    """Whatever surrounds the launch becomes elementwise kernels."""
    outs = [outs] if isinstance(outs, te.Tensor) else list(outs)
    schedule = te.create_schedule([out.op for out in outs])
    stored = [out.op for out in outs]
    for stage in schedule.stages:
        if isinstance(stage.op, te.ExternOp):
            stored += [tensor.op for tensor in stage.op.inputs]
    for stage in schedule.stages:
        if isinstance(stage.op, te.ComputeOp) and stage.op in stored:
            topi.cuda.schedule_injective_from_existing(schedule, stage.op.output(0))
        elif isinstance(stage.op, te.ComputeOp):
            stage.compute_inline()
    return schedule


@functools.cache
def template(op: str, backend: str) -> tuple[Any, Any]:
    """The task's compute and schedule, which it registers the first time."""
    name = f"{op}_{backend}.{NAME}"
    compute = autotvm.register_topi_compute(name, lambda cfg, *x: _compute(op, backend, cfg, *x))
    return compute, autotvm.register_topi_schedule(name, _schedule)


def _op_of(problem: Problem) -> str:
    """In Relay's words."""
    if isinstance(problem, Gemm):
        return "dense" if dims.largest(problem.batch) == 1 else "batch_matmul"
    return problem.op


def workload(choice: Choice) -> tuple[str, str]:
    op, backend = _op_of(choice.problem), choice.backend.name
    template(op, backend)
    # A typical size needs nothing from earlier kernels, so it can be timed alone.
    _, ladder = choice.problem.typical_sizes()
    typical = ladder[-1][1]
    # The task's problem is read back from this text, and only one backend needs more than the key.
    whole = isinstance(choice.backend, CudnnInt8x32)
    stored = serial.dumps(typical) if whole else serial.key(serial.encode(typical))
    return f"{op}_{backend}.{NAME}", stored


def extracted(choices: Sequence[Choice]) -> bool:
    """If AutoTVM is collecting tasks, and not building, hands it these."""
    collector = autotvm.task.TaskExtractEnv.current
    if collector is None or not collector.tracing:
        return False
    wanted = collector.wanted_relay_ops
    for choice in choices:
        if isinstance(choice.problem, Program):  # a generated kernel has one config
            continue
        if wanted is None or any(op.name.endswith(f"nn.{_op_of(choice.problem)}") for op in wanted):
            name, stored = workload(choice)
            collector.add_task(name, (stored,))
    return True


def tuned(choice: Choice) -> Choice:
    """With the config from the log that is being applied, if it has one."""
    # A problem without a record has a good default, so AutoTVM is not to warn of it.
    silent, autotvm.GLOBAL_SCOPE.silent = autotvm.GLOBAL_SCOPE.silent, True
    try:
        point = autotvm.DispatchContext.current.query(make_target(choice.gpu), workload(choice))
    finally:
        autotvm.GLOBAL_SCOPE.silent = silent
    return choice if point.is_fallback else picked(choice, point)


for _op in LOWER:
    for _backend in LIBRARIES:
        template(_op, _backend)
