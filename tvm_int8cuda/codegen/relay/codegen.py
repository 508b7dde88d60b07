"""Our BYOC functions in Relay, and the code generator that builds them."""

import functools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relay, tir

from ...graph.ir import Node
from ...strategy.choice import Choice
from ...support.names import NAME
from ...toolchain.build import compile_units
from ...toolchain.cache import digest
from ..targets import make_target
from . import tasks
from .launching import embedding
from .launching.commands import CommandList, load_choice
from .regions import Region, result_of

_KERNEL = f"{NAME}.kernel"  # an operator that stands for a whole fused problem
_DATA_FIELD = 1  # kArrData, of a DLTensor


def _result_type(argument_types: Any, attrs: Any) -> Any:
    results = load_choice(str(attrs["choice"])).problem.outputs.values()
    return relay.TupleType([relay.TensorType(spec.shape, spec.dtype) for spec in results])


tvm.ir.register_op_attr(_KERNEL, "TOpPattern", relay.op.OpPattern.OPAQUE)
relay.op.get(_KERNEL).set_num_inputs(1)
relay.op.get(_KERNEL).add_argument("operands", "Tuple", "those of the problem")
relay.op.get(_KERNEL).add_type_rel(_KERNEL, _result_type)


def _variables(nodes: Sequence[Node]) -> list[Any]:
    return [relay.var(f"x{i}", shape=x.shape, dtype=x.dtype) for i, x in enumerate(nodes)]


def _composite(choice: Choice, operands: Sequence[Node]) -> Any:
    params, attrs = _variables(operands), tvm.ir.make_node("DictAttrs", choice=choice.dumps())
    body = relay.Call(relay.op.get(_KERNEL), [relay.Tuple(params)], attrs)
    function = relay.Function(params, body, _result_type(None, attrs))
    return function.with_attr("Composite", f"{NAME}.{choice.problem.op}")


def name_of(region: Region) -> str:
    """Regions of one name can share a function."""
    types = repr([(x.shape, x.dtype) for x in region.inputs])
    op = region.command_list.commands[0].choice.problem.op if len(region.kernels) == 1 else "region"
    return f"{NAME}_{op}_{digest(region.command_list.dumps(), types)[:12]}"


def function_for(region: Region) -> Any:
    """The two levels that Relay's BYOC expects: composite functions inside one for the compiler."""
    params = _variables(region.inputs)
    values = {result_of(x) or x: param for x, param in zip(region.inputs, params, strict=True)}
    composites = {}
    for kernel, choice in region.choices.items():
        operands = region.operands[kernel]
        if (key := (choice, *(x.shape for x in operands))) not in composites:
            composites[key] = _composite(choice, operands)
        call = relay.Call(composites[key], [values[result_of(x) or x] for x in operands])
        for i, name in enumerate(choice.problem.outputs):
            values[kernel, name] = relay.TupleGetItem(call, i)
    # The workspace is one more result, so that TVM plans its memory with the rest.
    rows = -(-region.workspace // 256)  # TVM's extents have 32 bits
    workspace = [relay.zeros((rows, 256), "uint8")] if rows else []
    body = relay.Tuple([*(values[result] for result in region.results), *workspace])
    marks = {"Compiler": NAME, "global_symbol": name_of(region), "Primitive": 1}
    return relay.Function(params, body).with_attr(
        marks | {"command_list": region.command_list.dumps()}
    )


def command_list_of(function: Any) -> CommandList | None:
    """None for anything but one of our functions."""
    marks = isinstance(function, relay.Function) and function.attrs
    if marks and "Compiler" in marks and marks["Compiler"] == NAME:
        return CommandList.loads(str(marks["command_list"]))
    return None


def functions_in(module: Any) -> list[tuple[str, CommandList]]:
    """The name and the commands of each of our functions."""
    found = list[tuple[str, CommandList]]()

    def note(expr: Any) -> None:
        if commands := command_list_of(expr):
            found.append((str(expr.attrs["global_symbol"]), commands))

    for function in module.functions.values():
        if isinstance(function, relay.Function):
            relay.analysis.post_order_visit(function, note)
    return found


def current_pass() -> Any:
    """The diagnostic context, which each run of a pass makes anew. It has that pass's module."""
    return tvm.transform.PassContext.current().diag_ctx


@functools.lru_cache(maxsize=1)
def _compile_together(running: Any) -> None:
    """TVM asks for one function at a time, and nvcc takes seconds for each."""
    tuned = (commands.choosing(tasks.tuned) for _, commands in functions_in(running.module))
    compile_units([unit for commands in tuned for unit in commands.units()])


@tvm.register_func(f"relay.ext.{NAME}")
def _generate(function: Any) -> Any:
    command_list = CommandList.loads(str(function.attrs["command_list"]))
    if tasks.extracted(command_list.choices):
        return None
    if running := current_pass():
        _compile_together(running)
    types = [*(param.checked_type for param in function.params), *function.ret_type.fields]
    # The last is a buffer, which tells TVM the device. LLVM would take long to check hundreds more.
    handles = [tir.Var(f"x{i}", "handle") for i in range(len(types) - 1)]
    last = tir.decl_buffer(types[-1].shape, types[-1].dtype, "last")
    data = [tir.call_intrin("handle", "tir.tvm_struct_get", x, 0, _DATA_FIELD) for x in handles]
    builder = tir.ir_builder.create()
    embedding.call(builder, command_list.choosing(tasks.tuned), [*data, last.data])
    name = str(function.attrs["global_symbol"])
    launch = tir.PrimFunc([*handles, last], builder.get()).with_attr("global_symbol", name)
    return tvm.build(tvm.IRModule({name: launch}), target=make_target(command_list.choices[0].gpu))
