"""From a problem to a backend and its config, with the reasons."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..backends.base import Backend, Config, size_refusal
from ..backends.registry import BACKENDS, backends_for, parse_backends
from ..problems import Problem, Product
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from ..support.gpu import Gpu, devices
from .choice import Choice, Variant
from .records import Record, Records, read


@functools.cache
def _shipped(arch: str) -> Records:
    path = Path(__file__).parent / f"defaults/{arch}.jsonl"
    return Records(read(path) if path.exists() else [], arch)


class Strategy:
    def __init__(
        self, gpu: Gpu, backends: str | Sequence[str] | None = None, records: PathLike | None = None
    ) -> None:
        self.gpu, self.allowed = gpu, parse_backends(backends)
        card = next((device.name for device in devices() if device.gpu == gpu), None)
        self._records = Records.load(records, gpu.name, card) if records else Records([], gpu.name)
        self._path = records
        self._choices: dict[Problem, Choice] = {}
        self._refusals: dict[Problem, dict[str, str | None]] = {}

    def refusals(self, problem: Problem) -> dict[str, str | None]:
        """For each backend, in order of preference: why it cannot be used, or None."""
        if problem not in self._refusals:  # every layer of a model asks the same
            self._refusals[problem] = self._ask_backends(problem)
        return dict(self._refusals[problem])

    def _ask_backends(self, problem: Problem) -> dict[str, str | None]:
        every = backends_for(problem)
        is_int8_product = isinstance(problem, Product) and not problem.is_float
        obeys_option = is_int8_product and every.keys() <= BACKENDS.keys()
        allowed = [name for name in self.allowed if name in every] if obeys_option else list(every)
        found = {
            name: size_refusal(problem) or every[name].refusal(problem, self.gpu)
            for name in allowed
        }
        for name in (name for name in allowed if not found[name]):
            found[name] = every[name].late_refusal(problem, self.gpu)
            if not found[name]:
                break
        return found | {name: "not in --backends" for name in every if name not in found}

    def candidates(self, problem: Problem) -> list[Backend]:
        every = backends_for(problem)
        return [every[name] for name, refusal in self.refusals(problem).items() if refusal is None]

    def takes(self, problem: Problem) -> bool:
        return bool(self.candidates(problem))

    def why_not(self, problem: Problem) -> str:
        return "; ".join(f"{name}: {reason}" for name, reason in self.refusals(problem).items())

    def choose(self, problem: Problem) -> Choice:
        if problem not in self._choices:
            self._choices[problem] = self._choose(problem)
        return self._choices[problem]

    def _choose(self, problem: Problem, only: str | None = None) -> Choice:
        eligible = {b.name: b for b in self.candidates(problem) if only in (None, b.name)}
        if not eligible:
            raise Int8CudaError(f"no backend takes {problem} ({self.why_not(problem)})")
        size, buckets = problem.typical_sizes()
        self._warn_of_invalid_records(problem, [typical for _, typical in buckets])
        measured = [
            record
            for record in self._valid(self._records, problem, buckets[-1][1])
            if record.backend in eligible
        ]
        name = measured[0].backend if measured else next(iter(eligible))

        variants: list[Variant] = []
        for up_to, typical in buckets:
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
        # Another backend may want its weights packed, and the parts share the whole's operands.
        split = problem.split
        parts = tuple(self._choose(p, name) for p in (split.first, split.second)) if split else ()
        return Choice(
            problem, self.gpu, eligible[name], size, tuple(variants), tuple(reasons.items()), parts
        )

    def _config(self, backend: Backend, problem: Problem, typical: Problem) -> tuple[Config, str]:
        failed = self._records.failed(typical)
        sources = {"tuning records": self._records, "shipped defaults": _shipped(self.gpu.name)}
        for origin, records in sources.items():
            for record in self._valid(records, problem, typical):
                if record.backend == backend.name and record.candidate not in failed:
                    return Config.from_json(record.config), origin
        for config in backend.configs(problem, self.gpu, typical):
            if (backend.name, config) not in failed:
                return config, "estimate"
        raise Int8CudaError(
            f"the tuning records say that every {backend.name} config fails on {problem}. "
            "Choose other --backends, or tune again into a new file."
        )

    def _fault(self, record: Record, problem: Problem, typical: Problem) -> str | None:
        """Why the record's config cannot run the problem."""
        if not (backend := backends_for(problem).get(record.backend)):
            return f"no backend {record.backend!r} takes such a problem"
        try:
            config = Config.from_json(record.config)
        except ValueError as error:
            return str(error)
        if not isinstance(config, backend.config_kinds):
            return f"{backend.name} has no {config.kind} configs"
        if backend.refusal(problem, self.gpu):
            return None  # the backend is not eligible anyway, and `inspect` says why
        return backend.config_refusal(problem, config, self.gpu, typical)

    def _valid(self, records: Records, problem: Problem, typical: Problem) -> list[Record]:
        return [r for r in records.ranked(typical) if not self._fault(r, problem, typical)]

    def _warn_of_invalid_records(self, problem: Problem, buckets: list[Problem]) -> None:
        for typical in buckets:
            for record in self._records.ranked(typical):
                if fault := self._fault(record, problem, typical):
                    warnings.warn(
                        f"{self._path}: a record for {typical.op} {typical} is ignored: {fault}",
                        stacklevel=2,
                    )

    def warn_if_records_are_unused(self) -> None:
        """Call this after `choose` has seen every problem of the model."""
        sized = (each for problem in self._choices for _, each in problem.typical_sizes()[1])
        if self._path and not any(map(self._records.of, sized)):
            warnings.warn(
                f"{self._path} has no record for any problem of this model on {self.gpu.name}. "
                "Tune it with the same shapes and options.",
                stacklevel=2,
            )
