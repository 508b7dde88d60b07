"""Stores a convolution's int8 image with a zero point of -128 as uint8 with one of 0.

That is the same numbers, and what follows a ReLU in an asymmetric file. The fastest kernels can pad
with 0 only.
"""

from ...graph import ops
from ...graph.ir import VIEWS, Graph, Node
from ..match import static_params

_PASSING = (*VIEWS, "max_pool")
_ZERO_POINT_AT = 2  # in each of these
_READING = ("dequantize", "int_conv", "int_matmul")


def _pads(node: Node) -> bool:
    return node.op == "int_conv" and any(node.attrs["window"].padding)


def _unsigned_zero(node: Node) -> list[Node]:
    inputs = list(node.inputs)
    inputs[_ZERO_POINT_AT] = ops.const(inputs[_ZERO_POINT_AT].value.astype("int16") + 128, "uint8")
    return inputs


def _unsign(graph: Graph, quantize: Node) -> None:
    tensors, readers = [quantize], list[Node]()
    for tensor in tensors:
        for user in graph.users(tensor):
            (tensors if user.op in _PASSING else readers).append(user)

    def can_follow(reader: Node) -> bool:
        if reader.op not in _READING or any(x in tensors for x in reader.inputs[1:]):
            return False
        return reader.inputs[_ZERO_POINT_AT].scalar == -128

    if not (any(map(_pads, readers)) and all(map(can_follow, readers))):
        return
    unsigned: dict[Node, Node] = {}
    for old in tensors:
        inputs = _unsigned_zero(old) if old is quantize else [unsigned[old.inputs[0]]]
        unsigned[old] = ops.make(old.op, inputs, old.shape, "uint8", **old.attrs)
        unsigned[old].origin = old.origin and old.origin.then(lambda x: x.view("uint8") ^ 128)
    for old in readers:
        inputs = [unsigned[old.inputs[0]], *_unsigned_zero(old)[1:]]
        graph.replace(old, ops.remake(old, inputs))


def unsign_padded_images(graph: Graph) -> None:
    for quantize in graph.find("quantize"):
        if quantize.dtype == "int8" and static_params(quantize):
            _unsign(graph, quantize)
