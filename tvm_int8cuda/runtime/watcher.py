"""A thread that logs the faults of calls that did not wait, and keeps captured models loaded."""

import atexit
import threading
import time
import weakref

from .executor.interface import Executor

_SECONDS = 0.05
_lock = threading.Lock()
_watched: weakref.WeakSet[Executor] = weakref.WeakSet()
_captured: set[Executor] = set()  # a caller's CUDA graph uses their code and memory
_thread: threading.Thread | None = None


def watch(executor: Executor, captured: bool = False) -> None:
    global _thread
    with _lock:
        _watched.add(executor)
        if captured:
            _captured.add(executor)
        if _thread is None:
            _thread = threading.Thread(target=_run, name="tvm-int8cuda faults", daemon=True)
            _thread.start()


@atexit.register
def _look() -> None:
    with _lock:
        executors = list(_watched)
        _captured.difference_update([each for each in _captured if not each.is_in_a_graph()])
    for executor in executors:
        executor.log_faults()


def _run() -> None:
    global _thread
    while True:
        time.sleep(_SECONDS)
        _look()
        with _lock:
            if not _watched:
                _thread = None
                return
