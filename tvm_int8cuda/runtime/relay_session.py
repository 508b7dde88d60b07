"""A compiled Relay model on one GPU, under TVM 0.19."""

import collections
import ctypes
import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm

from ..support.errors import Int8CudaError
from . import libraries
from .context import call_driver, on_gpu
from .driver_graph import DriverGraph, is_capturing
from .failures import explained
from .pinned import POOL
from .relay_faults import Faults
from .relay_graph import Call, RelayGraph, address_of, view
from .signature import Signature

_SHORTEST_GRAPH = 3
_TIMED_LAUNCHES, _TIMED_REPLAYS = 20, 10


class _Turns:
    """TVM's functions share a pool of scratch memory, so all models on a GPU take turns."""

    def __init__(self) -> None:
        self.lock, self.last_stream = threading.RLock(), 0


_TURNS: dict[int, _Turns] = collections.defaultdict(_Turns)


class _Dlpack(libraries.Library):
    """There is no telling which stream will read the outputs, so calls wait."""

    name = "dlpack"

    def conform(self, name: str, value: Any, signature: Signature) -> Any:
        try:
            value = value if isinstance(value, tvm.nd.NDArray) else tvm.nd.from_dlpack(value)
        except tvm.TVMError as error:
            raise Int8CudaError(
                f"input {name!r} must be contiguous and aligned to 64 bytes. Copy it first."
            ) from error
        if value.dtype != (dtype := signature.inputs[name].dtype):
            raise Int8CudaError(
                f"input {name!r} is {value.dtype}, but the model takes {dtype}. Convert it."
            )
        return value

    def address(self, tensor: Any) -> int:
        return address_of(tensor)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return tvm.nd.empty(shape, dtype, tvm.cuda(self.device))

    def stream(self) -> int:
        return 0


class RelaySession:
    """Calls that touch the caller's tensors are launched one by one, and all others as CUDA graphs."""

    def __init__(self, library: Path, signature: Signature, device: int) -> None:
        self.signature, self.device, self._index = signature, tvm.cuda(device), device
        self._turns, self._tvm_stream = (
            _TURNS[device],
            tvm.get_global_func("runtime.get_cuda_stream"),
        )
        self._specs = [*signature.inputs.values(), *signature.outputs.values()]
        self._staging: dict[int, Any] = {}
        self._steps: Sequence[Call | DriverGraph] | None = None
        # A graph keeps the scratch memory of the thread that recorded it, and TVM frees that with it.
        self._recorder = ThreadPoolExecutor(1)
        with explained(), on_gpu(device):
            # Not load_module, which would follow the link to a name without ".so".
            factory = tvm.get_global_func("runtime.ModuleLoadFromFile")(str(library), "so")
            self._graph = RelayGraph(factory, len(signature.inputs), self.device)
        self._faults = Faults(library)

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with explained(), on_gpu(self._index):
            given = libraries.checked(inputs, self.signature, self._index, _Dlpack)
            shapes = (tuple(value.shape) for value, _ in given)
            self.signature.sizes(dict(zip(self.signature.inputs, shapes, strict=True)))
            library = next((each for _, each in given if each), None)
            empty = library.empty if library else functools.partial(POOL.empty, device=self._index)
            outputs = {
                n: empty(s.largest_shape, s.dtype) for n, s in self.signature.outputs.items()
            }
            with self._turns.lock:
                self._faults.check("an input of an earlier call")
                self._call(given, list(outputs.values()), library)
            return outputs

    def bound(self, inputs: dict[str, Any]) -> Callable[[], object]:
        """A call on these inputs that copies nothing to or from the GPU, for timing."""
        self.call(self.signature.host_arrays(inputs))
        addresses = [address_of(self._staged(place)) for place in range(len(self._specs))]

        def run() -> None:
            with on_gpu(self._index), self._turns.lock:
                self._run(addresses, 0)

        return run

    def time_calls(self, inputs: dict[str, Any]) -> list[tuple[str, float]]:
        """Each call's function and seconds, timed by itself on the data that it gets in the model."""
        times: dict[str, float] = {}
        with explained(), on_gpu(self._index), self._turns.lock:
            self.bound(inputs)
            for call in self._graph.calls:
                call()
                if call.name not in times:
                    times[call.name] = self._seconds(call)
        return [(call.name, times[call.name]) for call in self._graph.calls]

    def _seconds(self, call: Call) -> float:
        graph = self._recorder.submit(self._recorded, [call] * _TIMED_LAUNCHES).result()
        graph.launch(0)
        self.device.sync()
        start = time.perf_counter()
        for _ in range(_TIMED_REPLAYS):
            graph.launch(0)
        self.device.sync()
        return (time.perf_counter() - start) / (_TIMED_LAUNCHES * _TIMED_REPLAYS)

    def _call(self, given: list[Any], outputs: list[Any], library: Any) -> None:
        stream, addresses = library.stream() if library else 0, []
        for place, (value, owner) in enumerate([*given, *((each, library) for each in outputs)]):
            if not owner and place < len(given):
                call_driver("cuCtxSynchronize")  # an earlier call may still read the staging
                self._staged(place).copyfrom(value)
            addresses.append(owner.address(value) if owner else address_of(self._staged(place)))
        self._run(addresses, stream)
        if not library:
            for place, array in enumerate(outputs, len(given)):
                host = view(array.ctypes.data, array.shape, array.dtype.name, tvm.cpu())
                self._staged(place).copyto(host)
        if not library or isinstance(library, _Dlpack):
            self.device.sync()
            self._faults.check("an input")

    def _staged(self, place: int) -> Any:
        """Where a tensor of the host's is on the GPU."""
        if place not in self._staging:
            spec = self._specs[place]
            self._staging[place] = tvm.nd.empty(spec.largest_shape, spec.dtype, self.device)
        return self._staging[place]

    def _run(self, addresses: Sequence[int], stream: int) -> None:
        copies = self._graph.point_at(addresses)
        if is_capturing(stream):
            if self._steps is None:
                raise Int8CudaError(
                    "under TVM 0.19, call the model once before you capture a call."
                )
            self._launch(self._graph.calls, stream)
        else:
            if stream != self._turns.last_stream:
                call_driver("cuCtxSynchronize")
                self._turns.last_stream = stream
            if self._steps is None:
                self._steps = self._recorder.submit(self._run_first, stream).result()
            else:
                self._launch(self._steps, stream)
        for copy in copies:
            call_driver("cuMemcpyDtoDAsync_v2", *map(ctypes.c_size_t, (*copy, stream)))

    def _launch(self, steps: Sequence[Call | DriverGraph], stream: int) -> None:
        before = self._tvm_stream()
        self.device.set_raw_stream(ctypes.c_void_p(stream))
        try:
            for step in steps:
                if isinstance(step, Call):
                    step()
                else:
                    step.launch(stream)
        finally:
            self.device.set_raw_stream(before)

    def _run_first(self, stream: int) -> list[Call | DriverGraph]:
        """A plain run sets the kernels up, which a capture would not allow."""
        with on_gpu(self._index):
            self._launch(self._graph.calls, stream)
            self._faults.take_over()
        steps: list[Call | DriverGraph] = []
        for is_outer, group in itertools.groupby(self._graph.calls, lambda call: call.is_outer):
            calls = list(group)
            steps += calls if is_outer or len(calls) < _SHORTEST_GRAPH else [self._recorded(calls)]
        return steps

    def _recorded(self, calls: Sequence[Call]) -> DriverGraph:
        return DriverGraph(self._index, functools.partial(self._launch, calls))
