"""What a session says of its model, in onnxruntime's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx.helper import np_dtype_to_tensor_dtype

from ..runtime.tensor_info import TensorInfo


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def type_name(element_type: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})"


def _node_arg(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = value.type.tensor_type
    shape = [d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim]
    return NodeArg(value.name, type_name(tensor.elem_type), shape)


def free_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def of_onnx(model: onnx.ModelProto) -> tuple[list[NodeArg], list[NodeArg]]:
    outputs: Sequence[onnx.ValueInfoProto] = model.graph.output
    if not all(value.type.tensor_type.elem_type for value in outputs):
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
    return list(map(_node_arg, free_inputs(model))), list(map(_node_arg, outputs))


def of_compiled(tensors: dict[str, TensorInfo]) -> list[NodeArg]:
    return [
        NodeArg(name, type_name(np_dtype_to_tensor_dtype(np.dtype(each.dtype))), list(each.shape))
        for name, each in tensors.items()
    ]
