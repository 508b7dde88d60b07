"""Each operator's NumPy reference against onnxruntime, on onnxruntime's own intermediate tensors."""

import numpy as np
import onnx

from ...codegen.plan import Plan
from ...graph.interpreter import interpret
from ...graph.ir import Node
from ...graph.kernels import base
from ...problems import Arrays, Attention, DynamicQuantize, Norm, Problem
from ...problems.base import range_of
from ..onnx_runtime import run_onnxruntime
from .closeness import Comparison, Ties, closeness


def problem_behind(node: Node) -> Problem | None:
    return node.inputs[0].attrs["problem"] if node.op == "output" else None


def kernel_behind(plan: Plan, node: Node) -> str:
    problem = problem_behind(node)
    return f"{plan.strategy.choose(problem).backend.name} {problem.op}" if problem else "tvm"


def ties_of(node: Node) -> Ties:
    """Long sums rarely land halfway between two steps."""
    problem = problem_behind(node)
    is_sum = problem and (isinstance(problem, Norm | Attention) or "b" in problem.inputs)
    return "rare" if is_sum else "many"


def check_reference(model: onnx.ModelProto, plan: Plan, inputs: Arrays) -> list[Comparison]:
    """In order. The plan's shapes must be fixed."""
    origins = {
        n: n.origin for n in plan.graph.nodes() if n.origin and n.op != "input" and base(n) is n
    }
    theirs = run_onnxruntime(model, inputs, {t for each in origins.values() for t in each.tensors})
    found = []

    def quantized_alike(node: Node, value: np.ndarray) -> np.ndarray:
        """A dynamic quantizer's bytes and scale belong together, so both come from their floats."""
        if not isinstance(problem := problem_behind(node), DynamicQuantize):
            return value
        if not (source := origins.get(node.inputs[0].inputs[0])):
            return value
        floats = source.read(theirs).ravel()
        return problem.evaluate({"x": floats, "range": range_of(floats)})[node.attrs["name"]]

    def observe(node: Node, value: np.ndarray) -> np.ndarray:
        if not (origin := origins.get(node)):
            return quantized_alike(node, value)
        want = origin.read(theirs).reshape(value.shape)
        if isinstance(problem_behind(node), DynamicQuantize) and node.dtype == "uint8":
            # Its zero point is rounded too. If that flips, all bytes move along and mean the same.
            shift = np.clip(np.median(value.astype("int16") - want), -1, 1).round()
            verdict, onward = closeness(value - shift, want), quantized_alike(node, value)
        else:
            verdict, onward = closeness(value, want, ties_of(node)), want.astype(node.dtype)
        found.append(Comparison(origin.operator, kernel_behind(plan, node), *verdict))
        return onward

    interpret(plan.graph, inputs, {}, observe=observe)
    return found
