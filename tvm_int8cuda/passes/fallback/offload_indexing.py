"""Gives TopK, suppression, scatters and their like to their kernels. TVM is never asked for them."""

from ...graph.indexing import INDEXING, problem_of
from ...graph.ir import Graph
from ...graph.kernels import KernelCall, substitute
from ...strategy.selection import Strategy
from ...support.errors import Int8CudaError


def offload_indexing(graph: Graph, strategy: Strategy) -> None:
    for node in graph.find(*INDEXING):
        problem = problem_of(node)
        if not strategy.takes(problem):
            raise Int8CudaError(
                f"no kernel takes {node.name!r}, {problem.op} of {problem} "
                f"({strategy.why_not(problem)}). Stop before it with --only-outputs."
            )
        call = KernelCall(problem, dict(zip(problem.inputs, node.inputs, strict=True)))
        substitute(graph, node, call.outputs()["out"])
