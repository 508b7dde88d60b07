"""Tensors as onnxruntime passes them: `OrtValue`, and bare addresses."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from ..runtime.context import on_gpu
from ..support.errors import Int8CudaError
from ..support.gpu import call_driver
from ..toolchain.tvm_loader import import_tvm
from .capsule import capsule_for
from .declared import type_name

_CPU, _CUDA = 1, 2  # DLPack's device types


class Value:
    """Contiguous memory on the host or a GPU, with `OrtValue`'s methods."""

    def __init__(self, layout: np.ndarray, gpu: int | None = None, owner: Any = None) -> None:
        """On a GPU, `layout` holds an address that the host must not read."""
        self._layout, self.gpu, self._owner = layout, gpu, owner

    @staticmethod
    def at(
        address: int, shape: Sequence[int], element_type: Any, gpu: int | None, owner: Any = None
    ) -> "Value":
        is_onnx = isinstance(element_type, int)
        dtype = np.dtype(tensor_dtype_to_np_dtype(element_type) if is_onnx else element_type)
        size = math.prod(shape) * dtype.itemsize
        if size and not address:
            raise Int8CudaError("buffer_ptr is null. Give the address of the tensor's memory.")
        memory: Any = (ctypes.c_char * size).from_address(address) if size else b""
        return Value(np.frombuffer(memory, dtype).reshape(tuple(shape)), gpu, owner)

    @staticmethod
    def of(value: Any) -> "Value":
        """From an `OrtValue`, or from one of a model's outputs."""
        if isinstance(value, Value):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return Value(np.asarray(value, order="C"))
        kind, index = value.__dlpack_device__()
        shape, element_type = (
            (value.shape(), value.element_type())
            if is_ort_value(value)
            else (value.shape, str(value.dtype))
        )
        gpu = index if kind == _CUDA else None
        return Value.at(value.data_ptr(), shape, element_type, gpu, value)

    def to(self, gpu: int | None) -> "Value":
        if gpu == self.gpu:
            return self
        if gpu is None:
            moved = Value(np.empty_like(self._layout))
        else:
            tvm, layout = import_tvm(compiler=False), self._layout
            with on_gpu(gpu):
                moved = Value.of(tvm.runtime.empty(layout.shape, layout.dtype.name, tvm.cuda(gpu)))
        self.copy_to(moved)
        return moved

    def copy_to(self, target: "Value") -> None:
        if (gpu := target.gpu if self.gpu is None else self.gpu) is None:
            return np.copyto(target._layout, self._layout)
        with on_gpu(gpu):
            call_driver("cuMemcpy", target.data_ptr(), self.data_ptr(), self._layout.nbytes)
            call_driver("cuStreamSynchronize", 0)

    def tensor(self) -> Any:
        """As a model takes it. It is valid while this value lives."""
        if self.gpu is None:
            return self._layout
        import tvm_ffi

        return tvm_ffi.from_dlpack(capsule_for(self._layout, self.__dlpack_device__()))

    def numpy(self) -> np.ndarray:
        return self.to(None)._layout

    def data_ptr(self) -> int:
        return self._layout.ctypes.data

    def device_name(self) -> str:
        return "cpu" if self.gpu is None else "cuda"

    def shape(self) -> list[int]:
        return list(self._layout.shape)

    def element_type(self) -> int:
        return np_dtype_to_tensor_dtype(self._layout.dtype)

    def data_type(self) -> str:
        return type_name(self.element_type())

    def is_tensor(self) -> bool:
        return True

    def has_value(self) -> bool:
        return True

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self.gpu is None else (_CUDA, self.gpu)

    def __dlpack__(self, **options: object) -> object:
        """Its memory is ready to read, on any stream."""
        if self._owner is not None:
            return self._owner.__dlpack__()
        if self.gpu is None:
            return self._layout.__dlpack__()
        return capsule_for(self._layout, self.__dlpack_device__())


def is_ort_value(value: object) -> bool:
    return hasattr(value, "device_name") and hasattr(value, "element_type")
