"""onnxruntime's `IOBinding`: inputs and outputs that stay where the caller has them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..runtime.context import on_gpu
from ..support.errors import Int8CudaError, unknown_name
from ..support.gpu import call_driver, require_device
from .values import Value


def _gpu(device_type: str, device_id: int | None) -> int | None:
    if device_type == "cpu":
        return None
    if device_type not in ("cuda", "gpu"):
        raise Int8CudaError(f"the device type is {device_type!r}. Give 'cuda' or 'cpu'.")
    require_device("Bind to 'cpu'.", device_id or 0)
    return device_id or 0


class IOBinding:
    def __init__(self, output_names: Collection[str]) -> None:
        self._output_names = output_names
        self._inputs: dict[str, Value] = {}
        self._targets: dict[str, Value | int | None] = {}  # memory, or only where it should be
        self._results: list[Value] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[name] = Value.of(np.asarray(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = Value.at(buffer_ptr, shape, element_type, _gpu(device_type, device_id))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = Value.of(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        gpu = _gpu(device_type, device_id)
        if buffer_ptr is None:
            return self._bind(name, gpu)
        if element_type is None or shape is None:
            raise Int8CudaError("a buffer_ptr needs an element_type and a shape. Give both.")
        self._bind(name, Value.at(buffer_ptr, shape, element_type, gpu))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind(name, Value.of(ortvalue))

    def synchronize_inputs(self) -> None:
        """Waits for whatever stream is writing them."""
        for gpu in {value.gpu for value in self._inputs.values() if value.gpu is not None}:
            with on_gpu(gpu):
                call_driver("cuCtxSynchronize")

    def synchronize_outputs(self) -> None:
        """A run returns when they are complete, so there is nothing to wait for."""

    def get_outputs(self) -> list[Value]:
        if self._results is None:
            raise Int8CudaError("there are no outputs yet. Call run_with_iobinding first.")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [v.numpy().copy() if v.gpu is None else v.numpy() for v in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, None

    def _bind(self, name: str, target: Value | int | None) -> None:
        if name not in self._output_names:
            raise unknown_name(name, self._output_names, "output")
        self._targets[name] = target

    def _buffers(self) -> dict[str, Value]:
        if not self._targets:
            raise Int8CudaError("no output is bound. Call bind_output first.")
        return {name: each for name, each in self._targets.items() if isinstance(each, Value)}

    def _deliver(self, outputs: dict[str, Any]) -> None:
        """Moves each output to where it is bound, unless the model wrote it there."""
        results = []
        for name, target in self._targets.items():
            value = Value.of(outputs[name])
            if not isinstance(target, Value):
                results.append(value.to(target))
                continue
            if (value.shape(), value.data_type()) != (target.shape(), target.data_type()):
                raise Int8CudaError(
                    f"output {name!r} is {value.data_type()} of the shape {value.shape()}, and its "
                    f"buffer is {target.data_type()} of {target.shape()}. Bind one that fits."
                )
            if value.data_ptr() != target.data_ptr():
                value.copy_to(target)
            results.append(target)
        self._results = results
