"""Tensors on the GPU of any library but PyTorch and CuPy. They become tensors of TVM's."""

from typing import Any

import tvm

from ...support.errors import Int8CudaError
from ...support.gpu import call_driver
from ...support.tvm_version import is_relay_generation
from ..context import on_gpu
from ..signature import Signature
from .libraries import Library

_IS_RELAY = is_relay_generation()


def address_of(tensor: Any) -> int:
    if _IS_RELAY:
        return (tensor.handle.contents.data or 0) + tensor.handle.contents.byte_offset
    return tensor.data_ptr()


def _imported(value: Any) -> Any:
    """None if it is not contiguous, or not aligned as that TVM needs."""
    if _IS_RELAY:
        try:
            return value if isinstance(value, tvm.nd.NDArray) else tvm.nd.from_dlpack(value)
        except tvm.TVMError:
            return None
    import tvm_ffi

    is_tvms = isinstance(value, tvm_ffi.Tensor)
    tensor = tvm_ffi.from_dlpack(value if is_tvms else value.__dlpack__(stream=1))
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else None


class Dlpack(Library):
    """There is no telling which stream will read the outputs, so calls wait."""

    name = "dlpack"

    def conform(self, name: str, value: Any, signature: Signature) -> Any:
        if (tensor := _imported(value)) is None:
            raise Int8CudaError(
                f"input {name!r} must be contiguous and aligned to {64 if _IS_RELAY else 16} bytes. "
                "Copy it first."
            )
        if str(tensor.dtype) != (dtype := signature.inputs[name].dtype):
            raise Int8CudaError(
                f"input {name!r} is {tensor.dtype}, but the model takes {dtype}. Convert it."
            )
        return tensor

    def address(self, tensor: Any) -> int:
        return address_of(tensor)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        with on_gpu(self.device):
            return (tvm.nd if _IS_RELAY else tvm.runtime).empty(shape, dtype, tvm.cuda(self.device))

    def stream(self) -> int:
        return 0

    def wait(self) -> None:
        with on_gpu(self.device):
            call_driver("cuStreamSynchronize", 0)
