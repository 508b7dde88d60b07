"""One form for every float model: fp32 inside, opset 13 or later, and weights as plain constants."""

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from ..importer.loading import is_quantized, load_onnx
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .network import Network, array_of

PER_CHANNEL_OPSET = 13
_FLOAT, _HALF_TYPES = ir.DataType.FLOAT, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _fp32_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Also takes it out of the caller's protobuf, which can then be freed and is never changed."""
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    array = tensor.numpy()
    return ir.Tensor(array.astype("float32") if tensor.dtype in _HALF_TYPES else array)


def _to_fp32(net: Network) -> None:
    """Scales underflow in fp16. The inputs and outputs keep their types."""
    for node in net.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes.add(ir.AttrTensor(name, _fp32_tensor(attribute.value)))
            elif name in ("to", "dtype") and attribute.value in _HALF_TYPES:
                node.attributes.add(ir.AttrInt64(name, _FLOAT))
    for graph in net.model.graphs():
        for value in graph.initializers.values():
            value.const_value = _fp32_tensor(value.const_value)
    for graph in net.graph.subgraphs():
        for value in ir.convenience.create_value_mapping(graph).values():
            if value.graph is graph and value.dtype in _HALF_TYPES:
                value.dtype = _FLOAT
    for value in net.graph.inputs:
        if value.dtype in _HALF_TYPES:
            uses, wide = value.uses(), net.add("Cast", [value], value.name, to=_FLOAT)
            for node, place in uses:
                node.replace_input_with(place, wide)
    for value in dict.fromkeys(net.graph.outputs):
        if value.dtype in _HALF_TYPES and not value.is_graph_input():
            half = net.replace(value)
            for node, place in half.uses():
                node.replace_input_with(place, value)
            net.add("Cast", [value], half.name, half, to=half.dtype)


def _folded(node: ir.Node) -> np.ndarray | None:
    if node.op_type == "Constant":
        tensor = node.attributes.get_tensor("value")
        return None if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.numpy()
    array = array_of(node.inputs[0]) if node.inputs else None
    if array is None or array.dtype.kind in "OS":
        return None
    if node.op_type == "Transpose":
        return array.transpose(node.attributes.get_ints("perm"))
    if node.op_type == "Cast" and node.attributes.get_int("to") == _FLOAT:
        return array.astype("float32", copy=False) if array.dtype.kind == "f" else None
    return array if node.op_type == "Identity" else None


def _fold_constants(net: Network) -> None:
    """Exporters hide weights behind Constant, Identity, Transpose and Cast."""
    for node in net.graph:
        output = node.outputs[0]
        if not output.is_graph_output() and (array := _folded(node)) is not None:
            net.replace(output, net.constant(array, f"{output.name}/folded"))


def read_float_model(source: PathLike | onnx.ModelProto) -> Network:
    if is_quantized(model := load_onnx(source)):
        raise Int8CudaError("the model is quantized already. Give the original float model.")
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    try:
        if opset < PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise Int8CudaError(
            f"the model has opset {opset}, and cannot be upgraded: {error}. "
            f"Export it with opset {PER_CHANNEL_OPSET} or later."
        ) from error
    return read_as_fp32(model)


def read_as_fp32(proto: onnx.ModelProto) -> Network:
    try:
        source = RemoveInitializersFromInputsPass()(ir.from_proto(proto)).model
        source.graph.name = source.graph.name or "model"
        version = max(source.ir_version, 7)  # in old versions, weights must be inputs too
        model = ir.Model(source.graph, ir_version=version, metadata_props=source.metadata_props)
        net = Network(model)
        for name, value in net.values.items():
            if not (value.producer() or value.is_initializer() or value.is_graph_input()):
                raise ValueError(f"nothing computes {name!r}")
        _to_fp32(net)
        _fold_constants(net)
        net.clean_up()
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:  # onnx-ir wraps it in errors that print whole nodes
            cause = cause.__cause__
        reason = str(cause).partition(". ")[0].rstrip(".")
        state = "cannot be read" if isinstance(cause, NotImplementedError) else "is damaged"
        raise Int8CudaError(f"the model {state}: {reason}. Export it again.") from error
    return net
