"""Joins requests that wait at the same time into one call of the model."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ...text.pipeline import Results

Run = Callable[[list[Any]], Results]
_CALLS_AT_ONCE = 3  # so that one tokenizes while another is on the GPU
_TEXTS_IN_A_CALL = 512


class QueueFullError(Exception):
    pass


@dataclass
class _Job:
    run: Run
    items: list[Any]
    answer: "asyncio.Future[Results]"


def _results_of(jobs: list[_Job]) -> list[Results | Exception]:
    try:
        whole = jobs[0].run([item for job in jobs for item in job.items])
    except Exception as error:
        # Each runs again alone, so that a fault harms only the request that has it.
        return [error] if len(jobs) == 1 else [_results_of([job])[0] for job in jobs]
    parts, start = list[Results | Exception](), 0
    for job in jobs:
        rows = slice(start, start := start + len(job.items))
        parts.append(Results(whole.values[rows], whole.tokens[rows], whole.cut[rows]))
    return parts


class Batcher:
    """Has no timer: a request waits only while the model is busy. Use it from one event loop."""

    def __init__(self, most_texts: int, most_bytes: int, on_call: Callable[[int], object]) -> None:
        self._most_texts, self._most_bytes, self._on_call = most_texts, most_bytes, on_call
        self._pool = ThreadPoolExecutor(_CALLS_AT_ONCE, "tvm-int8cuda-server")
        self._queue: deque[_Job] = deque()
        self._calls = self._bytes = 0
        self.texts = 0  # accepted, and not yet answered

    async def submit(self, run: Run, items: list[Any], size: int) -> Results:
        """Only requests with the same `run` share a call. `size` is in bytes."""
        if self.texts + len(items) > self._most_texts or self._bytes + size > self._most_bytes:
            raise QueueFullError
        job = _Job(run, items, asyncio.get_running_loop().create_future())
        self.texts, self._bytes = self.texts + len(items), self._bytes + size
        self._queue.append(job)
        self._start_calls()
        try:
            return await job.answer
        finally:
            self.texts, self._bytes = self.texts - len(items), self._bytes - size

    def _next_jobs(self) -> list[_Job]:
        """The oldest, and as many others as can join it. Those whose client left are dropped."""
        jobs, rest, count = list[_Job](), deque[_Job](), 0
        for job in (job for job in self._queue if not job.answer.done()):
            if jobs and (job.run is not jobs[0].run or count + len(job.items) > _TEXTS_IN_A_CALL):
                rest.append(job)
            else:
                jobs.append(job)
                count += len(job.items)
        self._queue = rest
        return jobs

    def _start_calls(self) -> None:
        while self._calls < _CALLS_AT_ONCE and (jobs := self._next_jobs()):
            self._calls += 1
            self._on_call(sum(len(job.items) for job in jobs))
            call = asyncio.get_running_loop().run_in_executor(self._pool, _results_of, jobs)
            call.add_done_callback(functools.partial(self._answer, jobs))

    def _answer(self, jobs: list[_Job], call: "asyncio.Future[list[Results | Exception]]") -> None:
        self._calls -= 1
        self._start_calls()
        for job, result in zip(jobs, call.result(), strict=True):
            if job.answer.done():
                continue
            if isinstance(result, Exception):
                job.answer.set_exception(result)
            else:
                job.answer.set_result(result)
