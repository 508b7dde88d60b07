"""Tensors on the GPU of any library but PyTorch and CuPy, under today's TVM."""

from typing import Any

import tvm
import tvm_ffi

from ..support.errors import Int8CudaError
from .context import call_driver, on_gpu
from .libraries import Library
from .signature import Signature


class Dlpack(Library):
    """There is no telling which stream will read the outputs, so calls wait."""

    name = "dlpack"

    def conform(self, name: str, value: Any, signature: Signature) -> Any:
        value = tvm_ffi.from_dlpack(
            value if isinstance(value, tvm_ffi.Tensor) else value.__dlpack__(stream=1)
        )
        if str(value.dtype) != (dtype := signature.inputs[name].dtype):
            raise Int8CudaError(
                f"input {name!r} is {value.dtype}, but the model takes {dtype}. Convert it."
            )
        if not value.is_contiguous() or self.address(value) % 16:
            raise Int8CudaError(
                f"input {name!r} must be contiguous and aligned to 16 bytes. Copy it first."
            )
        return value

    def address(self, tensor: Any) -> int:
        return tensor.data_ptr()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        with on_gpu(self.device):
            return tvm.runtime.empty(shape, dtype, tvm.cuda(self.device))

    def stream(self) -> int:
        return 0

    def wait(self) -> None:
        with on_gpu(self.device):
            call_driver("cuStreamSynchronize", None)
