"""A compiled model on one GPU: from a caller's tensors to the executor's requests."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import watcher
from .context import on_gpu
from .executor import interface
from .executor.interface import Executor, Request, fault_error
from .failures import explained, explanation
from .signature import Signature
from .tensors import libraries
from .tensors.dlpack import Dlpack, address_of
from .tensors.libraries import Cupy, Library, Torch
from .tensors.pinned import POOL


class Session:
    def __init__(self, executor: Executor, signature: Signature, device: int) -> None:
        self.signature, self._executor, self._index = signature, executor, device
        self._names, self._layout = (
            tuple(signature.inputs),
            functools.lru_cache(256)(executor.sizes),
        )
        self._outputs = [(name, spec.dtype) for name, spec in signature.outputs.items()]
        self._torch: Torch | None = None
        self._torch_types: list[Any] = []

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            outputs = self._call_with_torch(inputs) or self._call_with_any(inputs)
            return self.signature.trimmed(outputs)
        except (RuntimeError, MemoryError) as error:
            raise explanation(error) from error

    def call_into(self, inputs: dict[str, Any], buffers: dict[str, Any]) -> dict[str, Any]:
        """Writes outputs straight into those of `buffers` that suit: NumPy's, or TVM's on the GPU."""
        with explained():
            return self.signature.trimmed(self._call_with_any(inputs, buffers))

    def bound(self, inputs: dict[str, Any]) -> Callable[[], object]:
        """A call on these inputs that copies nothing to or from the GPU, for timing."""
        return functools.partial(self._submit, *self._request_on_gpu(inputs))

    def time_commands(self, inputs: dict[str, Any]) -> list[tuple[str, float]]:
        """Each command's name and seconds, timed by itself on the data that it gets in the model."""
        request, _, _tensors = self._request_on_gpu(inputs)
        with explained():
            return self._executor.profile(request)

    def wait(self) -> None:
        """For the calls of `bound`."""
        Dlpack(self._index).wait()

    def _request_on_gpu(self, inputs: dict[str, Any]) -> tuple[Request, Library, list[Any]]:
        """A request, with the library and the tensors that it points into."""
        given, library = self.signature.host_arrays(inputs), Dlpack(self._index)
        sizes, _ = self._layout(*(each.shape for each in given.values()))
        with explained(), on_gpu(self._index):
            arrays = [*given.values(), *self._call_with_any(given).values()]
            tensors = [library.empty(x.shape, x.dtype.name).copyfrom(x) for x in arrays]
        return self._executor.request(0, sizes, [*map(address_of, tensors)]), library, tensors

    def _call_with_torch(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """The fast path, for PyTorch tensors that need no copy. None for any other input."""
        if (torch := self._torch) is None or len(inputs) != len(self._names):
            return None
        addresses, shapes, tensor = [], [], torch.module.Tensor
        for name, dtype in self._torch_types:
            value = inputs.get(name)
            if not (
                isinstance(value, tensor)
                and value.dtype is dtype
                and value.get_device() == self._index
                and value.is_contiguous()
                and (address := value.data_ptr()) % 16 == 0
            ):
                return None
            addresses.append(address)
            shapes.append(value.shape)
        sizes, output_shapes = self._layout(*shapes)
        outputs = {}
        for (name, dtype), shape in zip(self._outputs, output_shapes, strict=True):
            outputs[name] = output = torch.empty(shape, dtype)
            addresses.append(output.data_ptr())
        self._submit(self._executor.request(torch.stream(), sizes, addresses), torch)
        return outputs

    def _call_with_any(
        self, inputs: dict[str, Any], buffers: Mapping[str, Any] = {}
    ) -> dict[str, Any]:
        given = libraries.checked(inputs, self.signature, self._index, Dlpack)
        sizes, shapes = self._layout(*(tuple(value.shape) for value, _ in given))
        library = next((each for _, each in given if each), None)
        if isinstance(library, Torch) and self._torch is None:
            specs = self.signature.inputs.items()
            self._torch_types = [(n, getattr(sys.modules["torch"], s.dtype)) for n, s in specs]
            self._torch = library
        empty = library.empty if library else functools.partial(POOL.empty, device=self._index)
        outputs = {}
        for (name, dtype), shape in zip(self._outputs, shapes, strict=True):
            if self._suits(buffer := buffers.get(name), shape, dtype):
                given.append(
                    (buffer, None if isinstance(buffer, np.ndarray) else Dlpack(self._index))
                )
            else:
                given.append((empty(shape, dtype), library))
            outputs[name] = given[-1][0]
        library = next((each for _, each in given if each), None)
        addresses = [each.address(x) if each else x.ctypes.data for x, each in given]
        host_bytes = [0 if each else x.nbytes for x, each in given]
        stream = library.stream() if library else interface.NO_STREAM
        request = self._executor.request(
            stream, sizes, addresses, host_bytes if any(host_bytes) else ()
        )
        if isinstance(library, Dlpack):
            request[interface.FLAGS] |= interface.WAIT
        elif library:
            watcher.watch(self._executor)
        self._submit(request, library)
        return outputs

    def _suits(self, buffer: Any, shape: tuple[int, ...], dtype: str) -> bool:
        if buffer is None or (tuple(buffer.shape), str(buffer.dtype)) != (shape, dtype):
            return False
        on_host = isinstance(buffer, np.ndarray)
        return on_host or (buffer.device.index == self._index and buffer.data_ptr() % 16 == 0)

    def _submit(self, request: Request, library: Library | None, keep: object = None) -> None:
        """`keep` is what the request's addresses point into."""
        if (outcome := self._executor.run(request)) == interface.DONE:
            return
        if outcome == interface.NEEDS_WORKSPACE and library:
            # PyTorch keeps what is allocated during a capture for as long as the graph lives.
            workspace = library.empty((self._executor.workspace_bytes or 1,), "uint8")
            if isinstance(library, Cupy):
                self._executor.captured_tensors += (workspace,)
            request[interface.WORKSPACE] = library.address(workspace)
            try:
                self._submit(request, None)
            finally:  # the graph refers to the executor even if the call fails
                watcher.watch(self._executor, captured=True)
        elif outcome == interface.CAPTURED:
            watcher.watch(self._executor, captured=True)
        elif outcome == interface.DONE_AFTER_FAULT:
            self._executor.log_faults()
        else:
            raise fault_error(request)
