"""A compiled Relax model in TVM's VM: for files that carry no program, and for profiling."""

import collections
import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from ..problems.norm import index_error
from ..support.errors import Int8CudaError, overflow_error
from . import libraries
from .context import on_gpu
from .dlpack import Dlpack
from .failures import explained
from .signature import Signature


class _Turns:
    """TVM's memory pool is one for each device, so all models there take turns."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_stream = ctypes.c_void_p()


_TURNS: dict[int, _Turns] = collections.defaultdict(_Turns)
_LOADED: list[Any] = []  # what a library made may outlive its model, so it is never unloaded


class RelaxSession:
    def __init__(self, module: Any, signature: Signature, device: int) -> None:
        self.signature, self.device, self._turns = signature, tvm.cuda(device), _TURNS[device]
        self._names, self._output_names = tuple(signature.inputs), tuple(signature.outputs)
        self._staging: dict[str, Any] = {}
        with explained(), self._turns.lock:
            self.module = module
            _LOADED.append(self.support("make_entry"))
            self._machine = VirtualMachine(self.module, self.device)
            if signature.narrows:
                self.support("watch_overflow")(device)
            self._entry = self.support("make_entry")(
                self._machine["main"],
                device,
                [tvm_ffi.Shape(spec.largest_shape) for spec in signature.inputs.values()],
                ctypes.addressof(self._turns.last_stream),
            )

    def support(self, name: str) -> Any:
        """A function of vm_support.cuh."""
        return self.module.get_function(f"int8cuda_{name}", query_imports=True)

    def bound(self, inputs: dict[str, Any], function: Any = None) -> Callable[[], Any]:
        """A call on these inputs that copies nothing to or from the GPU, for timing."""
        self.call(inputs)
        tensors = [self._tensor(*each) for each in self.signature.host_arrays(inputs).items()]
        return functools.partial(function or self._entry, *tensors)

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # The common case costs one call into C++: tvm-ffi passes PyTorch's tensors and stream.
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        values = [inputs.get(name) for name in self._names]
        if len(inputs) == len(values) and set(map(type, values)) == {tensor}:
            try:
                with self._turns.lock:
                    result = self._entry(*values)
                if result is not None:
                    return self._named(result, "torch")
            except (RuntimeError, ValueError, TypeError, BufferError):
                pass  # the careful way says what is wrong, or puts it right
        with explained(), self._turns.lock, on_gpu(self.device.index):
            return self._call_carefully(inputs)

    def _call_carefully(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self._raise_index_fault("an input of an earlier call")
        given = libraries.checked(inputs, self.signature, self.device.index, Dlpack)
        library = next((each for _, each in given if each), None)
        arrays = {name: value for name, (value, _) in zip(self._names, given, strict=True)}
        self.signature.sizes({name: value.shape for name, value in arrays.items()})
        stream = library.stream() if library else 0
        with tvm_ffi.use_raw_stream(self.device, stream):
            if library and not all(each for _, each in given):
                self.device.sync(stream)  # it may still read the staging
            result = self._entry(*(self._tensor(name, value) for name, value in arrays.items()))
            if result is None:
                self._raise_index_fault("an input of an earlier call")
                raise Int8CudaError("an input on the GPU has an offset. Copy it first.")
            if isinstance(library, Dlpack):
                library.wait()
            outputs = self._named(result, library.name if library else "")
        if library is None or isinstance(library, Dlpack):
            self._raise_index_fault("an input")
        return outputs

    def _raise_index_fault(self, where: str) -> None:
        table_rows, index = self.support("take_index_fault")()
        if table_rows < 0:  # kOverflow
            raise overflow_error(where)
        if table_rows:
            raise index_error(index, table_rows, where)

    def _tensor(self, name: str, array: Any) -> Any:
        """A host array is copied to memory that is kept for this input."""
        if isinstance(array, tvm_ffi.Tensor):
            return array
        if not isinstance(array, np.ndarray):
            return tvm_ffi.from_dlpack(array.__dlpack__(stream=-1))
        if name not in self._staging:
            spec = self.signature.inputs[name]
            self._staging[name] = tvm.runtime.empty(spec.largest_shape, spec.dtype, self.device)
        return self._staging[name]._create_view(array.shape).copyfrom(array)

    def _named(self, result: Any, library: str) -> dict[str, Any]:
        tensors = [result] if len(self._output_names) == 1 else list(result)
        for i, tensor in enumerate(tensors):
            if not library:
                tensors[i] = tensor.numpy()
            elif library != "dlpack" and isinstance(tensor, tvm_ffi.Tensor):
                tensors[i] = sys.modules[library].from_dlpack(tensor)
        return dict(zip(self._output_names, tensors, strict=True))
