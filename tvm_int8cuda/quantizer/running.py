"""Running a network in onnxruntime."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from ..driver.onnx_runtime import explained, import_onnxruntime, onnxruntime_session
from ..problems import Arrays
from .network import LARGE, Network, branches_of


class Session:
    """`weights` has the values of the model's external tensors, which are used where they lie."""

    def __init__(self, model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> None:
        wrap = import_onnxruntime().OrtValue.ortvalue_from_numpy
        self._names = [value.name for value in model.graph.output]
        with explained("the model"):
            self._weights = {name: wrap(np.ascontiguousarray(x)) for name, x in weights.items()}
            self._session = onnxruntime_session(model, self._weights)

    def __call__(self, feed: Arrays) -> Arrays:
        with explained("the model on a sample. Check that the samples suit this model"):
            return dict(zip(self._names, self._session.run(None, dict(feed)), strict=True))


def _brought_out(net: Network, x: ir.Value) -> ir.Value:
    """As one more result of each If around it, which is empty when the other branch is taken."""
    while x.graph is not net.graph:
        choice = next(node for node in net.nodes() if x.graph in branches_of(node))
        for branch in branches_of(choice):
            source = x if branch is x.graph else net.constant(np.zeros(0, "float32"), x.name)
            result = ir.Value(name=net.unique_name(x.name), type=ir.TensorType(ir.DataType.FLOAT))
            branch.append(ir.node("Identity", [source], outputs=[result]))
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
        self._session = Session(model, {name: x.numpy() for name, x in weights.items()})

    def __call__(self, feed: Arrays) -> Arrays:
        values = self._session(feed)
        return {name: values[output] for name, output in self._names.items()}
