"""One form for every float model: fp32 inside, opset 13 or later, and weights as plain constants."""

import copy
from collections.abc import Mapping

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx.shape_inference import InferenceError
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from ..importer.loading import Source, is_quantized, opset_of
from ..support.errors import Int8CudaError
from .network import Network, array_of, branches_of, is_constant
from .original import Original
from .rotation.dynamic_files import is_dynamic, make_float

PER_CHANNEL_OPSET = 13
_FLOAT, _HALF_TYPES = ir.DataType.FLOAT, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ALWAYS_FLOAT = ("LayerNormalization", "RMSNormalization", "Softmax", "Sqrt")
_KEEP_TYPE = ("Add", "Sub", "Mul", "Div", "MatMul", "Reshape", "Transpose", "Gather", "Identity")


def _fp32_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Also takes it out of the caller's protobuf, which can then be freed and is never changed."""
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    if isinstance(tensor, ir.LazyTensor):
        if tensor.dtype not in _HALF_TYPES:
            return tensor
        return ir.LazyTensor(
            lambda: ir.Tensor(tensor.numpy().astype("float32")), _FLOAT, tensor.shape
        )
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
            value.dtype = value.const_value.dtype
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


def _lift_branches(net: Network) -> None:
    """Gives all that a branch holds a name of its own, and moves its weights to the main graph."""
    names = set(ir.convenience.create_value_mapping(net.graph, include_subgraphs=False))
    for branch in (branch for node in net.nodes() for branch in branches_of(node)):
        weights = [x for x in branch.initializers.values() if not x.is_graph_output()]
        for value in weights:
            del branch.initializers[value.name]
        for value in (*weights, *(y for node in branch for y in node.outputs if y.name)):
            value.name = net.unique_name(value.name) if value.name in names else value.name
            names.add(value.name)
        for value in weights:
            net.graph.register_initializer(value)


def _folded(net: Network, node: ir.Node) -> ir.Value | None:
    if node.op_type == "Constant":
        tensor = node.attributes.get_tensor("value")
        is_numeric = tensor is not None and tensor.dtype != ir.DataType.STRING
        return (
            net.constant(tensor.numpy(), f"{node.outputs[0].name}/folded") if is_numeric else None
        )
    if node.op_type not in ("Transpose", "Cast", "Identity") or not is_constant(
        x := node.inputs[0]
    ):
        return None
    tensor, is_float = x.const_value, x.const_value.dtype == _FLOAT
    if node.op_type == "Transpose" and is_float:
        order = node.attributes.get_ints("perm") or range(len(tensor.shape))[::-1]
        shape = [tensor.shape[axis] for axis in order]
        return net.derived(x, lambda array: array.transpose(*order), "transposed", shape)
    if node.op_type == "Cast" and node.attributes.get_int("to") == _FLOAT:
        if tensor.dtype == ir.DataType.DOUBLE:
            return net.constant(array_of(x).astype("float32"), f"{x.name}/folded")
        return x if is_float else None
    return x if node.op_type == "Identity" else None


def _fold_constants(net: Network) -> None:
    """Exporters hide weights behind Constant, Identity, Transpose and Cast."""
    for node in list(net.nodes()):
        output = node.outputs[0]
        if not output.is_graph_output() and (constant := _folded(net, node)) is not None:
            output.replace_all_uses_with(constant)


def _drop_idle_nodes(net: Network) -> None:
    """Exporters leave casts from fp32 to fp32, which would hide a transformer's parts."""
    floats = {
        x for x in net.graph.initializers.values() if x.const_value.dtype == ir.DataType.FLOAT
    }
    for node in net.graph:
        op, output = node.op_type, node.outputs[0]
        to_float = op == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT
        is_idle = op == "Identity" or (to_float and node.inputs[0] in floats)
        if is_idle and not output.is_graph_output():
            output.replace_all_uses_with(node.inputs[0])
        elif to_float or op in _ALWAYS_FLOAT or (op in _KEEP_TYPE and floats & {*node.inputs}):
            floats.add(output)
    net.clean_up()


def _dense(sparse: onnx.SparseTensorProto, name: str) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(tuple(sparse.dims), values.dtype)
    (array if indices.ndim > 1 else array.reshape(-1))[tuple(np.atleast_2d(indices.T))] = values
    return onnx.numpy_helper.from_array(array, name)


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return [graph, *(each for branch in inner for each in _graphs(branch))]


def _without_sparse_tensors(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx-ir reads none."""
    if not any(
        graph.sparse_initializer
        or any(a.name == "sparse_value" for n in graph.node for a in n.attribute)
        for graph in _graphs(model.graph)
    ):
        return model
    model = copy.deepcopy(model)
    for graph in _graphs(model.graph):
        graph.initializer.extend(
            _dense(each, each.values.name) for each in graph.sparse_initializer
        )
        del graph.sparse_initializer[:]
        for attribute in (
            a for node in graph.node for a in node.attribute if a.name == "sparse_value"
        ):
            attribute.CopyFrom(
                onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor, ""))
            )
    return model


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    if (opset := opset_of(model)) >= PER_CHANNEL_OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError, InferenceError) as error:
        raise Int8CudaError(
            f"the model has opset {opset}, and cannot be upgraded: {error}. "
            f"Export it with opset {PER_CHANNEL_OPSET} or later."
        ) from error


def read_float_model(source: Source | Original) -> Network:
    """A dynamically quantized one counts too: its weights are made floats again."""
    model, mapped = (source if isinstance(source, Original) else Original(source)).load()
    if is_quantized(model) and not is_dynamic(model):
        raise Int8CudaError("the model is quantized already. Give the original float model.")
    net = read_as_fp32(model, mapped)
    if is_dynamic(model):
        make_float(net)
    _drop_idle_nodes(net)
    return net


def read_as_fp32(
    proto: onnx.ModelProto, mapped: Mapping[str, ir.TensorProtocol] | None = None
) -> Network:
    """`mapped` has the initializers whose data is external."""
    try:
        source = ir.from_proto(_upgraded(_without_sparse_tensors(proto)))
        source = RemoveInitializersFromInputsPass()(source).model
        for name, tensor in (mapped or {}).items():
            source.graph.initializers[name].const_value = tensor
        source.graph.name = source.graph.name or "model"
        version = max(source.ir_version, 7)  # in old versions, weights must be inputs too
        model = ir.Model(source.graph, ir_version=version, metadata_props=source.metadata_props)
        net = Network(model)
        for name, value in net.values.items():
            if not (value.producer() or value.is_initializer() or value.is_graph_input()):
                raise ValueError(f"nothing computes {name!r}")
        _lift_branches(net)
        _to_fp32(net)
        _fold_constants(net)
        net.clean_up()
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:  # onnx-ir wraps it in errors that print whole nodes
            cause = cause.__cause__
        reason = str(cause).partition(". ")[0].rstrip(".")
        state = "cannot be read" if isinstance(cause, NotImplementedError) else "is damaged"
        raise Int8CudaError(f"the model {state}: {reason}. Export it again.") from error
    return net
