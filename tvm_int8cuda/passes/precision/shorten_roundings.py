"""Where an epilogue rounds to a byte on its way, has one step do it in place of three.

That is how a file spells a layer whose result is quantized before a residual or an activation.
"""

from dataclasses import replace

from ...graph import ops
from ...graph.ir import Graph
from ...graph.kernels import KernelCall, upgrade
from ...problems import Product
from ...strategy.selection import Strategy

_STEP_FOR_BOUNDS = {(-128, 127): "as_int8", (0, 255): "as_uint8"}


def _shortened(call: KernelCall) -> KernelCall | None:
    problem = call.problem
    if not isinstance(problem, Product) or "round" not in problem.epilogue.steps:
        return None
    if problem.epilogue.gate:  # it counts steps
        return None
    *pairs, zero = call.operands["scalars"].value.ravel().tolist()
    waiting, steps, scalars = list(problem.epilogue.steps), list[str](), list[float]()
    while waiting:
        name, count, (x, y) = waiting[0], 1, pairs[:2]
        if waiting[:2] == ["clip", "round"] and (x, y) in _STEP_FOR_BOUNDS:
            name, count = _STEP_FOR_BOUNDS[x, y], 2 + (waiting[2:3] == ["scale"])
            x, y = pairs[4] if count == 3 else 1, 0
        steps.append(name)
        scalars += [x, y]
        del waiting[:count], pairs[: 2 * count]
    return replace(
        call,
        problem=replace(problem, epilogue=replace(problem.epilogue, steps=tuple(steps))),
        operands={**call.operands, "scalars": ops.const([*scalars, zero], "float32")},
    )


def shorten_roundings(graph: Graph, strategy: Strategy) -> None:
    for kernel in graph.find("kernel"):
        old = kernel.attrs["problem"]
        call = _shortened(KernelCall.of(kernel))
        if call and strategy.candidates(call.problem)[:1] == strategy.candidates(old)[:1]:
            upgrade(graph, kernel, call)
