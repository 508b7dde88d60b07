"""What quantization cost a model, in all and layer by layer, for an int8 file from any tool."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from ...importer.loading import is_quantized
from ...importer.outputs import OutputNames
from ...problems import Arrays
from ...support.errors import Int8CudaError
from ...support.files import PathLike
from ..measure import FEW_SAMPLES, compare
from ..network import Network, label_of
from ..original import Original
from ..prepare import read_as_fp32
from ..running import Runner
from ..samples.layout import Layout, Sample, taken, without_padding
from ..samples.made_up import drawn
from . import Agreements, Evaluator
from .choices import choices_of

_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_MOST_ROWS = 8  # of a batch, when layers are compared, as all their results are held at once


@dataclass(frozen=True)
class Cost:
    outputs: Agreements
    layers: list[tuple[str, float]]  # each one's cosine when all before it are exact; worst first
    caveats: list[str]


def _layer_cosine(have: np.ndarray, want: np.ndarray, real: np.ndarray | None, axis: int) -> float:
    """Each position is a row, so what is taken off is each channel's mean."""
    if have.shape != want.shape:
        return 0
    rows = (np.moveaxis(np.atleast_2d(x), axis, -1) for x in (have, want))
    x, y = (without_padding(each, real).reshape(-1, each.shape[-1]) for each in rows)
    return compare([x], [y], by_position=True).cosine


def _shared_results(floats: Network, int8: Network) -> Iterator[tuple[ir.Node, str]]:
    """Each layer, and the name of the first tensor from it on that both models have."""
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
            yield node, x.name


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
        self._original = Original(source, only_outputs)
        model, mapped = self._original.load()
        if is_quantized(model):
            raise Int8CudaError(f"{source} is quantized. Give --against the float model.")
        self._net, self._int8 = read_as_fp32(model, mapped), int8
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

    def cost(self, inputs: Arrays, run: Callable[[Arrays], Arrays], is_made_up: bool) -> Cost:
        """`run` is the int8 model."""
        layout = Layout(self._net)
        batch = layout.batch_of(inputs)
        samples = [layout.sample(inputs, batch)]
        if is_made_up:
            shapes = {name: x.shape for name, x in inputs.items()}
            count = -(-2 * FEW_SAMPLES // samples[0].count)
            samples = [
                layout.sample(feed, batch) for feed in drawn(self._net, layout, shapes, count)
            ]
        few = samples[0]
        if batch and layout.is_free(batch.inputs) and few.count > _MOST_ROWS:
            few = layout.sample(taken(few, batch.inputs, range(_MOST_ROWS)))
        layout.release()
        evaluator = Evaluator(self._original, self._net, samples, is_made_up)
        choices = {each.name for each in choices_of(self._net)}
        int8 = read_as_fp32(self._int8) if choices else None
        if int8 and choices == {each.name for each in choices_of(int8)}:
            outputs = evaluator.measure(int8, range(len(samples)))
        else:
            outputs = evaluator.compare({i: run(dict(each)) for i, each in enumerate(samples)})
        caveats = [
            *evaluator.caveats,
            *dict.fromkeys(x.caveat for x in outputs.values() if x.caveat),
        ]
        return Cost(outputs, sorted(self._layers(few), key=lambda each: each[1]), caveats)

    def _layers(self, sample: Sample) -> Iterator[tuple[str, float]]:
        """The int8 model is cut after each layer, and goes on with the float model's values."""
        int8, inputs = read_as_fp32(self._int8), dict(sample)
        layers = {name: node for node, name in _shared_results(self._net, int8)}
        exact = Runner(self._net, layers)(inputs)
        theirs = Runner(int8, layers)(inputs)
        alike = (name for name in layers if theirs[name].shape == exact[name].shape)
        results = {name: _as_stored(int8.values[name]) for name in alike}
        for name, result in results.items():
            cut = int8.replace(result)
            cut.type, cut.shape = ir.TensorType(ir.DataType.from_numpy(exact[name].dtype)), None
            int8.graph.inputs.append(cut)
            inputs[cut.name] = exact[name]
        if results:
            int8.graph.outputs[:] = list(results.values())
            int8.clean_up()
            got = Runner(int8)(inputs)
            for name, result in results.items():
                axis = 1 if layers[name].op_type.startswith("Conv") else -1
                cosine = _layer_cosine(got[result.name], exact[name], sample.real, axis)
                yield label_of(layers[name]), cosine
