"""One form for every float model: fp32 inside, opset 13 or later, and weights as plain constants."""

import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto, helper, numpy_helper

from ..importer.loading import is_quantized, load_onnx
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .network import Network, attribute, subgraphs

PER_CHANNEL_OPSET = 13
_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _NARROW:
        wide = numpy_helper.to_array(tensor).astype("float32")
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


def _widen_node(node: onnx.NodeProto) -> None:
    for each in node.attribute:
        if each.name in ("to", "dtype") and each.i in _NARROW:
            each.i = TensorProto.FLOAT
        _widen_tensor(each.t)
    for graph in subgraphs(node):
        for inner in graph.node:
            _widen_node(inner)
        for tensor in graph.initializer:
            _widen_tensor(tensor)
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in _NARROW:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def _widen(net: Network) -> None:
    """Scales underflow in fp16. The inputs and outputs keep their types."""
    for name, array in net.constants.items():
        if helper.np_dtype_to_tensor_dtype(array.dtype) in _NARROW:
            net.constants[name] = array.astype("float32")
    for node in net.nodes:
        _widen_node(node)
    for value in net.inputs:
        if value.type.tensor_type.elem_type in _NARROW:
            wide = net.add("Cast", [value.name], value.name, to=TensorProto.FLOAT)
            for node in net.readers[value.name]:
                node.input[:] = [wide if name == value.name else name for name in node.input]
    net.tidy()
    for value in net.outputs:
        if (kind := value.type.tensor_type.elem_type) in _NARROW and value.name in net.producer:
            wide = net.detach(value.name)
            for node in net.readers[value.name]:
                node.input[:] = [wide if name == value.name else name for name in node.input]
            net.add("Cast", [wide], value.name, value.name, to=kind)
    net.tidy()


def _folded(net: Network, node: onnx.NodeProto) -> np.ndarray | None:
    if node.op_type == "Constant":
        tensor = attribute(node, "value")
        return None if tensor is None else numpy_helper.to_array(tensor)
    if (value := net.constants.get(next(iter(node.input), ""))) is None:
        return None
    if node.op_type == "Transpose":
        return value.transpose(attribute(node, "perm"))
    is_float_cast = node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT
    if is_float_cast and value.dtype.kind == "f":
        return value.astype("float32", copy=False)
    return value if node.op_type == "Identity" else None


def _fold_constants(net: Network) -> None:
    """Exporters hide weights behind Constant, Identity, Transpose and Cast."""
    kept = []
    for node in net.nodes:
        if net.is_output(node.output[0]) or (value := _folded(net, node)) is None:
            kept.append(node)
        else:
            net.constants[node.output[0]] = value
    net.nodes = kept
    net.tidy()


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    try:
        if opset < PER_CHANNEL_OPSET:
            return onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise Int8CudaError(
            f"the model has opset {opset}, and cannot be upgraded: {error}. "
            f"Export it with opset {PER_CHANNEL_OPSET} or later."
        ) from error
    return model


def read_float_model(source: PathLike | onnx.ModelProto) -> Network:
    model = load_onnx(source)
    if is_quantized(model):
        raise Int8CudaError(
            "the model is quantized already. Give the float model it was made from."
        )
    return read_as_fp32(_upgraded(model))


def read_as_fp32(model: onnx.ModelProto) -> Network:
    try:
        net = Network(model)
        _widen(net)
        _fold_constants(net)
    except (ValueError, TypeError, KeyError) as error:
        raise Int8CudaError(f"the model is damaged: {error}. Export it again.") from error
    return net
