"""An ONNX model, partitioned for one GPU: all that compiling decides before anything is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
from numpy.typing import ArrayLike

from ..graph.interpreter import interpret
from ..graph.ir import Graph
from ..graph.text import as_text
from ..importer import import_onnx
from ..importer.loading import Source, is_quantized, load_onnx
from ..importer.outputs import OutputNames, keep_only
from ..importer.shapes import Shapes
from ..passes import canonicalize, fuse
from ..problems import Arrays
from ..runtime.signature import Signature
from ..strategy.choice import Choice
from ..strategy.selection import Strategy
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from ..support.gpu import Gpu
from ..support.tracing import NO_DUMP, Dump, phase
from .signature import signature_of, with_words_of


@dataclass(frozen=True)
class Options:
    shapes: Shapes = None
    max_shapes: Shapes = None
    backends: str | Sequence[str] | None = None
    records: PathLike | None = None
    float: str = "fp16"
    dump: PathLike | None = None
    only_outputs: OutputNames = None
    padding: str = "auto"


@dataclass(frozen=True)
class Plan:
    graph: Graph
    strategy: Strategy
    signature: Signature
    dump: Dump = NO_DUMP

    @property
    def choices(self) -> list[Choice]:
        """One for each distinct problem, in order."""
        problems = dict.fromkeys(kernel.attrs["problem"] for kernel in self.graph.find("kernel"))
        return [self.strategy.choose(problem) for problem in problems]

    def run_reference(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """On the CPU, with NumPy in place of each kernel."""
        arrays = self.signature.host_arrays(inputs)
        sizes = self.signature.sizes({name: array.shape for name, array in arrays.items()})
        return self.signature.trimmed(interpret(self.graph, arrays, sizes))


def require_quantized(model: onnx.ModelProto) -> None:
    if not is_quantized(model):
        raise Int8CudaError(
            "nothing in the model is quantized. Run: tvm-int8cuda quantize FLOAT.onnx -o INT8.onnx"
        )


def read_graph(
    model: Source,
    shapes: Shapes,
    max_shapes: Shapes = None,
    dump: Dump = NO_DUMP,
) -> Graph:
    with phase("import"):
        loaded = load_onnx(model)
        graph = import_onnx(loaded, shapes, max_shapes)
    dump.stage("import.txt", lambda: as_text(graph))
    require_quantized(loaded)
    canonicalize(graph, dump)
    return graph


def make_plan(model: Source, gpu: Gpu, options: Options) -> Plan:
    strategy, dump = Strategy(gpu, options.backends, options.records), Dump(options.dump)
    with phase("read"):
        cut = keep_only(load_onnx(model), options.only_outputs)
    shapes, limits = map(cut.applicable, (options.shapes, options.max_shapes))
    graph = read_graph(cut.model, shapes, limits, dump)
    fuse(graph, strategy, options.float, dump, options.padding)
    for kernel in graph.find("kernel"):
        strategy.choose(kernel.attrs["problem"])
    strategy.warn_if_records_are_unused()
    unused = tuple(value.name for value in cut.unused_inputs)
    signature = with_words_of(cut.model, replace(signature_of(graph), unused=unused))
    return Plan(graph, strategy, signature, dump)
