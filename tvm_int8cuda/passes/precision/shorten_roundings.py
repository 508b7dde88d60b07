"""Where an epilogue rounds to a byte on its way, has one step do it in place of three.

That is how a file spells a layer whose result is quantized before a residual or an activation.
"""

from ...graph.ir import Graph
from ...graph.kernels import KernelCall, steps_of, upgrade, with_steps
from ...problems import Product
from ...problems.epilogue import BoundStep
from ...strategy.selection import Strategy

_STEP_FOR_BOUNDS: dict[tuple[float, float], str] = {(-128, 127): "as_int8", (0, 255): "as_uint8"}


def _shortened(call: KernelCall) -> KernelCall | None:
    problem = call.problem
    if not isinstance(problem, Product) or "round" not in problem.epilogue.steps:
        return None
    if problem.epilogue.gate:  # a gate refers to steps by their places
        return None
    steps, out_zero = steps_of(call)
    for at, step in enumerate(steps):
        names = [each.name for each in steps[at : at + 3]]
        if names[:2] == ["clip", "round"] and (name := _STEP_FOR_BOUNDS.get((step.x, step.y))):
            count, scale = (3, steps[at + 2].x) if names[2:] == ["scale"] else (2, 1)
            steps[at : at + count] = [BoundStep(name, scale)]
    return with_steps(call, steps, out_zero)


def shorten_roundings(graph: Graph, strategy: Strategy) -> None:
    for kernel in graph.find("kernel"):
        old = kernel.attrs["problem"]
        call = _shortened(KernelCall.of(kernel))
        if call and strategy.candidates(call.problem)[:1] == strategy.candidates(old)[:1]:
            upgrade(graph, kernel, call)
