"""A compiled Relax model on one GPU."""

import collections
import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from ..problems.norm import index_error
from ..support.errors import Int8CudaError, overflow_error
from .failures import explained
from .signature import Signature

_CUDA = 2  # DLPack's device type


class _Turns:
    """TVM's memory pool is one for each device, so all models there take turns."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_stream = ctypes.c_void_p()


_TURNS: dict[int, _Turns] = collections.defaultdict(_Turns)


def _library_of(value: Any) -> str:
    """The package that a tensor on the GPU belongs to; "" for anything on the host."""
    on_gpu = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA
    if not on_gpu:
        return ""
    for name, tensor in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(value, getattr(sys.modules.get(name), tensor, ())):
            return name
    return "dlpack"


class RelaxSession:
    def __init__(self, library: Path, signature: Signature, device: int) -> None:
        self.signature, self.device, self._turns = signature, tvm.cuda(device), _TURNS[device]
        self._names, self._output_names = tuple(signature.inputs), tuple(signature.outputs)
        self._staging: dict[str, Any] = {}
        with explained(), self._turns.lock:
            self.module = tvm_ffi.load_module(str(library))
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
        tensors = [self._tensor(name, self._on_host(name, inputs[name])) for name in self._names]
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
        with explained(), self._turns.lock:
            return self._call_carefully(inputs)

    def _call_carefully(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self.signature.check_names(inputs)
        inputs = {name: inputs[name] for name in self._names}
        self._raise_index_fault("an input of an earlier call")
        libraries = {name: _library_of(value) for name, value in inputs.items()}
        library = next(filter(None, libraries.values()), "")
        arrays = {
            name: self._on_device(name, value, libraries[name])
            if libraries[name]
            else self._on_host(name, value)
            for name, value in inputs.items()
        }
        self.signature.sizes({name: array.shape for name, array in arrays.items()})
        with self._stream_of(library):
            if library and not all(libraries.values()):
                self.device.sync(
                    tvm_ffi.get_raw_stream(self.device)
                )  # it may still read the staging
            result = self._entry(*(self._tensor(name, arrays[name]) for name in self._names))
            if result is None:
                self._raise_index_fault("an input of an earlier call")
                raise Int8CudaError(
                    f"each input on the GPU must be on GPU {self.device.index}, contiguous and aligned "
                    "to 16 bytes. Copy it first."
                )
            if library == "dlpack":
                self.device.sync()  # there is no telling which stream will read the outputs
            outputs = self._named(result, library)
        if library in ("", "dlpack"):
            self._raise_index_fault("an input")
        return outputs

    def _raise_index_fault(self, where: str) -> None:
        table_rows, index = self.support("take_index_fault")()
        if table_rows < 0:  # kOverflow
            raise overflow_error(where)
        if table_rows:
            raise index_error(index, table_rows, where)

    def _stream_of(self, library: str) -> Any:
        if library == "torch":
            stream = sys.modules["torch"].cuda.current_stream(self.device.index).cuda_stream
        elif library == "cupy":
            stream = sys.modules["cupy"].cuda.get_current_stream(self.device.index).ptr
        else:
            return contextlib.nullcontext()
        return tvm_ffi.use_raw_stream(self.device, stream)

    def _on_host(self, name: str, value: Any) -> np.ndarray:
        return self.signature.host_array(
            name, value.detach() if hasattr(value, "detach") else value
        )

    def _on_device(self, name: str, value: Any, library: str) -> Any:
        dtype = self.signature.inputs[name].dtype
        if library == "dlpack":
            value = tvm_ffi.from_dlpack(
                value if isinstance(value, tvm_ffi.Tensor) else value.__dlpack__(stream=1)
            )
            if str(value.dtype) != dtype:
                raise Int8CudaError(
                    f"input {name!r} is {value.dtype}, but the model takes {dtype}. Convert it."
                )
            return value
        self.signature.check_dtype(name, str(value.dtype).removeprefix("torch."))
        if library == "torch":
            value = value.detach().to(getattr(sys.modules["torch"], dtype)).contiguous()
            return tvm_ffi.from_dlpack(value.clone() if value.data_ptr() % 16 else value)
        value = sys.modules["cupy"].asarray(value, dtype, order="C")
        return tvm_ffi.from_dlpack(
            (value.copy() if value.data.ptr % 16 else value).__dlpack__(stream=-1)
        )

    def _tensor(self, name: str, array: Any) -> Any:
        """A host array is copied to memory that is kept for this input."""
        if not isinstance(array, np.ndarray):
            return array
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
