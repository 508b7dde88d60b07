"""Tuning a model: which candidates to measure, in what order, and what to keep."""

import dataclasses
import itertools
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..backends.base import Backend, Config, Kernel
from ..backends.harness import harness_unit
from ..codegen.plan import Options, Plan, make_plan
from ..driver.compile import compile_plan
from ..importer.loading import Source
from ..problems import Problem, Program, serial
from ..runtime.benchmark import latency
from ..strategy.records import Record, Records, append, read
from ..support.errors import Int8CudaError
from ..support.files import PathLike, check_writable
from ..support.gpu import Device, Gpu, require_device
from ..toolchain.build import ToolError, compile_unit, link_library
from ..toolchain.locate import check_driver
from .remote import Tracker, remote_unit
from .worker import Outcome, Worker

NOISE = 1.02  # a candidate must beat the default by this factor to replace it
PRUNE_RATIO = 2.5  # a backend whose first guesses are this much slower than the best gets no more


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    backend: Backend
    config: Config

    def is_in(self, record: Record) -> bool:
        return record.candidate == (self.backend.name, self.config)


@dataclass(frozen=True)
class Task:
    count: int  # launches in the model
    default: Candidate
    rounds: list[list[Candidate]]  # round i has each backend's guess number i


def tasks_of(plan: Plan) -> list[Task]:
    """One for each distinct problem and, where it has symbols, for each typical size."""
    counts = Counter(kernel.attrs["problem"] for kernel in plan.graph.find("kernel"))
    for choice in plan.choices:
        counts.update({part.problem: counts[choice.problem] for part in choice.parts})
    tasks = []
    for choice in dict.fromkeys(each for whole in plan.choices for each in (whole, *whole.parts)):
        if isinstance(choice.problem, Program):  # it has one config
            continue
        for up_to, typical in choice.problem.typical_sizes()[1]:
            config = next(variant.config for variant in choice.variants if up_to <= variant.up_to)
            by_backend = [
                [
                    Candidate(typical, backend, c)
                    for c in backend.configs(choice.problem, choice.gpu, typical)
                ]
                for backend in plan.strategy.candidates(choice.problem)
            ]
            rounds = [list(filter(None, row)) for row in itertools.zip_longest(*by_backend)]
            tasks.append(
                Task(counts[choice.problem], Candidate(typical, choice.backend, config), rounds)
            )
    return tasks


