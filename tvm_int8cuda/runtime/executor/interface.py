"""The Python side of interface.h."""

import _ctypes
import array
import ctypes
import itertools
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ...problems.kinds.norm import index_error
from ...support.errors import Int8CudaError, overflow_error
from ...support.tracing import log
from ..context import primary_context
from ..signature import Extents, Signature

Request: TypeAlias = "array.array[int]"  # an Int8CudaRequest
STREAM, WORKSPACE, FLAGS, REST = 3, 4, 5, 6  # places in one
NO_STREAM = -1
ANY_ON_HOST, WAIT = 1, 2  # flags
FAILED, DONE, DONE_AFTER_FAULT, FAULT, NEEDS_WORKSPACE, CAPTURED = range(-1, 5)


def fault_error(request: Request, where: str = "an input") -> Exception:
    table_rows, index = request[:2]
    return overflow_error(where) if table_rows < 0 else index_error(index, table_rows, where)


def _log_faults(take_fault: Callable[[Request], bool], request: Request) -> None:
    while take_fault(request):
        log.error("a call's outputs are not valid: %s", fault_error(request, "an input of it"))


def when_collected(owner: object, release: Callable[[], object]) -> None:
    """Not at exit, when CUDA may be gone, nor in a forked process, where it does not work."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and release()).atexit = False


class Executor(ABC):
    """A compiled file on one GPU. Those of earlier formats are in stored/."""

    handle, workspace_bytes = 0, 0
    captured_tensors: tuple[Any, ...] = ()  # that callers' graphs use, and nothing else keeps

    def request(
        self, stream: int, sizes: list[int], addresses: list[int], host_bytes: Sequence[int] = ()
    ) -> Request:
        head = 0, 0, self.handle, stream, 0, ANY_ON_HOST if host_bytes else 0
        return array.array("q", [*head, *sizes, *addresses, *host_bytes])

    @abstractmethod
    def sizes(self, *shapes: Sequence[int]) -> tuple[list[int], list[Extents]]:
        """For the shapes of the inputs: the symbols' values, and the shapes of the outputs."""

    @abstractmethod
    def run(self, request: Request) -> int:
        """Gives the outcome, and raises RuntimeError for a failure."""

    @abstractmethod
    def take_fault(self, request: Request) -> bool: ...

    @abstractmethod
    def is_in_a_graph(self) -> bool:
        """Whether a CUDA graph that captured a call may still be replayed."""

    def log_faults(self) -> None:
        """Of calls that did not wait."""
        _log_faults(self.take_fault, self.request(0, [], []))

    def profile(self, request: Request) -> list[tuple[str, float]]:
        """Each command's name and seconds."""
        raise Int8CudaError(
            "a file from release 0.1 cannot time its kernels. Compile it again, or leave out --profile."
        )


class NativeExecutor(Executor):
    def __init__(
        self, library: Path, signature: Signature, weights: list[int], device: int, workspaces: int
    ) -> None:
        """`weights` are addresses on the host, in the order of the file's model."""
        loaded = ctypes.CDLL(str(library), os.RTLD_LAZY)
        self._run, self._take_fault, self._profile, self._error, start, close, workspace_bytes = (
            loaded[f"int8cuda_executor_{name}"]
            for name in (
                "run",
                "take_fault",
                "profile",
                "error",
                "open",
                "close",
                "workspace_bytes",
            )
        )
        self._is_in_a_graph = loaded.int8cuda_executor_is_in_a_graph
        self._sizes = loaded.int8cuda_executor_sizes
        self._sizes.argtypes = [ctypes.c_void_p] * 3
        ranks = (len(spec.shape) for spec in signature.outputs.values())
        self._ends = list(itertools.accumulate(ranks, initial=len(signature.symbols)))
        take_fault = self._take_fault
        self._run.argtypes = take_fault.argtypes = self._is_in_a_graph.argtypes = [ctypes.c_void_p]
        self._error.restype, workspace_bytes.restype = ctypes.c_char_p, ctypes.c_int64
        self.module: Any = None  # of TVM's, if the commands need it to stay loaded
        handle = ctypes.c_void_p()

        def release() -> None:
            if handle:
                last = array.array("q", [0, 0, handle.value or 0, 0, 0, WAIT])
                _log_faults(lambda request: take_fault(request.buffer_info()[0]), last)
                close(handle)
            _ctypes.dlclose(loaded._handle)

        when_collected(self, release)
        context = ctypes.c_void_p(int(primary_context(device)))
        addresses = (ctypes.c_void_p * len(weights))(*weights)
        if start(context, device, workspaces, addresses, ctypes.byref(handle)):
            raise self._failure()
        self.handle, self.workspace_bytes = handle.value or 0, workspace_bytes(handle)

    def sizes(self, *shapes: Sequence[int]) -> tuple[list[int], list[Extents]]:
        given = array.array("q", [n for shape in shapes for n in (len(shape), *shape)])
        found = array.array("q", bytes(8 * self._ends[-1]))
        if self._sizes(self.handle, given.buffer_info()[0], found.buffer_info()[0]):
            raise Int8CudaError(str(self._failure()))
        outputs = [tuple(found[start:end]) for start, end in itertools.pairwise(self._ends)]
        return found[: self._ends[0]].tolist(), outputs

    def run(self, request: Request) -> int:
        if (outcome := self._run(request.buffer_info()[0])) == FAILED:
            raise self._failure()
        return outcome

    def take_fault(self, request: Request) -> bool:
        return self._take_fault(request.buffer_info()[0]) != DONE

    def is_in_a_graph(self) -> bool:
        return bool(self._is_in_a_graph(self.handle))

    def profile(self, request: Request) -> list[tuple[str, float]]:
        times: list[tuple[str, float]] = []
        report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_double)(
            lambda name, seconds: times.append((name.decode(), seconds))
        )
        if self._profile(ctypes.c_void_p(request.buffer_info()[0]), report):
            raise self._failure()
        return times

    def _failure(self) -> RuntimeError:
        return RuntimeError(self._error().decode(errors="replace"))
