"""Running a network in onnxruntime, and telling real positions from padded ones."""

from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from ..driver.onnx_runtime import explained, import_onnxruntime, onnxruntime_session
from ..problems import Arrays
from .network import Network, is_constant

_LARGE = 2**16  # bytes. Larger weights go by reference, as protobuf is slow and ends at 2 GiB.
_ATTENTIONS = ("Softmax", "Attention", "MultiHeadAttention")


class Runner:
    """Gives a network's outputs, and the tensors named in `also`."""

    def __init__(self, net: Network, also: Iterable[str] = ()) -> None:
        ort, net, self._weights = import_onnxruntime(), net.copy(), {}
        outputs = [value.name for value in net.graph.outputs]
        extra = [name for name in dict.fromkeys(also) if name not in outputs]
        self._names = outputs + extra
        with explained("the model"):
            for name, value in net.graph.initializers.items():
                if (tensor := value.const_value).nbytes > _LARGE:
                    array = np.ascontiguousarray(tensor.numpy())
                    self._weights[name] = ort.OrtValue.ortvalue_from_numpy(array)
                    value.const_value = ir.ExternalTensor(
                        "memory", None, None, tensor.dtype, shape=tensor.shape, name=name
                    )
            model = net.to_proto()
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
            self._session = onnxruntime_session(model, self._weights)

    def __call__(self, feed: Arrays) -> Arrays:
        with explained("the model on a sample. Check that the samples suit this model"):
            return dict(zip(self._names, self._session.run(self._names, feed), strict=True))


def _reaches_attention(x: ir.Value) -> bool:
    """Directly: not through a product, a lookup in a table of weights, or only its shape."""
    reached = {x}
    for node in x.graph:
        if reached.isdisjoint(node.inputs):
            continue
        if node.op_type in _ATTENTIONS:
            return True
        is_lookup = node.op_type == "Gather" and is_constant(node.inputs[0])
        if not (is_lookup or node.op_type in ("Shape", "MatMul", "Gemm", "Conv")):
            reached.update(node.outputs)
    return False


class Padding:
    """Reads a sample's padding mask, if the model has one."""

    def __init__(self, net: Network) -> None:
        self._candidates = [x.name for x in net.graph.inputs if _reaches_attention(x)]
        self._candidates += [x.name for x in net.graph.inputs if "mask" in x.name.lower()]

    def real_positions(self, feed: Arrays) -> np.ndarray | None:
        for name in self._candidates:
            mask = feed[name]
            if mask.ndim == 2 and np.isin(mask, (0, 1)).all():
                # Frameworks disagree on whether a "padding mask" marks the padding or the rest.
                marks_padding = "pad" in name.lower() and not mask[:, 0].any()
                return mask != (1 if marks_padding else 0)
        return None


def without_padding(x: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """The rows of real positions, if `x` has a row for each position."""
    if real is None or x.ndim < 2:
        return x
    if x.shape[:2] == real.shape and x.ndim > 2:
        return x[real]
    if x.shape[:2] == real.T.shape and x.ndim > 2:
        return x[real.T]
    return x[real.ravel()] if len(x) == real.size and x.ndim == 2 else x
