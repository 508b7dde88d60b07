"""Running a network in onnxruntime."""

import copy
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import onnx
import onnx_ir as ir

from ..driver.onnx_runtime import explained, import_onnxruntime, onnxruntime_session
from ..problems import Arrays
from .network import LARGE, Network, branches_of

_MOST_COPIED = 2**28  # bytes


def _as_inputs(model: onnx.ModelProto, names: Collection[str]) -> None:
    graph = model.graph
    declared = {value.name for value in graph.input}
    for place in reversed(range(len(graph.initializer))):
        if (tensor := graph.initializer[place]).name in names:
            if tensor.name not in declared:
                value = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, tensor.dims
                )
                graph.input.append(value)
            del graph.initializer[place]


class _Resident:
    """A weight's array. Sessions that are open at the same time share it."""

    _open: ClassVar = weakref.WeakValueDictionary[int, "_Resident"]()

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self.tensor, self.array = tensor, np.require(tensor.numpy(), requirements=["C", "A"])

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> "_Resident":
        return cls._open.get(id(tensor)) or cls._open.setdefault(id(tensor), cls(tensor))


class Session:
    """`weights` has the values of the model's external tensors.

    onnxruntime copies its initializers, so a large model's are fed to it as inputs. Those of integer
    products cannot be, as it would then saturate.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Mapping[str, ir.TensorProtocol],
        disabled: Sequence[str] = (),
    ) -> None:
        wrap = import_onnxruntime().OrtValue.ortvalue_from_numpy
        self._names = [value.name for value in model.graph.output]
        self._resident = {name: _Resident.of(tensor) for name, tensor in weights.items()}
        arrays = {name: each.array for name, each in self._resident.items()}
        self._fed: Arrays = {}
        if sum(4 * x.size for x in arrays.values()) > _MOST_COPIED:
            nodes = (n for n in model.graph.node if n.op_type in ("DequantizeLinear", "Cast"))
            widened = {node.input[0] for node in nodes}
            names = [k for k, x in arrays.items() if x.dtype.kind == "f" or k in widened]
            self._fed = {name: arrays.pop(name) for name in names}
            _as_inputs(model := copy.deepcopy(model), self._fed)
        with explained("the model"):
            self._weights = {name: wrap(x) for name, x in arrays.items()}
            self._session = onnxruntime_session(model, self._weights, disabled)

    def __call__(self, feed: Arrays) -> Arrays:
        with explained("the model on a sample. Check that the samples suit this model"):
            return dict(zip(self._names, self._session.run(None, self._fed | feed), strict=True))


def _brought_out(net: Network, x: ir.Value) -> ir.Value:
    """As one more result of each If around it, which is empty when the other branch is taken."""
    while x.graph is not net.graph:
        choice = next(node for node in net.nodes() if x.graph in branches_of(node))
        for branch in branches_of(choice):
            result = ir.Value(name=net.unique_name(x.name), type=ir.TensorType(ir.DataType.FLOAT))
            empty = {"value": ir.Tensor(np.zeros(0, "float32"))}
            parts = ("Identity", [x], {}) if branch is x.graph else ("Constant", [], empty)
            branch.append(ir.node(*parts, outputs=[result], name=result.name))
            branch.outputs.append(result)
        choice.resize_outputs(len(choice.outputs) + 1)
        choice.outputs[-1].name = net.unique_name(x.name)
        x = choice.outputs[-1]
    return x


def without_weights(net: Network) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The large weights are made external, as protobuf is slow and ends at 2 GiB."""
    net, weights = net.copy(), {}
    for name, value in net.graph.initializers.items():
        if (tensor := value.const_value).nbytes > LARGE and tensor.dtype != ir.DataType.STRING:
            weights[name] = tensor
            value.const_value = ir.ExternalTensor(
                "memory", None, None, tensor.dtype, shape=tensor.shape, name=name
            )
    return net.to_proto(), weights


class Runner:
    """Gives a network's outputs, and the tensors named in `also`."""

    def __init__(self, net: Network, also: Iterable[str] = ()) -> None:
        self._names = {value.name: value.name for value in net.graph.outputs}
        if extra := [name for name in dict.fromkeys(also) if name not in self._names]:
            net = net.copy()
            self._names |= {name: _brought_out(net, net.values[name]).name for name in extra}
        model, weights = without_weights(net)
        model.graph.output.extend(onnx.ValueInfoProto(name=self._names[name]) for name in extra)
        # It fails to inline an If within an If that has been given more results.
        in_branch = any(name != output for name, output in self._names.items())
        self._session = Session(model, weights, ["ConstantFolding"] * in_branch)

    def __call__(self, feed: Arrays) -> Arrays:
        values = self._session(feed)
        return {name: values[output] for name, output in self._names.items()}
