"""What quantization cost a model, in all and layer by layer, for an int8 file from any tool."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from ..importer.loading import is_quantized, load_onnx
from ..importer.outputs import OutputNames, keep_only
from ..problems import Arrays
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .accuracy import Cosine, cosine_of, dot_products, float_outputs
from .layers import label_of
from .network import Network
from .prepare import read_as_fp32, read_float_model
from .running import Padding, Runner

_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_MOST_ROWS = 8  # of a batch, when layers are compared, as all their results are held at once


@dataclass(frozen=True)
class Cost:
    outputs: dict[str, Cosine]
    layers: list[tuple[str, float]]  # each one's cosine when all before it are exact; worst first


def _by_sample(have: np.ndarray, want: np.ndarray, real: np.ndarray | None) -> Cosine:
    if have.shape != want.shape or want.ndim < 2 or (real is not None and len(want) != len(real)):
        return cosine_of([dot_products(have, want, real)])
    rows = [slice(i, i + 1) for i in range(len(want))]
    return cosine_of(
        [dot_products(have[i], want[i], None if real is None else real[i]) for i in rows]
    )


def _shared_results(floats: Network, int8: Network) -> Iterator[tuple[str, str]]:
    """For each layer: its name, and the first tensor from it on that both models have."""
    computed = {value.name for node in int8.graph for value in node.outputs}
    for node in floats.graph:
        if node.op_type not in _LAYERS:
            continue
        x = node.outputs[0]
        while x.name not in computed and len(x.uses()) == 1:
            if (reader := x.consumers()[0]).op_type in _LAYERS:
                break
            x = reader.outputs[0]
        if x.name in computed:
            yield label_of(node), x.name


def _as_stored(x: ir.Value) -> ir.Value:
    """After the rounding that follows, if any. Some tools let that stand in for a ReLU."""
    rounded = x
    for op in "QuantizeLinear", "DequantizeLinear":
        if {node.op_type for node in rounded.consumers()} != {op}:
            return x
        rounded = rounded.consumers()[0].outputs[0]
    return rounded


class FloatModel:
    """The model that an int8 one was made from."""

    def __init__(self, source: PathLike, int8: onnx.ModelProto, only_outputs: OutputNames) -> None:
        model = load_onnx(source)
        if is_quantized(model):
            raise Int8CudaError(f"{source} is quantized. Give --against the float model.")
        self._net, self._int8 = read_float_model(keep_only(model, only_outputs).model), int8
        graph, weights = self._net.graph, {tensor.name for tensor in int8.graph.initializer}
        for word, mine, theirs in (
            ("inputs", [x for x in int8.graph.input if x.name not in weights], graph.inputs),
            ("outputs", int8.graph.output, graph.outputs),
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
        return Cost(
            outputs, sorted(self._layers(self._first_rows(inputs)), key=lambda each: each[1])
        )

    def _first_rows(self, inputs: Arrays) -> Arrays:
        shapes = [value.shape for value in self._net.graph.inputs]
        is_batch = all(shape and "batch" in str(shape[0]).lower() for shape in shapes)
        return {name: x[:_MOST_ROWS] for name, x in inputs.items()} if is_batch else inputs

    def _layers(self, inputs: Arrays) -> Iterator[tuple[str, float]]:
        """The int8 model is cut after each layer, and goes on with the float model's values."""
        int8 = read_as_fp32(self._int8)
        labels = {name: label for label, name in _shared_results(self._net, int8)}
        exact = Runner(self._net, labels)(inputs)
        results = {name: _as_stored(int8.values[name]) for name in labels}
        for name, result in results.items():
            cut = int8.replace(result)
            cut.type, cut.shape = ir.TensorType(ir.DataType.from_numpy(exact[name].dtype)), None
            int8.graph.inputs.append(cut)
            inputs = inputs | {cut.name: exact[name]}
        if results:
            int8.graph.outputs[:] = list(results.values())
            int8.clean_up()
            got, real = Runner(int8)(inputs), Padding(self._net).real_positions(inputs)
            for name, result in results.items():
                yield (
                    labels[name],
                    cosine_of([dot_products(got[result.name], exact[name], real)]).mean,
                )
