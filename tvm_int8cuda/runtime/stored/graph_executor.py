"""Relay files with no executor of ours. One CUDA graph replays TVM's graph executor."""

import _ctypes
import contextlib
import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
from cuda.bindings.driver import CUstream_flags, CUstreamCaptureMode

from ...support.errors import Int8CudaError
from ...support.gpu import call_driver
from ..context import on_gpu
from ..executor.interface import Request, when_collected
from ..signature import Signature
from .copying import CopyingExecutor


class GraphExecutor(CopyingExecutor):
    def __init__(self, factory: Any, library: Path, signature: Signature, device: int) -> None:
        super().__init__(signature, device)
        self._gpu, self._graph, self._faults = tvm.cuda(device), None, list[Any]()
        self._module = module = factory["default"](self._gpu)
        self.inputs = [module["get_input"](f"input{i}") for i in range(len(signature.inputs))]
        self._outputs = [module["get_output"](i) for i in range(len(signature.outputs))]
        # A graph uses the scratch memory of the thread that captured it, which ends with that thread.
        self._capturer = ThreadPoolExecutor(1)
        # The head of a linked list of the kernels' libraries, if the file keeps one.
        loaded, self._libraries = ctypes.CDLL(str(library), os.RTLD_LAZY), ctypes.c_void_p()
        with contextlib.suppress(ValueError):
            self._libraries = ctypes.c_void_p.in_dll(loaded, "int8cuda_libraries")
        _ctypes.dlclose(loaded._handle)

    def launch(self, shapes: list[tuple[int, ...]], stream: int, capturing: bool) -> list[Any]:
        if capturing and self._graph is None:
            raise Int8CudaError("call this model once before you capture a call.")
        if capturing:
            self._run(stream)
        elif self._graph is None:
            self._graph = self._capturer.submit(self._run_and_capture, stream).result()
            when_collected(self, functools.partial(call_driver, "cuGraphExecDestroy", self._graph))
        else:
            call_driver("cuGraphLaunch", self._graph, stream)
        return self._outputs

    def take_fault(self, request: Request) -> bool:
        found = [tuple(fault) for fault in self._faults if fault[0]]
        if found:
            request[0], request[1] = max(found)
            for fault in self._faults:
                fault[0] = 0
        return bool(found)

    def _run(self, stream: int) -> None:
        before = tvm.get_global_func("runtime.get_cuda_stream")()
        self._gpu.set_raw_stream(ctypes.c_void_p(stream))
        try:
            self._module["run"]()
        finally:
            self._gpu.set_raw_stream(before)

    def _run_and_capture(self, stream: int) -> Any:
        with on_gpu(self.device), contextlib.ExitStack() as cleanup:
            self._run(stream)  # this opens the kernels' libraries, which a capture would not allow
            link = self._libraries.value
            while link:
                handle, link = (ctypes.c_void_p * 2).from_address(link)
                take_over = ctypes.CDLL("", handle=handle).take_over_faults
                take_over.restype = ctypes.POINTER(ctypes.c_int64 * 2)
                self._faults.append(take_over().contents)
            side = call_driver("cuStreamCreate", int(CUstream_flags.CU_STREAM_NON_BLOCKING))
            cleanup.callback(call_driver, "cuStreamDestroy", side)
            mode = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            call_driver("cuStreamBeginCapture", side, mode)
            try:
                self._run(int(side))
            finally:
                graph = call_driver("cuStreamEndCapture", side)
            cleanup.callback(call_driver, "cuGraphDestroy", graph)
            return call_driver("cuGraphInstantiate", graph, 0)
