"""One ONNX node as its converter sees it, and the table of converters."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import TensorProto

from ..graph import ops
from ..graph.counts import Counts
from ..graph.ir import Node
from ..support.errors import Int8CudaError

TYPES: dict[int, str] = {
    TensorProto.BOOL: "bool", TensorProto.FLOAT16: "float16", TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64", TensorProto.INT8: "int8", TensorProto.UINT8: "uint8",
    TensorProto.INT16: "int16", TensorProto.UINT16: "uint16", TensorProto.INT32: "int32",
    TensorProto.INT64: "int64", TensorProto.BFLOAT16: "float32",
}  # fmt: skip
MICROSOFT = "com.microsoft"


def array_of(tensor: TensorProto) -> np.ndarray:
    try:
        array = onnx.numpy_helper.to_array(tensor)
        return array.astype("float32") if tensor.data_type == TensorProto.BFLOAT16 else array
    except ValueError as error:
        raise Int8CudaError(
            f"the model is damaged: the data of {tensor.name!r} does not fit its shape. "
            "Download or export it again."
        ) from error


def key_of(node: onnx.NodeProto) -> tuple[str, str]:
    return ("" if node.domain == "ai.onnx" else node.domain), node.op_type


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


class Operator:
    def __init__(
        self, proto: onnx.NodeProto, inputs: list[Node | None], opset: int, counts: Counts
    ) -> None:
        self.proto, self.opset, self._inputs, self.counts = proto, opset, inputs, counts
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self._inputs if node]

    def optional(self, index: int) -> Node | None:
        return self._inputs[index] if index < len(self._inputs) else None

    def __getitem__(self, index: int) -> Node:
        if (node := self.optional(index)) is None:
            raise ops.GraphError(f"its input {index} is missing")
        return node

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def numbers(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An input that must be known at compile time, as a list. Old opsets made it an attribute."""
        if (node := self.optional(index)) is None:
            return self.attribute(attribute, default)
        if (value := ops.known_value(node)) is None:
            raise ops.GraphError(f"its input {index} is known only at run time")
        return value.ravel().tolist()

    def refuse(self, **usual: Any) -> None:
        """Attributes that are supported only at these values."""
        for name, value in usual.items():
            given = self.attribute(name, value)
            ops.require(given == value, f"{name}={given!r} is not supported")


Converter = Callable[[Operator], Node | list[Node]]
_C = TypeVar("_C", bound=Converter)
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(*names: str, domain: str = "") -> Callable[[_C], _C]:
    def register(converter: _C) -> _C:
        CONVERTERS.update({(domain, name): converter for name in names})
        return converter

    return register
