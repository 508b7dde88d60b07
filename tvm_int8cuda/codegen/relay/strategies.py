"""Op strategies and AutoTVM tasks for int8 nn.dense, nn.batch_matmul and nn.conv2d."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tvm
from tvm import autotvm, relay, te, topi
from tvm.relay.op.strategy import generic
from tvm.topi.utils import get_const_tuple

from ...backends.tir.configs import FRAGMENTS
from ...problems import Conv2d, Gemm, Product, Window
from ...problems.base import BYTES
from ...strategy.choice import Choice, Variant
from ...strategy.selection import Strategy
from ...support import dims
from ...support.names import NAME
from ..targets import backends_of, gpu_of
from . import embedding, tensorcore

_LIBRARIES = ("cutlass", "cublas", "cudnn")

# The problem; its operands in our layout; and how to turn its result into the operator's.
Lowered = tuple[Product, Any, Any, tuple[Any, ...], Callable[[Any], Any]]


def _dense(a: Any, b: Any) -> Lowered:
    (m, k), (n, _) = get_const_tuple(a.shape), get_const_tuple(b.shape)
    return Gemm(m, n, k), a, b, (m, n), lambda out: out


def _batch_matmul(a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> Lowered:
    a = topi.transpose(a, (0, 2, 1)) if transpose_a else a
    b = b if transpose_b else topi.transpose(b, (0, 2, 1))
    (a_batch, m, k), (b_batch, n, _) = get_const_tuple(a.shape), get_const_tuple(b.shape)
    batch, shared = max(a_batch, b_batch), None if a_batch == b_batch else "ab"[b_batch == 1]
    return Gemm(m, n, k, batch, shared), a, b, (batch, m, n), lambda out: out


def _reorder(x: Any, have: str, want: str) -> Any:
    return x if have == want else topi.transpose(x, [have.index(axis) for axis in want])


def _conv2d(a: Any, b: Any, layout: str, kernel_layout: str, *window: Any) -> Lowered:
    a, b = _reorder(a, str(layout), "NHWC"), _reorder(b, str(kernel_layout), "OHWI")
    image, (filters, *size, _) = get_const_tuple(a.shape), get_const_tuple(b.shape)
    problem = Conv2d(
        image[0],
        image[1],
        image[2],
        image[3],
        filters,
        Window(tuple(size), *map(get_const_tuple, window)),
    )
    shape = (image[0], *problem.window.output(*image[1:3]), filters)
    return problem, a, b, shape, lambda out: _reorder(out, "NHWC", str(layout))


_LOWER: dict[str, Callable[..., Lowered]] = {
    "dense": _dense,
    "batch_matmul": _batch_matmul,
    "conv2d": _conv2d,
}


def _lowered(op: str, a: Any, b: Any, *options: Any) -> Lowered:
    problem, *rest = _LOWER[op](a, b, *options)
    return dataclasses.replace(problem, a_dtype=a.dtype, b_dtype=b.dtype), *rest  # type: ignore[return-value]


def _compute(op: str, backend: str, cfg: Any, *arguments: Any) -> Any:
    problem, a, b, shape, finish = _lowered(op, *arguments)
    default = Strategy(gpu_of(None), backend).choose(problem)
    # With no log, AutoTVM takes a knob's first value.
    every = [default.variants[0].config, *default.backend.configs(problem, default.gpu, problem)]
    configs = {str(config): config for config in every}
    cfg.define_knob("config", list(configs))
    cfg.add_flop(problem.operations)
    choice = dataclasses.replace(
        default, variants=(Variant(0, configs[cfg["config"].val], "AutoTVM"),)
    )

    def launch(inputs: list[Any], outputs: list[Any]) -> Any:
        builder, pointers = (
            tvm.tir.ir_builder.create(),
            [buffer.data for buffer in (*inputs, *outputs)],
        )
        if choice.workspace:
            pointers.append(
                builder.allocate("uint8", (choice.workspace,), name="workspace", scope="global")
                .asobject()
                .data
            )
        embedding.call(builder, choice, pointers)
        return builder.get()

    name = f"{op}_{backend}"
    return finish(te.extern(shape, [a, b], launch, name, "int32", attrs={"choice": choice.dumps()}))


def _schedule(cfg: Any, outs: Any) -> Any:
    """Whatever surrounds the launch becomes elementwise kernels."""
    outs = [outs] if isinstance(outs, te.Tensor) else list(outs)
    schedule = te.create_schedule([out.op for out in outs])
    stored = [out.op for out in outs]
    for stage in schedule.stages:
        if isinstance(stage.op, te.ExternOp):
            embedding.build(Choice.loads(str(stage.op.attrs["choice"])))
            stored += [tensor.op for tensor in stage.op.inputs]
    for stage in schedule.stages:
        if isinstance(stage.op, te.ComputeOp) and stage.op in stored:
            topi.cuda.schedule_injective_from_existing(schedule, stage.op.output(0))
        elif isinstance(stage.op, te.ComputeOp):
            stage.compute_inline()
    return schedule


def _template(op: str, backend: str) -> tuple[Any, Any]:
    name = f"{op}_{backend}.{NAME}"
    compute = autotvm.register_topi_compute(name, lambda cfg, *x: _compute(op, backend, cfg, *x))
    return compute, autotvm.register_topi_schedule(name, _schedule)


_TEMPLATES = {(op, backend): _template(op, backend) for op in _LOWER for backend in _LIBRARIES}
# TVM's own schedules serve as these two backends.
_SCHEDULED = {
    **{(op, "tensorcore"): template for op, template in tensorcore.TEMPLATES.items()},
    ("dense", "dp4a"): (topi.cuda.dense_int8, topi.cuda.schedule_dense_int8),
    ("batch_matmul", "dp4a"): (topi.cuda.batch_matmul_int8, topi.cuda.schedule_batch_matmul_int8),
}


def _options(op: str, attrs: Any) -> tuple[Any, ...] | None:
    """The attributes that define the problem; None for a form that is not ours."""
    if op == "batch_matmul":
        return bool(attrs.transpose_a), bool(attrs.transpose_b)
    if op == "dense":
        return ()
    layouts = str(attrs.data_layout), str(attrs.kernel_layout)
    plain = [sorted(layout) for layout in layouts] == [sorted("NHWC"), sorted("OHWI")]
    if not plain or attrs.groups != 1 or attrs.out_layout not in ("", layouts[0]):
        return None
    padding = topi.nn.get_pad_tuple(get_const_tuple(attrs.padding), (1, 1))
    return *layouts, get_const_tuple(attrs.strides), get_const_tuple(attrs.dilation), padding


def _tvm_schedules(
    backend: str, problem: Product, options: tuple[Any, ...], strategy: Strategy
) -> bool:
    if not isinstance(problem, Gemm) or problem.shared or options not in ((), (False, True)):
        return False
    _, m, n, k = map(dims.largest, problem.extents)
    if backend == "dp4a":
        return problem.a_dtype == problem.b_dtype == "int8" and k % 4 == 0
    fits = k % 16 == 0 and any(m % rows == 0 and n % columns == 0 for rows, columns in FRAGMENTS)
    return fits and problem.a_dtype == problem.b_dtype and strategy.gpu.has_int8_tensor_cores


def _implementations(op: str, attrs: Any, inputs: Any, target: Any) -> list[tuple[str, Any, Any]]:
    options = _options(op, attrs)
    fixed = all(isinstance(dim, tvm.tir.IntImm) for x in inputs for dim in x.shape)
    if options is None or not fixed or not {x.dtype for x in inputs} <= set(BYTES):
        return []
    problem, strategy = (
        _lowered(op, *inputs, *options)[0],
        Strategy(gpu_of(target), backends_of(target)),
    )
    refusals, found = strategy.refusals(problem), []
    for backend in strategy.allowed:
        if backend in _LIBRARIES and refusals[backend] is None:
            template, schedule = _TEMPLATES[op, backend]
            found.append((backend, lambda _, x, __, t=template: [t(*x, *options)], schedule))
        elif (op, backend) in _SCHEDULED and _tvm_schedules(backend, problem, options, strategy):
            template, schedule = _SCHEDULED[op, backend]
            wrapped = (
                generic.wrap_compute_dense(template)
                if op == "dense"
                else generic.wrap_compute_batch_matmul(template, need_out_dtype=True)
            )
            found.append((backend, wrapped, schedule))
    return found


def _register(op: str, stock: Any) -> None:
    @stock.register(NAME)
    def strategy(attrs: Any, inputs: Any, out_type: Any, target: Any) -> Any:
        ours = _implementations(op, attrs, inputs, target) if out_type.dtype == "int32" else []
        if not ours:
            plain = tvm.target.Target(
                {**target.export(), "keys": [key for key in target.keys if key != NAME]}
            )
            with plain:
                return stock(attrs, inputs, out_type, plain)
        # TVM's own are left out: they raise on most int8 layouts and on signed with unsigned, and
        # tuning them runs kernels that fault.
        offered = relay.op.OpStrategy()
        for rank, (backend, compute, schedule) in enumerate(ours):
            name, priority = f"{op}_{backend}.{NAME}", len(ours) - rank
            offered.add_implementation(
                compute, generic.wrap_topi_schedule(schedule), name, priority
            )
        return offered


_register("dense", generic.dense_strategy)
_register("batch_matmul", generic.batch_matmul_strategy)
_register("conv2d", generic.conv2d_strategy)
