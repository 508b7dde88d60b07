"""A compiled Relax model on one GPU, run by the file's own program: see runner.cuh."""

import array
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

from ..problems.norm import index_error
from ..support.errors import overflow_error
from . import libraries
from .context import on_gpu, primary_context
from .dlpack import Dlpack
from .failures import explained, explanation
from .layout import Layouts
from .libraries import Cupy, Library, Torch
from .pinned import POOL
from .signature import Signature

_NO_STREAM = -1
_WORKSPACE = 4  # its place in a Request
_FAULT_IN_EARLIER_CALL, _FAULT_IN_THIS_CALL, _NEEDS_WORKSPACE = 1, 2, 3


def _close(close: Callable[[int], None], runner: int, process: int) -> None:
    if os.getpid() == process:  # CUDA does not survive a fork
        close(runner)


def _fault(request: "array.array[int]", where: str) -> Exception:
    table_rows, index = request[:2]
    return overflow_error(where) if table_rows < 0 else index_error(index, table_rows, where)


class ProgramSession:
    def __init__(self, module: Any, signature: Signature, device: int, workspaces: int) -> None:
        self.signature, self.device, self._index = signature, tvm.cuda(device), device
        self._names, self._layout = tuple(signature.inputs), Layouts(signature).of
        self._outputs = [(name, spec.dtype) for name, spec in signature.outputs.items()]
        self._torch: Torch | None = None
        self._torch_types: list[Any] = []
        self._captured: list[Any] = []
        # These keep the library loaded, but not the module with its host copy of the weights.
        start, close, self._run, self._take_fault, self._workspace_bytes = (
            module.get_function(f"int8cuda_{name}", query_imports=True)
            for name in ("open", "close", "call", "take_fault", "workspace_bytes")
        )
        weights = VirtualMachine(module, tvm.cpu())["int8cuda_weights"]()
        context = primary_context(device).value
        self._runner = start(context, device, workspaces, signature.narrows, *weights)
        weakref.finalize(self, _close, close, self._runner, os.getpid()).atexit = False

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._call_with_torch(inputs) or self._call_carefully(inputs)
        except (RuntimeError, MemoryError) as error:
            raise explanation(error) from error

    def call_into(self, inputs: dict[str, Any], buffers: dict[str, Any]) -> dict[str, Any]:
        """Writes outputs straight into those of `buffers` that suit: NumPy's, or TVM's on the GPU."""
        with explained():
            return self._call_carefully(inputs, buffers)

    def bound(self, inputs: dict[str, Any]) -> Callable[[], object]:
        """A call on these inputs that copies nothing to or from the GPU, for timing."""
        outputs = self.call(inputs)
        arrays = [*self.signature.host_arrays(inputs).values()]
        sizes, _ = self._layout(*(each.shape for each in arrays))
        with explained(), on_gpu(self._index):
            tensors = [tvm.runtime.tensor(x, self.device) for x in (*arrays, *outputs.values())]
        request = self._request(0, sizes, [each.data_ptr() for each in tensors])
        return functools.partial(self._submit, request, keep=tensors)

    def _call_with_torch(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """The common case, where each microsecond shows. None if an input needs a closer look."""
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
        self._submit(self._request(torch.stream(), sizes, addresses), torch)
        return outputs

    def _call_carefully(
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
        stream = library.stream() if library else _NO_STREAM
        request = self._request(stream, sizes, addresses, host_bytes if any(host_bytes) else None)
        self._submit(request, library)
        if isinstance(library, Dlpack):
            library.wait()
            if self._take_fault(request.buffer_info()[0]):
                raise _fault(request, "an input")
        return outputs

    def _suits(self, buffer: Any, shape: tuple[int, ...], dtype: str) -> bool:
        if buffer is None or (tuple(buffer.shape), str(buffer.dtype)) != (shape, dtype):
            return False
        on_host = isinstance(buffer, np.ndarray)
        return on_host or (buffer.device.index == self._index and buffer.data_ptr() % 16 == 0)

    def _request(
        self, stream: int, sizes: list[int], addresses: list[int], host_bytes: Any = None
    ) -> "array.array[int]":
        head = 0, 0, self._runner, stream, 0, bool(host_bytes)
        return array.array("q", [*head, *sizes, *addresses, *(host_bytes or ())])

    def _submit(
        self, request: "array.array[int]", library: Library | None = None, keep: object = None
    ) -> None:
        """`keep` is what the request's addresses point into."""
        outcome = self._run(request.buffer_info()[0])
        if outcome == _NEEDS_WORKSPACE and library:
            # PyTorch keeps what is allocated during a capture for as long as the graph lives.
            workspace = library.empty((self._workspace_bytes() or 1,), "uint8")
            self._captured += [workspace] * isinstance(library, Cupy)
            request[_WORKSPACE] = library.address(workspace)
            self._submit(request)
        elif outcome:
            earlier = outcome == _FAULT_IN_EARLIER_CALL
            raise _fault(request, "an input of an earlier call" if earlier else "an input")
