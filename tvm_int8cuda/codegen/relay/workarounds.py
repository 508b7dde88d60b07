"""A fault of TVM 0.19 that we step around, with a test that shows it."""

from typing import Any

import tvm
from tvm import relay

_stock_dense = relay.op.get("nn.dense").get_attr("FTVMFakeQuantizationToInteger")


@relay.op.register_fake_quantization_to_integer("nn.dense", level=11)
def _dense(call: Any, types: Any) -> Any:
    """TVM's rule crashes the process on what from_onnx makes of weights with a scale per channel.

    An error here makes the pass leave that product as it is, in a form that we fuse just as well.
    """
    scale = relay.transform.FoldConstantExpr(types[call.args[1]].scale, tvm.IRModule())
    if (
        call.attrs.units is None
        and isinstance(scale, relay.Constant)
        and scale.data.numpy().size > 1
    ):
        raise ValueError("TVM cannot rewrite an nn.dense with no units and a scale per channel")
    return _stock_dense(call, types)
