"""Partitions a module from inside relay.build, if the target is ours.

TVM 0.19 has no hook for a whole module. But its first real pass, QnnLegalize, lets each operator
replace its own calls, and tells which module it is working on. So the first product that is asked
partitions that module, and the calls that give its outputs are replaced with the result.
"""

import functools
import threading
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import tvm
from tvm import relay

from ...graph.ir import Graph
from ...problems import Epilogue, Product
from ...support.errors import Int8CudaError
from ...support.names import NAME
from ...toolchain.tvm_loader import require_cuda_compiler
from ..targets import backends_of, gpu_of
from . import tasks
from .codegen import current_pass, functions_in
from .lift import PRODUCTS, operands_of
from .operator_logs import LoggedStrategy
from .partition import emitted, fused, read

PASS = f"{NAME}.Partition"  # in a PassContext's disabled_pass, it leaves the op strategies alone
_ATTRIBUTE = "FTVMQnnLegalize"
_state = threading.local()


def _is_operator_call(expr: Any) -> bool:
    return isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op)


def _last_calls(expr: Any) -> list[Any]:
    """The operator calls that give a function's output tensors."""
    if _is_operator_call(expr) and isinstance(expr.checked_type, relay.TensorType):
        return [expr]
    if isinstance(expr, relay.Let | relay.If):
        return [expr]  # for the reader to refuse
    return [call for operand in operands_of(expr) for call in _last_calls(operand)]


class _Rewriter:
    """TVM passes a call's operator, attributes and rewritten arguments, but not the call."""

    def __init__(self, calls: Sequence[Any], results: dict[Any, Any]) -> None:
        self._results, self._sources = results, dict[Any, Any]()
        self._calls = {self._key(call.op, call.attrs, call.args): call for call in calls}

    def _key(self, op: Any, attrs: Any, arguments: Any) -> Hashable:
        return op, attrs, *map(self._source, arguments)

    def _source(self, expr: Any) -> Hashable:
        if _is_operator_call(expr) or not operands_of(expr):
            return self._sources.get(expr, expr)
        return self._key(getattr(expr, "op", None), getattr(expr, "index", None), operands_of(expr))

    def __call__(self, op: Any, attrs: Any, arguments: Any) -> Any:
        """None for a call of some other function."""
        if (call := self._calls.get(self._key(op, attrs, arguments))) is None:
            return None
        new = self._results.get(call) or relay.Call(op, arguments, attrs)
        self._sources[new] = call
        return new


def _gains(graph: Graph) -> bool:
    """Products that only give their int32 sums are as fast under the op strategies."""
    problems = (
        kernel.attrs["problem"] for kernel in graph.find("kernel") if kernel.attrs["int8_ops"]
    )
    return any(not isinstance(each, Product) or each.epilogue != Epilogue() for each in problems)


def _warn(reason: str, line: str) -> None:
    warnings.warn(
        f"{NAME}: this build fuses nothing into its int8 products, and can be several times slower "
        f"for it, as {reason}. Before relay.build, add: mod = {line}",
        stacklevel=1,
    )


def _partitioned(main: Any, outputs: Sequence[Any], target: Any) -> Sequence[Any] | None:
    """The outputs, computed by our kernels; None where the op strategies are to serve."""
    try:
        graph = read(main.params, outputs)
    except Int8CudaError as error:
        warnings.warn(f"{NAME}: only the op strategies serve this build: {error}", stacklevel=1)
        return None
    if not graph.int8_ops:
        return None
    strategy = LoggedStrategy(gpu_of(target), backends_of(target))
    unfusable = strategy.allowed[0] not in tasks.LIBRARIES
    if unfusable:
        strategy = LoggedStrategy(gpu_of(target))  # to see what fusing would gain
    if not _gains(fused(graph, strategy, "fp16")):
        return None
    logged = {strategy.logged(kernel.attrs["problem"])[0] for kernel in graph.find("kernel")}
    if unfusable or logged - {"", *tasks.LIBRARIES}:
        _warn(
            f"its {'target' if unfusable else 'log'} asks for TVM's own schedules",
            f'tvm_int8cuda.partition_for_int8cuda(mod, tvm_int8cuda.target("{strategy.gpu.name}"))',
        )
        return None
    # The pass does not look into what a hook returns, so QNN operators in it need a pass of their own.
    function = relay.Function(main.params, relay.Tuple(emitted(graph, strategy, main.params)))
    function = relay.transform.Legalize(_ATTRIBUTE)(
        relay.transform.InferType()(tvm.IRModule.from_expr(function))
    )["main"]
    return relay.bind(function.body, dict(zip(function.params, main.params, strict=True))).fields


def _rewriter(module: Any, target: Any) -> _Rewriter | None:
    if "main" not in (each.name_hint for each in module.functions) or functions_in(module):
        return None
    main, everything = module["main"], list[Any]()
    relay.analysis.post_order_visit(main.body, everything.append)
    calls = list(filter(_is_operator_call, everything))
    products = (call.checked_type for call in calls if call.op.name in PRODUCTS)
    if not any(ty.dtype == "int32" for ty in products) and not any(
        call.op.name.startswith("qnn.") for call in calls
    ):
        return None
    require_cuda_compiler()
    outputs = list(dict.fromkeys(_last_calls(main.body)))
    if (results := _partitioned(main, outputs, target)) is None:
        return None
    for name in {call.op.name for call in calls}:
        _listen_to(name)
    # A hook must return a call, and a reshape to the same shape costs nothing.
    shaped = {
        old: relay.reshape(new, list(old.checked_type.concrete_shape), allowzero=True)
        if not isinstance(new, relay.Call)
        else new
        for old, new in zip(outputs, results, strict=True)
    }
    return _Rewriter(calls, shaped)


def _current_rewriter() -> _Rewriter | None:
    target, running = tvm.target.Target.current(allow_none=True), current_pass()
    if target is None or running is None:
        return None
    if NAME not in target.keys and NAME not in (running.module.attrs or ()):  # see tvmc.py
        return None
    if PASS in tvm.transform.PassContext.current().disabled_pass:
        return None
    if getattr(_state, "running", None) != running:
        _state.rewriter, _state.running = _rewriter(running.module, target), running
    return _state.rewriter


@functools.cache
def _listen_to(name: str) -> None:
    op = relay.op.get(name)
    stock = op.get_attr(_ATTRIBUTE)

    def legalize(attrs: Any, arguments: Any, types: Any) -> Any:
        rewriter = _current_rewriter()
        new = rewriter and rewriter(op, attrs, arguments)
        return stock(attrs, arguments, types) if new is None and stock else new

    op.reset_attr(_ATTRIBUTE)
    op.set_attr(_ATTRIBUTE, legalize, 1)  # the lowest priority, so that others can still register


# TVM's own hooks are on QNN operators, and must not rewrite a call before we have seen it.
for _name in map(str, tvm.ir.Op.list_op_names()):
    if _name in PRODUCTS or _name.startswith("qnn."):
        _listen_to(_name)
