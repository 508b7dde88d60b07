"""Comparing a model with onnxruntime, in a way that tells a fault from quantization noise.

One value that rounds the other way changes all later layers, so outputs alone prove little. Each
operator's reference is therefore compared with onnxruntime, and each launch with that reference,
always on the same operands. The outputs come last.
"""

import dataclasses
from collections.abc import Callable

import onnx

from ...codegen.plan import Options, Plan, make_plan
from ...problems import Arrays
from ..compile import compile_plan
from ..onnx_runtime import onnxruntime_session, run_onnxruntime
from .cases import shapes_of
from .closeness import Comparison, cosine
from .launches import Launches
from .outputs import check_outputs
from .reference import check_reference

__all__ = [
    "Verifier",
    "cosine",
    "fixed_shape_plan",
    "onnxruntime_session",
    "run_onnxruntime",
    "verify",
]


class Verifier:
    """Checks a plan just as it is shipped, on any inputs that it takes."""

    def __init__(self, model: onnx.ModelProto, plan: Plan, on_gpu: bool) -> None:
        self._model, self._plan = model, plan
        self.run: Callable[[Arrays], Arrays] = compile_plan(plan) if on_gpu else plan.run_reference
        self._launches = Launches(plan) if on_gpu else None

    def check(self, inputs: Arrays, fixed: Plan | None = None) -> list[Comparison]:
        """The operators of `fixed`, if it is given; then the launches; then the outputs."""
        found = check_reference(self._model, fixed, inputs) if fixed else []
        found += self._launches.check(inputs) if self._launches else []
        theirs = run_onnxruntime(self._model, inputs, set())
        return found + check_outputs(self._plan, inputs, self.run(inputs), theirs)


def fixed_shape_plan(model: onnx.ModelProto, plan: Plan, options: Options, inputs: Arrays) -> Plan:
    """The plan with fixed shapes and its padding kept, whose tensors onnxruntime has too."""
    if not (options.max_shapes or plan.graph.packing):
        return plan
    fixed = dataclasses.replace(
        options, shapes=shapes_of(inputs), max_shapes=None, padding="keep", dump=None, records=None
    )
    return make_plan(model, plan.strategy.gpu, fixed)


def verify(model: onnx.ModelProto, plan: Plan, inputs: Arrays, on_gpu: bool) -> list[Comparison]:
    """All checks of a plan with fixed shapes."""
    return Verifier(model, plan, on_gpu).check(inputs, plan)