class Session:
    """Builds on all cores while one worker for each GPU measures."""

    def __init__(self, path: PathLike, device: Device, workers: list[Worker], remote: bool) -> None:
        self.path, self.device, self.workers, self.remote = path, device, workers, remote
        stored = read(path) if Path(path).exists() else []
        self.records = Records((r for r in stored if r.device == device.name), device.gpu.name)
        self.outcomes: Counter[str] = Counter()
        self._lock = threading.RLock()

    def record(self, candidate: Candidate, outcome: Outcome) -> None:
        gpu = self.device.gpu.name, self.device.name
        choice = candidate.backend.name, candidate.config.to_json()
        record = Record(serial.encode(candidate.problem), *gpu, *choice, **vars(outcome))
        with self._lock:
            append(self.path, record)
            self.records.add(record)

    def time_of(self, candidate: Candidate) -> float | None:
        timed = (r for r in self.records.ranked(candidate.problem) if r.status == "ok")
        return next((r.microseconds for r in timed if candidate.is_in(r)), None)

    def _is_pruned(self, candidate: Candidate) -> bool:
        timed = [r for r in self.records.ranked(candidate.problem) if r.microseconds]
        own = [r.microseconds or 0 for r in timed if r.backend == candidate.backend.name]
        return len(own) >= 2 and own[0] > PRUNE_RATIO * (timed[0].microseconds or 0)

    def pending(self, tasks: list[Task]) -> Iterator[Candidate]:
        """The defaults first, then round by round, so that any budget is shared out evenly."""
        depth = max((len(task.rounds) for task in tasks), default=0)
        rest = (
            c for i in range(depth) for task in tasks for row in task.rounds[i : i + 1] for c in row
        )
        for candidate in dict.fromkeys([*(task.default for task in tasks), *rest]):
            known = any(
                r.status != "pinned" and candidate.is_in(r)
                for r in self.records.of(candidate.problem)
            )
            if not known and not self._is_pruned(candidate):
                yield candidate

    def build(self, candidate: Candidate) -> tuple[Path, Kernel]:
        gpu = self.device.gpu
        kernel = candidate.backend.kernel(candidate.problem, candidate.config, gpu)
        units = [kernel.unit(gpu), harness_unit(gpu)]
        if self.remote:
            units.append(remote_unit(kernel, gpu))
        return link_library([compile_unit(unit) for unit in units]), kernel

    def run(self, tasks: list[Task], deadline: float) -> None:
        cores = len(os.sched_getaffinity(0))
        pending, ahead = self.pending(tasks), deque[tuple[Candidate, Future[tuple[Path, Kernel]]]]()
        builders, stop = ThreadPoolExecutor(cores), threading.Event()
        progress = tqdm(
            desc="measuring", total=len(list(self.pending(tasks))), leave=False, disable=None
        )

        def work(worker: Worker) -> None:
            while time.monotonic() < deadline and not stop.is_set():
                with self._lock:
                    for candidate in itertools.islice(pending, 3 * cores - len(ahead)):
                        ahead.append((candidate, builders.submit(self.build, candidate)))
                    if not ahead:
                        return
                    candidate, built = ahead.popleft()
                try:
                    library, kernel = built.result()
                    outcome = worker.measure(library, candidate.problem, kernel)
                except ToolError as error:
                    outcome = Outcome("failed", detail=str(error)[:300])
                if stop.is_set() or outcome.detail.endswith("exit status -2"):
                    return  # Ctrl-C, which also reaches the children, is not the candidate's fault
                self.record(candidate, outcome)
                self.outcomes[outcome.status] += 1
                progress.update()

        measurers = ThreadPoolExecutor(len(self.workers))
        try:
            list(measurers.map(work, self.workers))
        finally:
            stop.set()
            builders.shutdown(cancel_futures=True)
            measurers.shutdown()
            progress.close()
            for worker in self.workers:
                worker.close()

    def settle(self, task: Task, keep_default: bool = False) -> None:
        """Pins the default unless something beats it by more than noise."""
        ranked, before = self.records.ranked(task.default.problem), self.time_of(task.default)
        if before and not task.default.is_in(ranked[0]):
            if keep_default or before < NOISE * (ranked[0].microseconds or 0):
                self.record(task.default, Outcome("pinned"))

    def row(self, task: Task) -> dict[str, Any]:
        best = self.records.ranked(task.default.problem)[:1]
        every = (candidate for row in task.rounds for candidate in row)
        winner = next((c for c in every if best and c.is_in(best[0])), task.default)
        return {
            "op": winner.problem.op,
            "problem": str(winner.problem),
            "count": task.count,
            "before": self.time_of(task.default),
            "after": self.time_of(winner),
            "backend": winner.backend.name,
            "config": str(winner.config),
        }


def _whole_model(plans: list[Plan]) -> list[float]:
    """Microseconds, taking turns so that the GPU's clock favours neither."""
    models, inputs = [compile_plan(plan) for plan in plans], plans[0].signature.sample()
    rounds = [[latency(model, inputs, 0.2) * 1e6 for model in models] for _ in range(3)]
    return [min(times) for times in zip(*rounds, strict=True)]


def tune_model(
    model: Source,
    options: Options,
    budget: float,
    rpc: str | None,
    rpc_key: str | None,
    arch: str | None = None,
) -> dict[str, Any]:
    if not options.records:
        raise Int8CudaError("tuning needs a file for its records. Give --records FILE.")
    if not budget > 0:
        raise Int8CudaError("the time budget must be a positive number of seconds.")
    deadline = time.monotonic() + budget
    check_writable(options.records)
    tracker = Tracker.parse(rpc, rpc_key) if rpc or rpc_key else None
    device = (
        tracker.device() if tracker else require_device("Tune on a machine with one, or use --rpc.")
    )
    if arch and Gpu.named(arch) != device.gpu:
        raise Int8CudaError(
            f"the GPU to tune on is {device.gpu.name}, not {arch}. Leave out --arch."
        )
    if not tracker:
        check_driver(device.gpu.arch)
    plan = make_plan(model, device.gpu, dataclasses.replace(options, records=None))
    workers = [Worker(tracker) for _ in range(tracker.servers() if tracker else 1)]
    session, tasks = Session(options.records, device, workers, tracker is not None), tasks_of(plan)
    session.run(tasks, deadline)
    for task in tasks:
        session.settle(task)

    before = after = None
    if not tracker and Path(options.records).exists():
        # Kernels overlap their neighbours, so faster ones can still make a slower model.
        before, after = _whole_model([plan, make_plan(model, device.gpu, options)])
        if after > before:
            for task in tasks:
                session.settle(task, keep_default=True)
            after = before
    return {
        "device": device.name,
        "problems": [session.row(task) for task in tasks],
        "measured": dict(session.outcomes),
        "left": len(list(session.pending(tasks))),
        "before": before,
        "after": after,
    }
