"""Converters for recurrent layers: one product for all the inputs, and then one Recurrence."""

import numpy as np

from ...graph import ops
from ...graph.ir import Node
from ...graph.kernels import KernelCall
from ...problems import Recurrence
from ...problems.kinds.recurrence import GATES, MOST_GATES
from ...support import dims
from ..operator import MICROSOFT, Operator, converts

_REVERSE = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS = {
    "lstm": ["sigmoid", "tanh", "tanh"],
    "gru": ["sigmoid", "tanh"],
    "gru_reset_first": ["sigmoid", "tanh"],
    "tanh": ["tanh"],
    "relu": ["relu"],
}


def _cell(op: Operator, directions: int) -> str:
    given = [name.decode().lower() for name in op.attribute("activations", ())]
    if op.proto.op_type == "GRU":
        cell = "gru" if op.attribute("linear_before_reset") else "gru_reset_first"
    elif op.proto.op_type == "RNN":
        cell = "relu" if given[:1] == ["relu"] else "tanh"
    else:
        cell = "lstm"
    usual = _ACTIVATIONS[cell] * directions
    ops.require(given[: len(usual)] in ([], usual), f"the activations {given} are not supported")
    op.refuse(clip=None, input_forget=0)
    return cell


def _is_identity(matrix: Node) -> bool:
    """As `quantize` leaves the weights, once it has taken their product out of the layer."""
    if not matrix.is_constant or matrix.shape[0] != matrix.shape[1]:
        return False
    return (
        np.count_nonzero(matrix.value) == len(matrix.value) == (matrix.value.diagonal() == 1).sum()
    )


def _checked(lengths: Node, most: dims.Dim) -> Node:
    """A lookup of each in a table of all that are valid, so that any other is a fault."""
    lengths = ops.elementwise("where", ops.elementwise("less", lengths, 0), 2**31 - 1, lengths)
    return ops.take(ops.cast(ops.arange(most + 1), "int32"), lengths, 0)


def _layer(op: Operator, x: Node, weights: Node, recurrent: Node) -> list[Node]:
    """`weights` is [input, all gates], and `recurrent` [direction, gates, hidden]."""
    ops.require(op[0].dtype != "float64", "float64 is not supported")
    ops.require(
        (direction := op.attribute("direction", "forward")) in _REVERSE, "it has no direction"
    )
    reverse, hidden = _REVERSE[direction], dims.largest(recurrent.shape[2])
    ways, is_batch_first = len(reverse), bool(op.attribute("layout"))
    cell = _cell(op, ways)

    def by_time(tensor: Node) -> Node:
        return ops.transpose(tensor, (1, 0, 2)) if is_batch_first else tensor

    def floats(place: int, *shape: int) -> Node:
        given = op.optional(place) or ops.const(np.zeros(shape, "float32"))
        return ops.reshape(ops.cast(given, "float32"), shape)

    biases = floats(3, ways, 2, GATES[cell], hidden)
    own, of_state = (ops.reshape(ops.slice_(biases, 1, i, 1), (ways, -1, hidden)) for i in (0, 1))
    terms = floats(7, ways, 3, hidden)
    if cell.startswith("gru"):  # the reset gate may multiply the last gate's second bias
        terms = ops.pad(ops.slice_(of_state, 1, 2, 1), [(0, 0), (0, 2), (0, 0)], 0)
        of_state = ops.pad(ops.slice_(of_state, 1, 0, 2), [(0, 0), (0, 1), (0, 0)], 0)
    gates = ops.cast(x if _is_identity(weights) else ops.matmul(x, weights), "float32")
    gates = by_time(ops.add(gates, ops.reshape(ops.add(own, of_state), (-1,))))
    length, batch = gates.shape[:2]
    by_gate = ops.reshape(ops.cast(recurrent, "float32"), (ways, GATES[cell], hidden, hidden))
    unused = [(0, 0), (0, 0), (0, 0), (0, MOST_GATES - GATES[cell])]
    operands = {
        "gates": gates,
        "weights": ops.pad(ops.transpose(by_gate, (0, 3, 2, 1)), unused, 0),
        "terms": terms,
    }
    if lengths := op.optional(4):
        operands["lengths"] = _checked(lengths, length)
    for name, state in (("first_h", op.optional(5)), ("first_c", op.optional(6))):
        # Exporters give zeros, widened to the batch.
        source = state.inputs[0] if state and state.op == "broadcast" else state
        if state and source and not (source.is_constant and not source.value.any()):
            operands[name] = by_time(ops.cast(state, "float32"))
    given = (name in operands for name in ("lengths", "first_h", "first_c"))
    problem = Recurrence(cell, length, batch, hidden, reverse, *given)
    out, *states = KernelCall(problem, operands, name=op.proto.name).outputs().values()
    out = ops.transpose(out, (1, 0, 2, 3) if is_batch_first else (0, 2, 1, 3))
    return [ops.cast(each, op[0].dtype) for each in (out, *map(by_time, states))]


@converts("LSTM", "GRU", "RNN")
def _recurrent(op: Operator) -> list[Node]:
    ops.require(op[0].rank == op[1].rank == op[2].rank == 3, "its operands must have rank 3")
    return _layer(op, op[0], ops.swap_last(ops.reshape(op[1], (-1, op[1].shape[2]))), op[2])


@converts("DynamicQuantizeLSTM", domain=MICROSOFT)
def _dynamically_quantized(op: Operator) -> list[Node]:
    """onnxruntime also rounds the state to bytes at each time step. Here it keeps its digits."""

    def dequantized(values: Node, scale: Node, zero: Node) -> Node:
        """As [row, direction and column]."""
        ways, rows, columns = values.shape
        scale, zero = (
            ops.reshape(ops.broadcast(ops.reshape(x, (ways, -1)), (ways, columns)), (-1,))
            for x in (scale, zero)
        )
        return ops.dequantize(
            ops.reshape(ops.transpose(values, (1, 0, 2)), (rows, -1)), scale, zero
        )

    ops.require(op[0].rank == op[1].rank == op[2].rank == 3, "its operands must have rank 3")
    ways, hidden, columns = op[2].shape
    recurrent = ops.reshape(dequantized(op[2], op[10], op[11]), (hidden, ways, columns))
    x = ops.dequantize(*ops.dynamic_quantize(op[0]))
    return _layer(op, x, dequantized(op[1], op[8], op[9]), ops.transpose(recurrent, (1, 2, 0)))
