"""What one of our functions in a Relay module does: launches, on places in its arguments.

It is data that player.cuh reads, so nvcc has nothing to build but the kernels.
"""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...backends.joining import units_of
from ...problems import Problem
from ...strategy.choice import Choice
from ...support import dims
from ...toolchain.build import Unit

Place = tuple[int, int]  # an argument, and bytes into it
_ABSENT = -1, 0
_PLAYER = '#include "codegen/relay/player.cuh"\n'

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
class Step:
    choice: Choice
    places: Mapping[str, Place]  # by slot, and "workspace"

    def text(self) -> str:
        def place(slot: str) -> str:
            return "{} {}".format(*self.places.get(slot, _ABSENT))

        problem = self.choice.problem
        tensors, sizes = map(place, problem.slots), map(dims.largest, problem.sizes.values())
        launcher = self.choice.kernels[0].name
        return f"{launcher} {place('workspace')} {_listed(tensors)} {_listed(sizes)}"


@dataclass(frozen=True)
class Playlist:
    steps: Sequence[Step]
    arguments: int
    narrows: bool = False  # fp16 stands in for wider floats, so an overflow in it is a fault
    measured: bool = False  # it is only ever timed

    @staticmethod
    def of_one(choice: Choice, slots: Sequence[str], measured: bool) -> "Playlist":
        step = Step(choice, {slot: (i, 0) for i, slot in enumerate(slots)})
        return Playlist([step], len(slots), measured=measured)

    @property
    def choices(self) -> list[Choice]:
        return list(dict.fromkeys(step.choice for step in self.steps))

    def choosing(self, change: Callable[[Choice], Choice]) -> "Playlist":
        changed = {choice: change(choice) for choice in self.choices}
        return replace(self, steps=[Step(changed[s.choice], s.places) for s in self.steps])

    def units(self) -> list[Unit]:
        gpu = self.steps[0].choice.gpu
        units = units_of((choice.kernels[0] for choice in self.choices), gpu)
        return [*dict.fromkeys(units.values()), Unit(_PLAYER, gpu.arch)]

    def text(self) -> str:
        first = self.steps[0]
        samples = _samples(first.choice.problem) if self.measured else {}
        filled = (f"{first.places[name][0]} {data}" for name, data in samples.items())
        head = f"{self.arguments} {MEASURED_LAUNCHES if self.measured else 1} {int(self.narrows)}"
        return f"{head} {_listed(step.text() for step in self.steps)} {_listed(filled)}"

    def dumps(self) -> str:
        """How a partitioned module carries it to the code generator."""
        choices = self.choices
        steps = [(choices.index(step.choice), step.places) for step in self.steps]
        stored = [choice.dumps() for choice in choices]
        return json.dumps([stored, steps, self.arguments, self.narrows, self.measured])

    @staticmethod
    def loads(text: str) -> "Playlist":
        choices, steps, *rest = json.loads(text)
        return Playlist([Step(load_choice(choices[i]), places) for i, places in steps], *rest)
