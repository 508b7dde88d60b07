"""Running a partitioned graph on a CPU, with the NumPy reference in place of each kernel."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..problems import Arrays, Problem, Program
from ..support import dims
from ..support.dims import Symbol
from ..support.errors import overflow_error
from .ir import Graph, Node
from .reference import compute


def _overflows(graph: Graph, node: Node, value: np.ndarray) -> bool:
    """Whether a kernel would report an fp16 overflow in this value."""
    if not (graph.narrows and node.dtype == "float16" and node.op in ("output", "cast")):
        return False
    if node.op == "output" and isinstance(problem := node.inputs[0].attrs["problem"], Program):
        results = dict(zip(problem.outputs, problem.results, strict=True))
        return results[node.attrs["name"]].watched and bool(np.isinf(value).any())
    touches_kernel = node.op == "output" or any(r.op == "kernel" for r in graph.readers(node))
    return touches_kernel and bool(np.isinf(value).any())


def interpret(
    graph: Graph,
    inputs: Arrays,
    sizes: Mapping[Symbol, int],
    run_kernel: Callable[[Problem, Arrays], Arrays] = lambda problem, x: problem.evaluate(x),
    observe: Callable[[Node, Any], Any] = lambda node, value: value,
) -> Arrays:
    """`observe` sees each value as it is made, and may give another to go on with."""

    def size(dim: dims.Dim) -> int:
        return dims.substitute(dim, sizes)

    def launch(problem: Problem, arrays: list[np.ndarray]) -> Arrays:
        if 0 in next(iter(problem.outputs.values())).shape:
            return {n: np.zeros(s.largest_shape, s.dtype) for n, s in problem.outputs.items()}
        shaped = zip(problem.inputs.items(), arrays, strict=True)
        return run_kernel(problem, {n: x.reshape(s.largest_shape) for (n, s), x in shaped})

    values: dict[Node, Any] = {node: inputs[name] for name, node in graph.inputs.items()}
    waiting = Counter({node: len(graph.users(node)) for node in graph.nodes()})
    for node in graph.nodes():
        arrays = [values[each] for each in node.inputs]
        if node.op == "const":
            bound = node.value if node.is_constant else np.frompyfunc(size, 1, 1)(node.value)
            values[node] = np.asarray(bound, node.dtype)
        elif node.op == "kernel":
            values[node] = launch(node.attrs["problem"].at(sizes), arrays)
        elif node.op == "output":
            values[node] = observe(node, arrays[0][node.attrs["name"]])
        elif node.op != "input":
            values[node] = observe(node, compute(node, arrays, size))
        if _overflows(graph, node, values[node]):
            raise overflow_error()
        for each in set(node.inputs):
            waiting[each] -= 1
            if not waiting[each]:
                del values[each]
    return {name: np.array(values[node]) for name, node in graph.outputs.items()}
