"""Runs jobs side by side in forked processes, and holds all the others still while one is timed."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

Result = dict[str, Any]
_LONGEST_TURN = 30  # seconds


@dataclass(frozen=True)
class Turn:
    """Inside `with turn:`, no other job runs."""

    pipe: Connection

    def __enter__(self) -> None:
        self.pipe.send("turn")
        self.pipe.recv()

    def __exit__(self, *error: object) -> None:
        self.pipe.send("over")


@dataclass(frozen=True)
class Job:
    run: Callable[[Turn], Result]
    after: str | None = None  # the job that must succeed first


def _work(job: Job, pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that signals reach its compilers too
    began = time.monotonic()
    try:
        result = job.run(Turn(pipe))
    except Exception as error:  # one model's failure must not cost the others' results
        result = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
    pipe.send(result | {"seconds": round(time.monotonic() - began, 1)})


@dataclass(frozen=True)
class _Worker:
    key: str
    process: Any
    pipe: Connection

    @staticmethod
    def start(key: str, job: Job) -> "_Worker":
        ours, theirs = multiprocessing.Pipe()
        process: Any = multiprocessing.get_context("fork").Process(target=_work, args=(job, theirs))
        process.start()
        os.setpgid(process.pid, process.pid)  # the child does this too, as either may run first
        theirs.close()
        return _Worker(key, process, ours)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return {"error": f"its process died with status {self.process.exitcode}"}


def _give_turn(worker: _Worker, others: list[_Worker], seconds: float) -> Any:
    for other in others:
        other.signal(signal.SIGSTOP)
    with contextlib.suppress(ConnectionError):
        worker.pipe.send("go")
    answer = worker.receive() if worker.pipe.poll(seconds) else {"error": "timing it took too long"}
    for other in others:
        other.signal(signal.SIGCONT)
    return answer


def run_jobs(jobs: dict[str, Job], processes: int, seconds: float) -> Iterator[tuple[str, Result]]:
    """Each job's result as it comes: with an "error" if it failed, or is unfinished by then."""
    deadline, waiting = time.monotonic() + seconds, dict(jobs)
    workers: dict[Any, _Worker] = {}
    results: dict[str | None, Result] = {None: {}}
    earlier_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        while (waiting or workers) and time.monotonic() < deadline:
            for key, job in list(waiting.items()):
                if job.after in results and "error" in results[job.after]:
                    results[key] = results[waiting.pop(key).after]
                    yield key, results[key]
                elif job.after in results and len(workers) < processes:
                    worker = _Worker.start(key, waiting.pop(key))
                    workers[worker.pipe] = worker
            for pipe in wait(list(workers), deadline - time.monotonic()) if workers else ():
                worker = workers[pipe]
                if (message := worker.receive()) == "turn":
                    others = [other for other in workers.values() if other is not worker]
                    left = max(deadline - time.monotonic(), 1)
                    message = _give_turn(worker, others, min(_LONGEST_TURN, left))
                if message != "over":
                    workers.pop(pipe).signal(signal.SIGKILL)
                    results[worker.key] = message
                    yield worker.key, message
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
        for worker in workers.values():
            worker.signal(signal.SIGKILL)
    yield from (
        (key, {"error": "unfinished at the deadline"}) for key in jobs if key not in results
    )
