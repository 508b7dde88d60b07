"""A compiled model on the Vulkan device. TVM's virtual machine runs it."""

import functools
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, BinaryIO

import tvm
from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

from ..support.errors import Int8CudaError
from ..vulkan.device import NO_DOT_NOTE, has_dot_product, require_vulkan
from .executor.loading import load_module, named
from .signature import Signature

_TIMED_LAUNCHES = 20
_ON_HOST = 1, 3  # DLPack's numbers for plain and pinned memory


class VulkanSession:
    def __init__(self, file: BinaryIO, signature: Signature, index: int) -> None:
        self.signature, self._device = signature, require_vulkan(index)
        if not has_dot_product(self._device):
            warnings.warn(f"{self._device.device_name} {NO_DOT_NOTE}", stacklevel=1)
        with named(file.fileno()) as library:
            self._module = load_module(library)
        self._machine = VirtualMachine(self._module, self._device)
        self._main, self._lock = self._machine["main"], threading.Lock()

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        tensors = self._uploaded(inputs)
        with self._lock:  # the machine has one stack
            result = self._main(*tensors)
            results = [result] if len(self.signature.outputs) == 1 else result
            outputs = {n: x.numpy() for n, x in zip(self.signature.outputs, results, strict=True)}
        return self.signature.trimmed(outputs)

    def call_into(self, inputs: dict[str, Any], buffers: dict[str, Any]) -> dict[str, Any]:
        return self.call(inputs)

    def bound(self, inputs: dict[str, Any]) -> Callable[[], object]:
        """A call on inputs that are on the device already, for timing."""
        return functools.partial(self._main, *self._uploaded(inputs))

    def wait(self) -> None:
        self._device.sync()

    def time_commands(self, inputs: dict[str, Any]) -> list[tuple[str, float]]:
        """Each kernel's name and seconds, timed by itself on the data that it gets in the model."""
        times = []

        def measure(function: Any, name: str, is_before: bool, result: Any, *arguments: Any) -> int:
            if is_before and self._module.implements_function(name, query_imports=True):
                function(*arguments)
                self.wait()
                start = time.perf_counter()
                for _ in range(_TIMED_LAUNCHES):
                    function(*arguments)
                self.wait()
                seconds = (time.perf_counter() - start) / _TIMED_LAUNCHES
                times.append((f"int8cuda_tvm_{name}", seconds))
            return VMInstrumentReturnKind.NO_OP

        machine = VirtualMachine(self._module, self._device)
        machine.set_instrument(measure)
        machine["main"](*self._uploaded(inputs))
        return times

    def _uploaded(self, inputs: dict[str, Any]) -> list[Any]:
        for name, value in inputs.items():
            if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _ON_HOST:
                raise Int8CudaError(
                    f"input {name!r} is on a GPU, and a model for Vulkan takes its inputs from "
                    "the host. Copy it there."
                )
        given = {n: x.detach() if hasattr(x, "detach") else x for n, x in inputs.items()}
        arrays = self.signature.host_arrays(given).values()
        return [tvm.runtime.tensor(array, self._device) for array in arrays]
