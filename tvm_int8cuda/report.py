"""What runs where, and why: the answer of `inspect`, which a compiled file also carries."""

from collections.abc import Iterable
from typing import Any

from . import dims
from .plan import Plan
from .strategy import Choice


def _entries(call: str, choice: Choice | None) -> list[dict[str, Any]]:
    if choice is None:
        return [{"op": call.removeprefix("int8cuda_tvm_"), "backend": "tvm", "call": call}]
    problem, kernel = choice.problem, choice.kernels[-1]
    main: dict[str, Any] = {
        "op": problem.op,
        "backend": choice.backend.name,
        "call": call,
        "problem": str(problem),
        "config": str(choice.variants[-1].config),
        "config_from": choice.variants[-1].origin,
        "reasons": dict(choice.reasons),
        "operations": dims.largest(problem.operations),
        "bytes": problem.traffic,
    }
    if len(choice.variants) > 1:
        main["smaller_sizes"] = [
            {"up_to": v.up_to, "config": str(v.config)} for v in choice.variants[:-1]
        ]
    before, after = ({"op": op, "backend": "cuda"} for op in ("prepare", "epilogue"))
    return [*[before] * kernel.prepares, main, *[after] * kernel.finishes]


def make_report(plan: Plan, calls: Iterable[tuple[str, Choice | None]]) -> dict[str, Any]:
    """`calls` are the module's, in order, with no choice for those that TVM schedules."""
    return {
        "arch": plan.strategy.gpu.name,
        "int8_ops": plan.graph.int8_ops,
        "int8_ops_offloaded": sum(kernel.attrs["int8_ops"] for kernel in plan.graph.find("kernel")),
        "kernels": [entry for call, choice in calls for entry in _entries(call, choice)],
        "libraries": sorted(
            {name for c in plan.choices for k in c.kernels for name in k.libraries}
        ),
        "notes": plan.graph.notes,
    }
