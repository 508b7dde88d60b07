"""Our BYOC functions in Relay, and the code generator that builds them."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relay, tir

from ...strategy.choice import Choice
from ...support.names import NAME
from .. import dispatch
from ..targets import make_target
from . import embedding

_KERNEL = f"{NAME}.kernel"  # an operator that stands for a whole fused problem


def _result_type(argument_types: Any, attrs: Any) -> Any:
    results = dispatch.results(Choice.loads(str(attrs["choice"]))).values()
    return relay.TupleType([relay.TensorType(spec.shape, spec.dtype) for spec in results])


tvm.ir.register_op_attr(_KERNEL, "TOpPattern", relay.op.OpPattern.OPAQUE)
relay.op.get(_KERNEL).set_num_inputs(1)
relay.op.get(_KERNEL).add_argument("operands", "Tuple", "those of the problem")
relay.op.get(_KERNEL).add_type_rel(_KERNEL, _result_type)


def function_for(choice: Choice, types: Sequence[Any], name: str) -> Any:
    """The two levels that Relay's BYOC expects: a composite function inside one for the compiler."""
    inner, outer = ([relay.var(f"x{i}", ty) for i, ty in enumerate(types)] for _ in range(2))
    attrs = tvm.ir.make_node("DictAttrs", choice=choice.dumps())
    result = _result_type(types, attrs)
    body = relay.Call(relay.op.get(_KERNEL), [relay.Tuple(inner)], attrs)
    composite = relay.Function(inner, body, result).with_attr(
        "Composite", f"{NAME}.{choice.problem.op}"
    )
    marks = {"Compiler": NAME, "global_symbol": name, "Primitive": 1, "choice": choice.dumps()}
    return relay.Function(outer, relay.Call(composite, outer), result).with_attr(marks)


@tvm.register_func(f"relay.ext.{NAME}")
def _generate(function: Any) -> Any:
    choice = Choice.loads(str(function.attrs["choice"]))
    embedding.build(choice)
    types = [*(param.checked_type for param in function.params), *function.ret_type.fields]
    buffers = [tir.decl_buffer(ty.shape, ty.dtype, f"x{i}") for i, ty in enumerate(types)]
    builder = tir.ir_builder.create()
    embedding.call(builder, choice, [buffer.data for buffer in buffers])
    name = str(function.attrs["global_symbol"])
    launch = tir.PrimFunc(buffers, builder.get()).with_attr("global_symbol", name)
    return tvm.build(tvm.IRModule({name: launch}), target=make_target(choice.gpu))
