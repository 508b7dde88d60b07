"""Running ONNX models in onnxruntime on the CPU, with exact integer arithmetic."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import onnx

from ..problems import Arrays
from ..support.errors import Int8CudaError
from ..support.tvm_version import package_folder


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


def _with_angles_per_sample(model: onnx.ModelProto) -> onnx.ModelProto:
    """PyTorch gives RotaryEmbedding one set of angles for a whole batch. onnxruntime refuses that."""
    rotations = (n for n in model.graph.node if n.op_type == "RotaryEmbedding" and not n.domain)
    if all(any(node.input[3:]) for node in rotations):  # with positions, it looks the angles up
        return model
    package_folder("onnx_ir", "onnx-ir")
    import onnx_ir as ir
    from onnx_ir.passes.common import NameFixPass

    edited = ir.from_proto(model)
    add = ir.tape.Tape(edited.graph).op
    for node in edited.graph:
        if node.op_type == "RotaryEmbedding" and not any([node.domain, *node.inputs[3:]]):
            batch = add("Shape", node.inputs[:1], {"end": 1})
            shape = add("Concat", [batch, add("Constant", [], {"value_ints": [1, 1]})], {"axis": 0})
            for place in 1, 2:  # the cosines and the sines
                node.replace_input_with(place, add("Expand", [node.inputs[place], shape]))
    return ir.to_proto(NameFixPass()(edited).model)


def onnxruntime_session(
    model: onnx.ModelProto, external: dict[str, Any] | None = None, disabled: Sequence[str] = ()
) -> Any:
    """`external` has an OrtValue for each of the model's external tensors, and must outlive it.

    `disabled` names optimizers.
    """
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # On AVX2 its uint8 x int8 products saturate, unless this setting can take effect.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Spinning threads would take the cores from NumPy, which works between the runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    if external:
        options.add_external_initializers(list(external), list(external.values()))
    serialized = _with_angles_per_sample(model).SerializeToString()
    # This optimizer, which has two names, mixes up the axes of a quantized ConvNeXt.
    faulty = ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
    # patch_onnxruntime leaves subclasses alone.
    own = type("Session", (ort.InferenceSession,), {"__module__": __name__})
    return own(
        serialized, options, ["CPUExecutionProvider"], disabled_optimizers=[*faulty, *disabled]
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
