"""What quantization cost a model, in all and layer by layer, for an int8 file from any tool."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from ..importer.loading import is_quantized, load_onnx
from ..importer.outputs import OutputNames, keep_only
from ..problems import Arrays
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .accuracy import Cosine, cosine_of, float_outputs, moments
from .network import Network
from .prepare import read_as_fp32, read_float_model
from .running import Padding, Runner

_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_MOST_ROWS = 8  # of a batch, for telling the layers apart: every layer's result is held at once


@dataclass(frozen=True)
class Cost:
    outputs: dict[str, Cosine]
    layers: list[tuple[str, float]]  # each one's cosine when all before it are exact; worst first


def _by_sample(have: np.ndarray, want: np.ndarray, real: np.ndarray | None) -> Cosine:
    if have.shape != want.shape or want.ndim < 2 or (real is not None and len(want) != len(real)):
        return cosine_of([moments(have, want, real)])
    rows = [slice(i, i + 1) for i in range(len(want))]
    return cosine_of([moments(have[i], want[i], None if real is None else real[i]) for i in rows])


def _shared_results(floats: Network, int8: Network) -> Iterator[tuple[str, str]]:
    """For each layer: its name, and the first tensor from it on that both models have."""
    for node in floats.nodes:
        if node.op_type not in _LAYERS:
            continue
        name, readers = node.output[0], floats.readers[node.output[0]]
        while name not in int8.producer and len(readers) == 1 and readers[0].op_type not in _LAYERS:
            name, readers = readers[0].output[0], floats.readers[readers[0].output[0]]
        if name in int8.producer:
            yield node.name or node.output[0], name


def _as_stored(int8: Network, name: str) -> str:
    """After the rounding that follows, if any. Some tools let that stand in for a ReLU."""
    path = [name]
    for op in "QuantizeLinear", "DequantizeLinear":
        readers = int8.readers[path[-1]]
        if {node.op_type for node in readers} != {op}:
            return name
        path.append(readers[0].output[0])
    return path[-1]


class FloatModel:
    """The model that an int8 one was made from."""

    def __init__(self, source: PathLike, int8: onnx.ModelProto, only_outputs: OutputNames) -> None:
        model = load_onnx(source)
        if is_quantized(model):
            raise Int8CudaError(f"{source} is quantized. Give --against the float model.")
        self._net, self._int8 = read_float_model(keep_only(model, only_outputs).model), int8
        ours = Network(int8)
        for word, mine, theirs in (
            ("inputs", ours.inputs, self._net.inputs),
            ("outputs", ours.outputs, self._net.outputs),
        ):
            names = [sorted(value.name for value in values) for values in (theirs, mine)]
            if names[0] != names[1]:
                raise Int8CudaError(
                    f"{source} has the {word} {names[0]}, and the int8 model {names[1]}. "
                    "Give --against the float model that it was made from."
                )

    def cost(self, inputs: Arrays, ours: Arrays) -> Cost:
        real = Padding(self._net).real_positions(inputs)
        expected = float_outputs(Runner(self._net)(inputs))
        outputs = {name: _by_sample(ours[name], want, real) for name, want in expected.items()}
        return Cost(outputs, sorted(self._layers(self._few(inputs)), key=lambda each: each[1]))

    def _few(self, inputs: Arrays) -> Arrays:
        firsts = [value.type.tensor_type.shape.dim[:1] for value in self._net.inputs]
        is_batch = all(dims and "batch" in dims[0].dim_param.lower() for dims in firsts)
        return {name: x[:_MOST_ROWS] for name, x in inputs.items()} if is_batch else inputs

    def _layers(self, inputs: Arrays) -> Iterator[tuple[str, float]]:
        """The int8 model is cut after each layer, and goes on with the float model's values."""
        int8 = read_as_fp32(self._int8)
        labels = {name: label for label, name in _shared_results(self._net, int8)}
        exact, results = Runner(self._net, labels)(inputs), {}
        for name in labels:
            stored = _as_stored(int8, name)
            results[name] = int8.detach(stored)
            kind = onnx.helper.np_dtype_to_tensor_dtype(exact[name].dtype)
            int8.inputs.append(onnx.helper.make_tensor_value_info(stored, kind, None))
            inputs = inputs | {stored: exact[name]}
        if results:
            int8.outputs = [onnx.ValueInfoProto(name=name) for name in results.values()]
            int8.tidy()
            got, real = Runner(int8)(inputs), Padding(self._net).real_positions(inputs)
            for name, result in results.items():
                yield labels[name], cosine_of([moments(got[result], exact[name], real)]).mean
