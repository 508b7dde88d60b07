"""An ONNX model, partitioned for one GPU: all that compiling decides before anything is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from .errors import Int8CudaError
from .files import PathLike
from .gpu import Gpu
from .graph.interpreter import interpret
from .graph.ir import Graph
from .importer import import_onnx
from .importer.loading import load_onnx
from .importer.shapes import Shapes
from .passes import canonicalize, fuse
from .problems import Arrays
from .signature import Signature
from .strategy import Choice, Strategy


@dataclass(frozen=True)
class Options:
    shapes: Shapes = None
    max_shapes: Shapes = None
    backends: str | Sequence[str] | None = None
    records: PathLike | None = None
    float: str = "fp16"


@dataclass(frozen=True)
class Plan:
    graph: Graph
    strategy: Strategy
    signature: Signature

    @property
    def choices(self) -> list[Choice]:
        """One for each distinct problem, in order."""
        problems = dict.fromkeys(kernel.attrs["problem"] for kernel in self.graph.find("kernel"))
        return [self.strategy.choose(problem) for problem in problems]

    def run_reference(self, inputs: Mapping[str, Any]) -> Arrays:
        """On the CPU, with NumPy in place of each kernel."""
        arrays = self.signature.host_arrays(inputs)
        return interpret(
            self.graph, arrays, self.signature.sizes({n: a.shape for n, a in arrays.items()})
        )


def read_graph(
    model: PathLike | onnx.ModelProto, shapes: Shapes, max_shapes: Shapes = None
) -> Graph:
    loaded = load_onnx(model)
    graph = import_onnx(loaded, shapes, max_shapes)
    kinds = {node.op_type for node in loaded.graph.node}
    if not any(
        kind.startswith(("Q", "Dequantize", "Dynamic")) or "Integer" in kind
        for kind in kinds - {"QuickGelu"}
    ):
        raise Int8CudaError(
            "nothing in the model is quantized. Quantize it first, for example with "
            'onnxruntime.quantization.quantize_dynamic("in.onnx", "out.onnx", per_channel=True).'
        )
    canonicalize(graph)
    return graph


def make_plan(model: PathLike | onnx.ModelProto, gpu: Gpu, options: Options) -> Plan:
    strategy = Strategy(gpu, options.backends, options.records)
    graph = read_graph(model, options.shapes, options.max_shapes)
    fuse(graph, strategy, options.float)
    return Plan(graph, strategy, Signature.of(graph))
