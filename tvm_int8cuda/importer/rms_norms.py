"""Converters for RMSNorm. They write it out, and the pass find_layer_norm finds it again."""

from ..graph import ops
from ..graph.ir import Node
from ..graph.reference import reduced_in
from .operator import Operator, converts


def rms_norm(op: Operator, x: Node, gamma: Node, default_epsilon: float = 1e-5) -> list[Node]:
    """The result, and the reciprocal of the root mean square."""
    axis = ops.axis_of(x, op.attribute("axis", -1))
    rows = ops.reshape(ops.cast(x, reduced_in(x.dtype)), (*x.shape[:axis], -1))
    reciprocal = ops.inverse_rms(rows, op.attribute("epsilon", default_epsilon))
    normal = ops.reshape(ops.multiply(rows, reciprocal), x.shape)
    out = ops.cast(ops.multiply(normal, ops.cast(gamma, normal.dtype)), gamma.dtype)
    return [out, ops.reshape(reciprocal, x.shape[:axis] + (1,) * (x.rank - axis))]


# onnxruntime puts the second in ONNX's own domain.
@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(op: Operator) -> list[Node]:
    return rms_norm(op, op[0], op[1])
