"""Each launch of a compiled model against its NumPy reference, on the operands that it got there."""

import dataclasses

import numpy as np

from ...codegen.plan import Plan
from ...codegen.signature import signature_of
from ...graph.interpreter import interpret
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...problems import Arrays
from ...problems.agreement import disagreement
from ...problems.rows import UNWRITTEN
from ...support.tracing import NO_DUMP
from ..compile import compile_plan
from .closeness import Comparison, Verdict, closeness
from .reference import kernel_behind, problem_behind, ties_of


def _between_launches(graph: Graph) -> dict[Node, str]:
    """All that our kernels read and write, and the outputs; each with a name to return it by."""
    operands = [x for kernel in graph.find("kernel") for x in kernel.inputs]
    stored = map(base, (*graph.find("output"), *operands, *graph.outputs.values()))
    computed = dict.fromkeys(node for node in stored if node.op not in ("const", "input"))
    results = (node for node in computed if node.op != "output" or node.attrs["name"] != "board")
    return {node: f"tensor{i}" for i, node in enumerate(results)}


def _written_share(reference: np.ndarray) -> float:
    """Packed tensors end in rows that nothing writes."""
    is_written = np.ascontiguousarray(reference).reshape(-1).view("uint8")[::-1] != UNWRITTEN
    return 1 - is_written.argmax() / is_written.size if is_written.any() else 0


def _verdict(node: Node, have: np.ndarray, want: np.ndarray) -> Verdict:
    problem, name = problem_behind(node), node.attrs.get("name", "")
    if name == "range":
        have, want = (np.array([[slots.min(), slots.max()]]) for slots in (have, want))
    verdict = closeness(have, want, ties_of(node) if problem else "many, one formula")
    if problem and not verdict.agrees and not disagreement(problem, {name: have}, {name: want}):
        return Verdict("within what this kind of kernel is allowed", True)
    return verdict


class Launches:
    """The plan's own kernels and configs, built so that what passes between them is returned."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._names = plan, _between_launches(plan.graph)
        if self._names:
            graph = Graph(plan.graph.inputs, {name: node for node, name in self._names.items()})
            vars(graph).update({k: v for k, v in vars(plan.graph).items() if k[0] != "_"})
            self._model = compile_plan(
                dataclasses.replace(plan, graph=graph, signature=signature_of(graph), dump=NO_DUMP)
            )

    def check(self, inputs: Arrays) -> list[Comparison]:
        plan, stored = self._plan, self._model(inputs) if self._names else {}
        found, shares = [], dict[Node, float]()

        def observe(node: Node, want: np.ndarray) -> np.ndarray:
            if plan.graph.packing and node.op == "output":
                shares[node] = _written_share(want)
            else:
                shares[node] = min((shares.get(x, 1) for x in node.inputs), default=1)
            if node not in self._names:
                return want
            have = np.array(stored.pop(self._names[node]), order="C").reshape(want.shape)
            is_dead = (np.arange(want.size) >= round(shares[node] * want.size)).reshape(want.shape)
            live = (np.where(is_dead, np.zeros((), want.dtype), x) for x in (have, want))
            source = node.inputs[0] if node.op == "output" else node
            label = repr(source.name) if source.name else source.op
            verdict = _verdict(node, *live)
            found.append(Comparison(label, kernel_behind(plan, node), *verdict, "the reference"))
            return np.where(is_dead, want, have)

        sizes = plan.signature.sizes({name: array.shape for name, array in inputs.items()})
        interpret(plan.graph, inputs, sizes, observe=observe)
        return found
