"""Doing work in a new process, for a caller that must not start CUDA because it may still fork."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from .errors import Int8CudaError

T = TypeVar("T")


def in_child(work: Callable[[], T]) -> T:
    """`work` and its result are pickled. An Int8CudaError is raised here."""
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as child; child._serve()"],
        input=pickle.dumps(work),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if done.returncode:
        raise Int8CudaError(f"a helper process ended with {done.returncode}. See its output above.")
    if isinstance(result := pickle.loads(done.stdout), Int8CudaError):
        raise result
    return result


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # whatever the work prints must not get into the answer
        try:
            result = pickle.load(sys.stdin.buffer)()
        except Int8CudaError as error:
            result = error
        pickle.dump(result, answer)
