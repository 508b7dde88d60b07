"""Op strategies for int8 nn.dense, nn.batch_matmul and nn.conv2d."""

from typing import Any

import tvm
from tvm import relay, topi
from tvm.relay.op.strategy import generic
from tvm.topi.utils import get_const_tuple

from ...backends.tir.configs import FRAGMENTS
from ...problems import Gemm, Product
from ...problems.base import BYTES
from ...strategy.selection import Strategy
from ...support import dims
from ...support.names import NAME
from ..targets import backends_of, gpu_of
from . import tasks, tensorcore
from .operators import lowered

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
        lowered(op, *inputs, *options)[0],
        Strategy(gpu_of(target), backends_of(target)),
    )
    refusals, found = strategy.refusals(problem), []
    for backend in strategy.allowed:
        if backend in tasks.LIBRARIES and refusals[backend] is None:
            template, schedule = tasks.template(op, backend)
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
