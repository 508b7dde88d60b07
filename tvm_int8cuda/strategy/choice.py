"""What the strategy decided for one problem."""

import functools
import json
from dataclasses import dataclass

from ..backends.base import Backend, Config, Kernel, workspace_bytes
from ..backends.registry import backends_for
from ..problems import Problem, serial
from ..support.dims import Dim
from ..support.gpu import Gpu


@dataclass(frozen=True)
class Variant:
    up_to: int  # the largest `size` that it serves
    config: Config
    origin: str  # of the config: "tuning records", "shipped defaults" or "estimate"


@dataclass(frozen=True)
class Choice:
    problem: Problem
    gpu: Gpu
    backend: Backend
    size: Dim  # picks the variant at run time
    variants: tuple[Variant, ...]  # one, unless the problem has symbols
    reasons: tuple[tuple[str, str], ...]  # for every backend, why it was taken or passed over
    parts: tuple["Choice", ...] = ()  # for the problem's split, if it has one

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return [self.backend.kernel(self.problem, v.config, self.gpu) for v in self.variants]

    @property
    def all_kernels(self) -> list[Kernel]:
        return [kernel for choice in (self, *self.parts) for kernel in choice.kernels]

    @property
    def passed_bytes(self) -> int:
        """Of what one part hands to the other. It is the start of the workspace."""
        split = self.problem.split
        return workspace_bytes([split.first.outputs["out"].largest_bytes] if split else [])

    @property
    def workspace(self) -> int:
        return self.passed_bytes + max(kernel.workspace for kernel in self.all_kernels)

    def dumps(self) -> str:
        """How a partitioned module carries the choice to the code generator."""
        variants = [[v.up_to, v.config.to_json(), v.origin] for v in self.variants]
        problem, size = serial.encode(self.problem), serial.encode(self.size)
        stored = problem, self.gpu.arch, self.backend.name, size, variants, self.reasons
        return json.dumps([*stored, *(part.dumps() for part in self.parts)])

    @staticmethod
    def loads(text: str) -> "Choice":
        stored, arch, name, size, variants, reasons, *parts = json.loads(text)
        problem = serial.decode(stored)
        return Choice(
            problem,
            Gpu(arch),
            backends_for(problem)[name],
            serial.decode(size),
            tuple(Variant(up_to, Config.from_json(c), origin) for up_to, c, origin in variants),
            tuple(map(tuple, reasons)),
            tuple(map(Choice.loads, parts)),
        )
