"""Groups kernels that follow each other with no operator of TVM's between them.

A region is one function to TVM, and one CUDA graph to the GPU, whichever executor runs it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...backends.base import workspace_bytes
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...problems import Spec
from ...strategy.choice import Choice
from ...strategy.selection import Strategy
from .. import dispatch
from ..arena import Arena
from ..faults import can_fault, has_nan, spoiling_pattern
from .launching.commands import Command, CommandList, Place

Result = tuple[Node, str]  # a kernel, and one of its outputs


def result_of(node: Node) -> Result | None:
    return (node.inputs[0], node.attrs["name"]) if node.op == "output" else None


def _module_outputs(graph: Graph) -> list[Node]:
    """With those in a tuple one by one."""
    outputs = list(graph.outputs.values())
    for node in outputs:
        if node.attrs.get("is_tuple"):
            outputs += node.inputs
    return [x for x in outputs if not x.attrs.get("is_tuple")]


def runs_of_kernels(graph: Graph) -> list[list[Node]]:
    """Groups kernels by the most detours through TVM's operators on any path to them.

    So no run depends on an operator that depends on that run.
    """
    stage: dict[Node, int] = {}
    runs = defaultdict(list)
    for node in graph.nodes():
        is_ours = base(node).op in ("kernel", "output")
        stage[node] = max(
            (stage[x] + (base(x).op == "output" and not is_ours) for x in node.inputs), default=0
        )
        if node.op == "kernel":
            runs[stage[node]].append(node)
    return [runs[each] for each in sorted(runs)]


class Region:
    """Its arguments are the inputs, the results, and last a workspace for all else, if any."""

    def __init__(
        self,
        graph: Graph,
        kernels: Sequence[Node],
        strategy: Strategy,
        workspace_of: Callable[[Choice], int],
    ) -> None:
        self.kernels = kernels
        self.choices = {kernel: strategy.choose(kernel.attrs["problem"]) for kernel in kernels}
        self.operands = {k: dispatch.arguments(choice, k) for k, choice in self.choices.items()}
        read = dict.fromkeys(x for operands in self.operands.values() for x in operands)
        self.inputs = [x for x in read if x.op != "output" or x.inputs[0] not in self.choices]
        outputs = [output for kernel in kernels for output in graph.users(kernel)]
        self.results: dict[Result, Spec] = {
            (x.inputs[0], x.attrs["name"]): Spec(x.shape, x.dtype)
            for x in outputs
            if any(reader not in self.choices for reader in graph.readers(x))
        }
        commands, self.workspace = self._plan(workspace_of)
        count = len(self.inputs) + len(self.results) + bool(self.workspace)
        self.command_list = CommandList(commands, count, graph.narrows)
        if can_fault((choice.problem for choice in self.choices.values()), graph.narrows):
            spoiled = [
                (i, spec.largest_bytes, spoiling_pattern(spec.dtype))
                for i, spec in enumerate(self.results.values(), len(self.inputs))
            ]
            # NaN is an answer only if every output of the module would show it.
            shown = {result_of(base(x)) for x in _module_outputs(graph)}
            waits = not shown <= {key for key, x in self.results.items() if has_nan(x.dtype)}
            self.command_list = replace(self.command_list, spoiled=spoiled, waits=waits)

    def _plan(self, workspace_of: Callable[[Choice], int]) -> tuple[list[Command], int]:
        arguments = [*(result_of(x) or x for x in self.inputs), *self.results]
        places: dict[Node | Result, Place] = {each: (i, 0) for i, each in enumerate(arguments)}
        last_read = {
            result_of(x): now for now, read in enumerate(self.operands.values()) for x in read
        }
        arena, commands = Arena(), []
        for now, (kernel, choice) in enumerate(self.choices.items()):
            slots = zip(dispatch.operand_slots(choice), self.operands[kernel], strict=True)
            found = {slot: places[result_of(x) or x] for slot, x in slots}
            for name, spec in choice.problem.outputs.items():
                if (result := (kernel, name)) not in places:
                    size = workspace_bytes([spec.largest_bytes])
                    offset = arena.take(size, now, last_read.get(result, now))
                    places[result] = len(arguments), offset
                found[name] = places[result]
            if size := workspace_of(choice):
                found["workspace"] = len(arguments), arena.take(workspace_bytes([size]), now, now)
            commands.append(Command(choice, found))
        return commands, arena.size
