"""Running ONNX models in onnxruntime on the CPU, with exact integer arithmetic."""

import contextlib
import copy
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import onnx

from ..problems import Arrays
from ..support.errors import Int8CudaError


def import_onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        raise Int8CudaError("this needs onnxruntime. Run: pip install onnxruntime") from error
    return onnxruntime


@contextlib.contextmanager
def explained(consequence: str) -> Iterator[None]:
    try:
        yield
    except (Int8CudaError, MemoryError):
        raise
    except Exception as error:  # its exceptions share no other base
        raise Int8CudaError(f"onnxruntime cannot run {consequence}: {error}") from error


def _with_whole_angles(model: onnx.ModelProto) -> onnx.ModelProto:
    """PyTorch gives RotaryEmbedding one set of angles for a whole batch. onnxruntime refuses that."""

    def lacks_positions(node: onnx.NodeProto) -> bool:
        return node.op_type == "RotaryEmbedding" and not any([node.domain, *node.input[3:]])

    if not any(map(lacks_positions, model.graph.node)):
        return model
    model, make = copy.deepcopy(model), onnx.helper.make_node
    for node in list(filter(lacks_positions, model.graph.node)):
        batch, ones, shape, cos, sin = (f"{node.output[0]}/whole angles {i}" for i in range(5))
        expansion = [
            make("Shape", node.input[:1], [batch], end=1),
            make("Constant", [], [ones], value_ints=[1, 1]),
            make("Concat", [batch, ones], [shape], axis=0),
            make("Expand", [node.input[1], shape], [cos]),
            make("Expand", [node.input[2], shape], [sin]),
        ]
        model.graph.node.extend(expansion)
        node.input[1:3] = cos, sin
    return model


def onnxruntime_session(model: onnx.ModelProto, external: dict[str, Any] | None = None) -> Any:
    """`external` has an OrtValue for each of the model's external tensors, and must outlive it."""
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # On AVX2 its uint8 x int8 products saturate, unless this setting can take effect.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # NumPy works between the runs, and needs the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    if external:
        options.add_external_initializers(list(external), list(external.values()))
    serialized = _with_whole_angles(model).SerializeToString()
    # It runs twice, under two names, and mixes up the axes of a quantized ConvNeXt.
    faulty = ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
    return ort.InferenceSession(
        serialized, options, ["CPUExecutionProvider"], disabled_optimizers=faulty
    )


def run_onnxruntime(model: onnx.ModelProto, inputs: Arrays, also: set[str]) -> Arrays:
    """The model's outputs, and the tensors named in `also`."""
    declared = len(model.graph.output)
    extra = sorted(also - {value.name for value in model.graph.output})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
    try:
        with explained("the model, so there is nothing to compare with"):
            names = [value.name for value in model.graph.output]
            return dict(zip(names, onnxruntime_session(model).run(names, inputs), strict=True))
    finally:
        del model.graph.output[declared:]
