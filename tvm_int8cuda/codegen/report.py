"""What runs where, and why: the answer of `inspect`, which a compiled file also carries."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..graph.ir import Graph, Node
from ..graph.kernels import KernelCall
from ..runtime.report import Launch, Report
from ..strategy.choice import Choice
from ..support import dims
from ..support.gpu import Gpu
from .plan import Plan


@dataclass(frozen=True)
class Call:
    """A call of a kernel in a compiled module."""

    name: str
    node: Node | None  # whose value it computes, where that is known
    choice: Choice | None = None  # none for one that TVM schedules


def _entries(call: Call) -> list[Launch]:
    choice, node = call.choice, call.node.name if call.node else ""
    if choice is None:
        op = call.name.removeprefix("int8cuda_tvm_")
        return [{"op": op, "backend": "tvm", "node": node, "call": call.name}]
    problem, kernel = choice.problem, choice.kernels[-1]
    main: Launch = {
        "op": problem.op,
        "backend": choice.backend.name,
        "node": node,
        "call": call.name,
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
    before = [Launch(op="prepare", backend="cuda", node=node)] if kernel.prepares else []
    after = [Launch(op="epilogue", backend="cuda", node=node)] if kernel.finishes else []
    if split := problem.split:
        (first,), (second,) = (_entries(replace(call, choice=part)) for part in choice.parts)
        above = "where " + " or ".join(f"{x} > {y}" for x, y in split.when)
        first["problem"] += f", only {above}"
        main["config"] += f"; {above}, {second['config']}"
        before.append(first)
    return [*before, main, *after]


def _has_float_weights(node: Node) -> bool:
    if node.op == "kernel":
        call = KernelCall.of(node)
        weights = None if call.int8_ops else call.operands.get("b")
    else:
        weights = node.inputs[1] if node.op in ("matmul", "conv") else None
    return weights is not None and weights.is_constant and "float" in weights.dtype


def _float_layers(graph: Graph) -> list[str]:
    """A note that counts and names them, if there are any."""
    names = [repr(node.name) for node in graph.nodes() if _has_float_weights(node)]
    note = f"layers whose weights are float, not int8: {len(names)} ({', '.join(names)})"
    return [note] if names else []


def _notes_on(gpu: Gpu) -> list[str]:
    if gpu.is_vulkan:
        return [
            "under Vulkan only int8 products and convolutions have kernels of ours. The rest runs "
            "on TVM's default schedules, and floats are not narrowed to fp16."
        ]
    if gpu.arch not in (100, 103):
        return []
    return [
        f"on {gpu.name} our kernels use mma.sync, which is far from this card's speed. "
        "The model may be faster in fp16."
    ]


def make_report(plan: Plan, calls: Iterable[Call]) -> Report:
    return {
        "arch": plan.strategy.gpu.name,
        "int8_ops": plan.graph.int8_ops,
        "int8_ops_offloaded": sum(kernel.attrs["int8_ops"] for kernel in plan.graph.find("kernel")),
        "kernels": [entry for call in calls for entry in _entries(call)],
        "padding": "skipped" if plan.graph.packing else "kept",
        "padding_reason": plan.graph.padding_reason,
        "libraries": sorted(
            {name for c in plan.choices for k in c.kernels for name in k.libraries}
        ),
        "notes": _float_layers(plan.graph) + plan.graph.notes + _notes_on(plan.strategy.gpu),
    }
