"""What one of our functions in a Relay module does: launches, on places in its arguments.

It is data that runtime/executor/region.cuh reads, so nvcc has nothing to build but the kernels.
"""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....backends.joining import units_of
from ....problems import Problem
from ....strategy.choice import Choice
from ....support import dims
from ....toolchain.build import Unit
from ...faults import fault_check_unit

Place = tuple[int, int]  # an argument, and bytes into it
_ABSENT = -1, 0
_EXECUTOR = '#include "runtime/executor/region.cuh"\n'

# AutoTVM's runners time a few calls from the host, and a launch takes the host longer than many of
# our kernels take the GPU. So one call of a fused task replays a CUDA graph of this many launches.
MEASURED_LAUNCHES = 20

load_choice = functools.lru_cache(maxsize=1024)(Choice.loads)


def _listed(items: Iterable[object]) -> str:
    words = list(map(str, items))
    return " ".join([str(len(words)), *words])


@functools.cache
def _samples(problem: Problem) -> dict[str, str]:
    """A runner fills all operands with noise, which is no valid index, length or parameter."""
    drawn = problem.sample(np.random.default_rng(0))
    return {
        name: _listed(np.asarray(drawn[name], spec.dtype).tobytes())
        for name, spec in problem.inputs.items()
        if spec.largest_bytes <= (2**20 if spec.dtype in ("int32", "int64") else 2**15)
    }


@dataclass(frozen=True)
class Command:
    choice: Choice
    places: Mapping[str, Place]  # by slot, and "workspace"

    @property
    def sizes(self) -> list[int]:
        return list(map(dims.largest, self.choice.problem.sizes.values()))

    def text(self) -> str:
        def place(slot: str) -> str:
            return "{} {}".format(*self.places.get(slot, _ABSENT))

        launcher, tensors = self.choice.kernels[0].name, map(place, self.choice.problem.slots)
        return f"{launcher} {place('workspace')} {_listed(tensors)} {_listed(self.sizes)}"


@dataclass(frozen=True)
class CommandList:
    commands: Sequence[Command]
    arguments: int
    narrows: bool = False  # fp16 stands in for wider floats, so an overflow in it is a fault
    measured: bool = False  # it is only ever timed
    # If it can fault: each result's argument, its bytes, and the pattern to fill it with.
    spoiled: Sequence[Sequence[int]] = ()
    waits: bool = False  # and raises a fault, as NaN would not reach the module's outputs

    @staticmethod
    def of_one(choice: Choice, slots: Sequence[str], measured: bool) -> "CommandList":
        command = Command(choice, {slot: (i, 0) for i, slot in enumerate(slots)})
        return CommandList([command], len(slots), measured=measured)

    @property
    def choices(self) -> list[Choice]:
        return list(dict.fromkeys(command.choice for command in self.commands))

    def choosing(self, change: Callable[[Choice], Choice]) -> "CommandList":
        changed = {choice: change(choice) for choice in self.choices}
        return replace(self, commands=[Command(changed[s.choice], s.places) for s in self.commands])

    def kernel_units(self) -> list[Unit]:
        units = units_of((choice.kernels[0] for choice in self.choices), self.choices[0].gpu)
        return list(dict.fromkeys(units.values()))

    def units(self) -> list[Unit]:
        arch = self.choices[0].gpu.arch
        return [*self.kernel_units(), Unit(_EXECUTOR, arch, host_only=True), fault_check_unit(arch)]

    def text(self) -> str:
        first = self.commands[0]
        samples = _samples(first.choice.problem) if self.measured else {}
        filled = (f"{first.places[name][0]} {data}" for name, data in samples.items())
        kinds = "".join(
            "r" if command.choice.kernels[0].recordable else "c" for command in self.commands
        )
        repeats = MEASURED_LAUNCHES if self.measured else 1
        head = f"{self.arguments} {int(self.narrows)} {int(self.waits)} {kinds * repeats}"
        commands = (command.text() for command in self.commands)
        spoiled = (" ".join(map(str, each)) for each in self.spoiled)
        return " ".join([head, *map(_listed, (commands, filled, spoiled))])

    def dumps(self) -> str:
        """How a partitioned module carries it to the code generator."""
        choices = self.choices
        commands = [(choices.index(command.choice), command.places) for command in self.commands]
        stored = [choice.dumps() for choice in choices]
        rest = self.arguments, self.narrows, self.measured, self.spoiled, self.waits
        return json.dumps([stored, commands, *rest])

    @staticmethod
    def loads(text: str) -> "CommandList":
        choices, commands, *rest = json.loads(text)
        return CommandList(
            [Command(load_choice(choices[i]), places) for i, places in commands], *rest
        )
