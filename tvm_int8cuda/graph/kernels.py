"""Nodes that stand for one of our kernels, and for its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..problems import Problem, Product
from ..problems.epilogue import BoundStep, step_scalars
from . import ops
from .ir import Graph, Node


def base(node: Node) -> Node:
    """What a node is a reshape of. Kernels see memory, not shapes."""
    while node.op == "reshape":
        node = node.inputs[0]
    return node


@dataclass(frozen=True)
class KernelCall:
    problem: Problem
    operands: Mapping[str, Node]
    int8_ops: int = 0  # how many of the model's quantized products it computes
    name: str = ""  # of the model's node that it chiefly computes

    @staticmethod
    def of(kernel: Node) -> "KernelCall":
        problem = kernel.attrs["problem"]
        operands = dict(zip(problem.inputs, kernel.inputs, strict=True))
        return KernelCall(problem, operands, kernel.attrs["int8_ops"], kernel.name)

    def changed(self, problem: Problem, **operands: Node) -> "KernelCall":
        """With another problem, and with these operands added or replaced."""
        return replace(self, problem=problem, operands={**self.operands, **operands})

    def outputs(self) -> dict[str, Node]:
        """New nodes, one for each output."""
        inputs = []
        for name, spec in self.problem.inputs.items():
            operand = self.operands[name]
            assert operand.dtype == spec.dtype, (self.problem, name, operand)
            inputs.append(base(ops.reshape(operand, spec.shape)))
        attrs = {"problem": self.problem, "int8_ops": self.int8_ops}
        kernel = Node("kernel", tuple(inputs), (), "", attrs)
        kernel.inherit(self.name)
        return {
            name: Node("output", (kernel,), spec.shape, spec.dtype, {"name": name})
            for name, spec in self.problem.outputs.items()
        }


def steps_of(call: KernelCall) -> tuple[list[BoundStep], float]:
    """Of a product's kernel: its epilogue's steps, and its output's zero point."""
    assert isinstance(call.problem, Product)
    scalars = call.operands.get("scalars")
    *pairs, out_zero = scalars.value.tolist() if scalars else [0]
    return list(map(BoundStep, call.problem.epilogue.steps, pairs[::2], pairs[1::2])), out_zero


def with_steps(
    call: KernelCall, steps: list[BoundStep], out_zero: float, **changes: Any
) -> KernelCall:
    """The inverse of `steps_of`, with any other changes to the epilogue."""
    assert isinstance(call.problem, Product)
    names = tuple(step.name for step in steps)
    problem = call.problem.with_epilogue(steps=names, out_zero=out_zero != 0, **changes)
    return call.changed(problem, scalars=ops.const(step_scalars(steps, out_zero)))


def substitute(graph: Graph, old: Node, new: Node) -> None:
    graph.replace(old, ops.reshape(new, old.shape))


def upgrade(graph: Graph, kernel: Node, call: KernelCall) -> dict[str, Node]:
    """Puts `call` in a kernel's place, for the outputs that it has too. Returns all of its own."""
    outputs = call.outputs()
    for old in graph.users(kernel):
        if new := outputs.get(old.attrs["name"]):
            graph.replace(old, new)
    return outputs
