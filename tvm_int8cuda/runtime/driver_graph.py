"""CUDA graphs from Python, through the driver."""

import ctypes
import os
import weakref
from collections.abc import Callable

from .context import call_driver, on_gpu

_NON_BLOCKING = 1
_THREAD_LOCAL = 1  # other threads may use CUDA during the capture


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    call_driver("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)


def _destroy(executable: ctypes.c_void_p, process: int) -> None:
    if os.getpid() == process:  # CUDA does not survive a fork
        call_driver("cuGraphExecDestroy", executable)


class DriverGraph:
    def __init__(self, device: int, launch: Callable[[int], None]) -> None:
        """Records what `launch(stream)` enqueues. Nothing runs, so it must have set itself up."""
        stream, graph, self._executable = (ctypes.c_void_p() for _ in range(3))
        with on_gpu(device):
            call_driver("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
            try:
                call_driver("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)
                try:
                    launch(stream.value or 0)
                finally:
                    call_driver("cuStreamEndCapture", stream, ctypes.byref(graph))
                made = ctypes.byref(self._executable)
                call_driver("cuGraphInstantiateWithFlags", made, graph, ctypes.c_uint64(0))
                call_driver("cuGraphDestroy", graph)
            finally:
                call_driver("cuStreamDestroy_v2", stream)
        weakref.finalize(self, _destroy, self._executable, os.getpid()).atexit = False

    def launch(self, stream: int) -> None:
        call_driver("cuGraphLaunch", self._executable, ctypes.c_void_p(stream))
