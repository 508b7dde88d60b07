"""Candidates are checked and timed in a subprocess, which may crash or hang without harm."""

import contextlib
import dataclasses
import functools
import os
import pickle
import select
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..backends import harness
from ..backends.base import Kernel
from ..problems import Arrays, Problem
from ..problems.agreement import disagreement
from ..support.errors import Int8CudaError
from . import remote
from .remote import Tracker

# These are not the candidate's fault, so they are not recorded.
_MACHINE_FAULTS = {
    "out of memory": "the GPU has no memory left. Free some.",
    "driver version is insufficient": "the NVIDIA driver is too old. Update it to 580 or later.",
    "busy or unavailable": "another process has the GPU to itself. Wait for it to end.",
}


@dataclass(frozen=True)
class Outcome:
    status: str
    microseconds: float | None = None
    detail: str = ""


class Worker:
    """It serves candidate after candidate, and starts afresh after any that goes wrong."""

    def __init__(self, tracker: Tracker | None = None, timeout: float = 60) -> None:
        self._tracker, self._timeout = tracker, timeout
        self._process: Any = None

    def measure(self, library: Path, problem: Problem, kernel: Kernel) -> Outcome:
        if self._process is None:
            path = os.pathsep.join(
                [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
            )
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path.rstrip(os.pathsep)},
            )
        try:
            # Starting up and computing the reference are not the candidate's time.
            self._ask(("prepare", problem), None)
            without_source = dataclasses.replace(kernel, generated="")
            job = library, problem, without_source, self._tracker, self._timeout
            outcome = self._ask(("measure", *job), self._timeout)
        except TimeoutError:
            outcome = Outcome("hung", detail=f"no answer in {self._timeout:g} s")
        except (EOFError, OSError):
            outcome = Outcome("crashed", detail=f"exit status {self._process.wait()}")
        if outcome.status != "ok":
            self.close()
        if outcome.status == "unreachable":
            raise Int8CudaError(f"{outcome.detail} Then run again; what was measured is kept.")
        return outcome

    def _ask(self, message: tuple[Any, ...], seconds: float | None) -> Any:
        self._process.stdin.write(pickle.dumps(message))
        self._process.stdin.flush()
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            raise TimeoutError
        return pickle.load(self._process.stdout)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


@functools.lru_cache(maxsize=128)
def _case(problem: Problem) -> tuple[Arrays, Arrays]:
    operands = problem.sample(np.random.default_rng(0))
    return operands, problem.evaluate(operands)


def _measure(
    library: Path, problem: Problem, kernel: Kernel, tracker: Tracker | None, timeout: float
) -> Outcome:
    operands, expected = _case(problem)
    try:
        session = tracker and tracker.session(timeout + 1)
    except (Int8CudaError, RuntimeError) as error:
        return Outcome("unreachable", detail=f"the RPC tracker gave no session: {error}")
    try:
        if session:
            got, seconds = remote.run(session, library, problem, kernel, operands)
        else:
            got, seconds = harness.run(library, problem, kernel, operands, timed=True)
    except (Int8CudaError, RuntimeError) as error:
        detail = (str(error).strip().splitlines() or [""])[-1][:300]
        for words, cause in _MACHINE_FAULTS.items():
            if words in str(error):
                return Outcome("unreachable", detail=cause)
        return Outcome("failed", detail=detail)
    fault = disagreement(problem, got, expected)
    return Outcome("wrong", detail=fault) if fault else Outcome("ok", round(seconds * 1e6, 3))


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a library which prints does not garble them
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            verb, *arguments = pickle.load(sys.stdin.buffer)
            answer = _measure(*arguments) if verb == "measure" else bool(_case(*arguments))
            answers.write(pickle.dumps(answer))
            answers.flush()
