"""Holding a model against onnxruntime, in a way that tells a fault from quantization noise.

One flipped step spreads through all later layers, so outputs alone prove little. Each kernel is
therefore given onnxruntime's own intermediate tensors, and must match it closely on those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ..backends import harness
from ..codegen.plan import Plan
from ..graph.interpreter import interpret
from ..graph.ir import Node
from ..graph.kernels import base
from ..problems import Arrays, DynamicQuantize, Problem
from ..problems.base import BYTES, range_of
from ..support.errors import Int8CudaError
from ..toolchain.build import compile_units
from .compile import compile_plan

# Once every operator has matched, an output's cosine may fall short of 1 by this much, or by three
# times what flipping a few rounding steps costs this model.
WHOLE_MODEL_SLACK = 0.1


@dataclass(frozen=True)
class Comparison:
    operator: str
    kernel: str
    summary: str
    agrees: bool


def onnxruntime_session(model: onnx.ModelProto) -> Any:
    try:
        import onnxruntime as ort
    except ImportError as error:
        raise Int8CudaError("verify needs onnxruntime. Run: pip install onnxruntime") from error
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # On AVX2 its uint8 x int8 products saturate, unless this setting can take effect.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run_onnxruntime(model: onnx.ModelProto, inputs: Arrays, also: set[str]) -> Arrays:
    """The model's outputs, and the tensors named in `also`."""
    declared = len(model.graph.output)
    extra = sorted(also - {value.name for value in model.graph.output})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
    try:
        session = onnxruntime_session(model)
        names = [value.name for value in model.graph.output]
        return dict(zip(names, session.run(names, inputs), strict=True))
    except Int8CudaError:
        raise
    except Exception as error:  # its exceptions share no other base
        raise Int8CudaError(
            f"onnxruntime cannot run the model, so there is nothing to compare with: {error}"
        ) from error
    finally:
        del model.graph.output[declared:]


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    if np.array_equal(a, b, equal_nan=True):
        return 1.0
    x, y = (np.clip(each.astype("float64").ravel(), -1e30, 1e30) for each in (a, b))
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))


def _closeness(have: np.ndarray, want: np.ndarray, ties_abound: bool = False) -> tuple[str, bool]:
    """Elementwise operators on bytes can put most results on a tie, which either side may win."""
    x, y = (
        np.nan_to_num(np.clip(each.astype("float64"), -1e30, 1e30), nan=1e31)
        for each in (have, want)
    )
    error = np.abs(x - y)
    if want.dtype.name in ("int8", "uint8", "int16", "uint16"):
        moved, far = (int((error > steps).sum()) for steps in (0, 1))
        agrees = (ties_abound or moved <= max(0.15 * error.size, 2)) and far <= 0.005 * error.size
        return f"{moved / error.size:.2%} differ, by at most {error.max():.0f}", agrees
    if want.dtype.kind != "f":
        return f"{int((error > 0).sum())} of {error.size} differ", not error.any()
    relative = float(np.linalg.norm(error) / (np.linalg.norm(y) or 1))
    return f"relative error {relative:.1e}", relative <= 0.02


def _nudge(node: Node, value: np.ndarray) -> np.ndarray:
    """Moves one in a hundred of a kernel's bytes by a step, as rounding another way would."""
    if node.op != "output" or node.dtype not in BYTES:
        return value
    return value ^ (np.random.default_rng(0).random(value.shape) < 0.01)


def _problem_behind(node: Node) -> Problem | None:
    return node.inputs[0].attrs["problem"] if node.op == "output" else None


def _gpu_kernels(plan: Plan) -> Callable[[Problem, Arrays], Arrays]:
    gpu = plan.strategy.gpu
    compile_units([*(c.kernels[0].unit(gpu) for c in plan.choices), harness.harness_unit(gpu)])

    def run_kernel(problem: Problem, operands: Arrays) -> Arrays:
        kernel = plan.strategy.choose(problem).kernels[0]
        return harness.run(harness.build(kernel, gpu), problem, kernel, operands)[0]

    return run_kernel


def verify(model: onnx.ModelProto, plan: Plan, inputs: Arrays, on_gpu: bool) -> list[Comparison]:
    """Each operator in order, then each output. The plan's shapes must be fixed."""
    named = [n for n in plan.graph.nodes() if n.origin and n.op != "input" and base(n) is n]
    theirs = run_onnxruntime(
        model, inputs, {name for n in named if n.origin for name in n.origin.tensors}
    )
    found, watched = [], set(named)

    def quantized_alike(node: Node, value: np.ndarray) -> np.ndarray:
        """A dynamic quantizer's bytes and scale belong together, so both come from their floats."""
        if not isinstance(problem := _problem_behind(node), DynamicQuantize):
            return value
        source = node.inputs[0].inputs[0]
        if source not in watched or not source.origin:
            return value
        floats = source.origin.read(theirs).ravel()
        return problem.evaluate({"x": floats, "range": range_of(floats)})[node.attrs["name"]]

    def observe(node: Node, value: np.ndarray) -> np.ndarray:
        if node not in watched or not node.origin:
            return quantized_alike(node, value)
        want = node.origin.read(theirs).reshape(value.shape)
        problem = _problem_behind(node)
        kernel = f"{plan.strategy.choose(problem).backend.name} {problem.op}" if problem else "tvm"
        if isinstance(problem, DynamicQuantize) and node.dtype == "uint8":
            # Its zero point is rounded too. If that flips, all bytes move along and mean the same.
            shift = np.clip(np.median(value.astype("int16") - want), -1, 1).round()
            found.append(Comparison(node.origin.operator, kernel, *_closeness(value - shift, want)))
            return quantized_alike(node, value)
        closeness = _closeness(value, want, ties_abound=problem is None)
        found.append(Comparison(node.origin.operator, kernel, *closeness))
        return want.astype(node.dtype)

    run_kernel = (
        _gpu_kernels(plan) if on_gpu else lambda problem, operands: problem.evaluate(operands)
    )
    interpret(plan.graph, inputs, {}, run_kernel, observe)
    ours = compile_plan(plan)(inputs) if on_gpu else interpret(plan.graph, inputs, {})
    calm, nudged = (
        interpret(plan.graph, inputs, {}, observe=each) for each in (lambda _, x: x, _nudge)
    )
    for name, value in ours.items():
        similarity = cosine(value, theirs[name])
        own = cosine(calm[name], nudged[name])
        summary = f"cosine {similarity:.5f} (rounding alone: {own:.5f})"
        agrees = 1 - similarity <= max(WHOLE_MODEL_SLACK, 3 * (1 - own))
        found.append(Comparison(f"output {name!r}", "whole model", summary, agrees))
    return found
