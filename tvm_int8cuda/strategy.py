"""From a problem to a backend and its config, with the reasons."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import dims
from .backends.base import Backend, Config, Kernel, size_refusal
from .backends.cublas import Cublas
from .backends.cudnn import Cudnn
from .backends.cutlass import Cutlass
from .backends.fused.attention import FusedAttention
from .backends.fused.norm import FusedNorm
from .backends.fused.pool import FusedPool
from .backends.fused.quantize import FusedQuantize
from .backends.tir import Dp4a, TensorCore
from .dims import Dim
from .errors import Int8CudaError
from .files import PathLike
from .gpu import Gpu, devices
from .problems import Attention, Conv2d, Gemm, Norm, Problem, Product, serial
from .tuning.records import Records, read

# For products and convolutions, in the default order of preference.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Cutlass(), Cublas(), Cudnn(), TensorCore(), Dp4a())
}
_FUSED: dict[str, Backend] = {
    "attention": FusedAttention(),
    "max_pool": FusedPool(),
    "norm": FusedNorm(),
    "quantize": FusedQuantize(),
    "range": FusedQuantize(),
}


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
            _FUSED.get(problem.op) or BACKENDS[name],
            serial.decode(size),
            tuple(Variant(up_to, Config.from_json(c), origin) for up_to, c, origin in variants),
            tuple(map(tuple, reasons)),
        )


def _rungs(size: Dim, candidates: Sequence[int]) -> list[int]:
    return [*(rung for rung in candidates if rung < dims.largest(size)), dims.largest(size)]


def typical_sizes(problem: Problem) -> tuple[Dim, list[tuple[int, Problem]]]:
    """The size that matters most to the config, and the problem at a ladder of its values."""
    top = problem.largest()
    if isinstance(problem, Gemm) and isinstance(problem.m, dims.Polynomial) and problem.batch == 1:
        rungs = _rungs(problem.m, [128 << i for i in range(8)])
        return problem.m, [(m, dataclasses.replace(top, m=m)) for m in rungs]  # type: ignore[call-arg]
    if isinstance(problem, Conv2d) and problem.symbols:
        rungs = _rungs(problem.images, (1, 4, 16))
        return problem.images, [(n, dataclasses.replace(top, images=n)) for n in rungs]  # type: ignore[call-arg]
    if isinstance(problem, Norm) and problem.symbols:
        rungs = _rungs(problem.rows, (512,))
        return problem.rows, [(rows, dataclasses.replace(top, rows=rows)) for rows in rungs]  # type: ignore[call-arg]
    if isinstance(problem, Attention) and len(found := dims.symbols([problem.keys])) == 1:
        limits = {symbol: symbol.limit for symbol in problem.symbols}
        rungs = _rungs(dims.variable(found[0]), (64, 128, 256, 384, 512))
        sized = [problem.at(limits | {found[0]: rung}) for rung in rungs]
        return problem.keys, [(dims.largest(p.keys), p) for p in sized]
    return 0, [(0, top)]


def parse_backends(names: str | Sequence[str] | None) -> tuple[str, ...]:
    if names is None:
        return tuple(BACKENDS)
    listed = names.replace(",", " ").lower().split() if isinstance(names, str) else list(names)
    if not listed or any(name not in BACKENDS for name in listed):
        raise Int8CudaError(f"unknown backend in {names!r}. Choose from {', '.join(BACKENDS)}.")
    return tuple(dict.fromkeys(listed))


@functools.cache
def _shipped(arch: str) -> Records:
    path = Path(__file__).parent / f"tuning/defaults/{arch}.jsonl"
    return Records(read(path) if path.exists() else [], arch)


class Strategy:
    def __init__(
        self, gpu: Gpu, backends: str | Sequence[str] | None = None, records: PathLike | None = None
    ) -> None:
        self.gpu, self.allowed = gpu, parse_backends(backends)
        card = next((device.name for device in devices() if device.gpu == gpu), None)
        self._records = Records.load(records, gpu.name, card) if records else Records([], gpu.name)
        self._choices: dict[Problem, Choice] = {}

    def refusals(self, problem: Problem) -> dict[str, str | None]:
        """For each backend, in order of preference: why it cannot be used, or None."""
        if not isinstance(problem, Product):
            backend = _FUSED[problem.op]
            return {backend.name: size_refusal(problem) or backend.refusal(problem, self.gpu)}
        found = {
            name: size_refusal(problem) or BACKENDS[name].refusal(problem, self.gpu)
            for name in self.allowed
        }
        for name in (name for name in self.allowed if not found[name]):
            found[name] = BACKENDS[name].late_refusal(problem, self.gpu)
            if not found[name]:
                break
        return found | {name: "not in --backends" for name in BACKENDS if name not in found}

    def candidates(self, problem: Problem) -> list[Backend]:
        names = [name for name, refusal in self.refusals(problem).items() if refusal is None]
        return [
            BACKENDS[name] if isinstance(problem, Product) else _FUSED[problem.op] for name in names
        ]

    def takes(self, problem: Problem) -> bool:
        return bool(self.candidates(problem))

    def why_not(self, problem: Problem) -> str:
        return "; ".join(f"{name}: {reason}" for name, reason in self.refusals(problem).items())

    def choose(self, problem: Problem) -> Choice:
        if problem not in self._choices:
            self._choices[problem] = self._choose(problem)
        return self._choices[problem]

    def _choose(self, problem: Problem) -> Choice:
        eligible = {backend.name: backend for backend in self.candidates(problem)}
        if not eligible:
            raise Int8CudaError(f"no backend takes {problem} ({self.why_not(problem)})")
        size, ladder = typical_sizes(problem)
        measured = [r for r in self._records.ranked(ladder[-1][1]) if r.backend in eligible]
        name = measured[0].backend if measured else next(iter(eligible))

        variants: list[Variant] = []
        for up_to, typical in ladder:
            variant = Variant(up_to, *self._config(eligible[name], problem, typical))
            if variants and variants[-1].config == variant.config:
                variants.pop()
            variants.append(variant)

        times = {r.backend: r.microseconds for r in reversed(measured) if r.status == "ok"}
        reasons = {}
        for other, refusal in self.refusals(problem).items():
            if refusal:
                reasons[other] = f"not eligible: {refusal}"
            elif other in times:
                verdict = "taken" if other == name else "passed over"
                reasons[other] = f"{verdict}: measured at {times[other]:.1f} us"
            elif other == name:
                reasons[other] = "taken: the first eligible in order of preference"
            else:
                reasons[other] = (
                    f"passed over: {'not measured' if measured else name + ' is preferred'}"
                )
        return Choice(
            problem, self.gpu, eligible[name], size, tuple(variants), tuple(reasons.items())
        )

    def _config(self, backend: Backend, problem: Problem, typical: Problem) -> tuple[Config, str]:
        legal = backend.configs(problem, self.gpu, typical)
        failed = self._records.failed(typical)
        usable = [c for c in legal if (backend.name, c.to_json()) not in failed]
        if not usable:
            raise Int8CudaError(
                f"the tuning records say that every {backend.name} config fails on {problem}. "
                "Choose other --backends, or tune again into a new file."
            )
        sources = {"tuning records": self._records, "shipped defaults": _shipped(self.gpu.name)}
        for origin, records in sources.items():
            for record in records.ranked(typical):
                for config in usable if record.backend == backend.name else ():
                    if config.to_json() == record.config:
                        return config, origin
        return usable[0], "estimate"
