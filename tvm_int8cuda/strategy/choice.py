"""What the strategy decided for one problem."""

import functools
import json
from dataclasses import dataclass

from ..backends.base import Backend, Config, Kernel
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

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return [self.backend.kernel(self.problem, v.config, self.gpu) for v in self.variants]

    @property
    def workspace(self) -> int:
        return max(kernel.workspace for kernel in self.kernels)

    def dumps(self) -> str:
        """How a partitioned module carries the choice to the code generator."""
        variants = [[v.up_to, v.config.to_json(), v.origin] for v in self.variants]
        problem, size = serial.encode(self.problem), serial.encode(self.size)
        return json.dumps([problem, self.gpu.arch, self.backend.name, size, variants, self.reasons])

    @staticmethod
    def loads(text: str) -> "Choice":
        stored, arch, name, size, variants, reasons = json.loads(text)
        problem = serial.decode(stored)
        return Choice(
            problem,
            Gpu(arch),
            backends_for(problem)[name],
            serial.decode(size),
            tuple(Variant(up_to, Config.from_json(c), origin) for up_to, c, origin in variants),
            tuple(map(tuple, reasons)),
        )
