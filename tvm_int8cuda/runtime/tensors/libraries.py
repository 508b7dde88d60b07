"""The libraries whose tensors a model reads in place: how to check, address and make theirs."""

import sys
from abc import ABC, abstractmethod
from typing import Any

from ...support.errors import Int8CudaError
from ..context import on_gpu
from ..signature import Signature

_CUDA = 2  # DLPack's device type


class Library(ABC):
    name: str

    def __init__(self, device: int) -> None:
        self.device = device

    @abstractmethod
    def conform(self, name: str, value: Any, signature: Signature) -> Any:
        """Contiguous, aligned to 16 bytes and of the model's type; a copy if need be."""

    @abstractmethod
    def address(self, tensor: Any) -> int: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    @abstractmethod
    def stream(self) -> int: ...


class Torch(Library):
    name = "torch"

    def __init__(self, device: int) -> None:
        super().__init__(device)
        self.module = torch = sys.modules["torch"]
        self._place = torch.device("cuda", device)
        # The public way makes an object, which takes a fiftieth of a small model's time.
        self._stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda index: torch.cuda.current_stream(index).cuda_stream
        )

    def conform(self, name: str, value: Any, signature: Signature) -> Any:
        signature.check_dtype(name, str(value.dtype).removeprefix("torch."))
        value = value.detach().to(getattr(self.module, signature.inputs[name].dtype)).contiguous()
        return value.clone() if value.data_ptr() % 16 else value

    def address(self, tensor: Any) -> int:
        return tensor.data_ptr()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.module.empty(shape, dtype=getattr(self.module, dtype), device=self._place)

    def stream(self) -> int:
        return self._stream(self.device)


class Cupy(Library):
    name = "cupy"

    def conform(self, name: str, value: Any, signature: Signature) -> Any:
        signature.check_dtype(name, str(value.dtype))
        with on_gpu(self.device):
            value = sys.modules["cupy"].asarray(value, signature.inputs[name].dtype, order="C")
            return value.copy() if value.data.ptr % 16 else value

    def address(self, tensor: Any) -> int:
        return tensor.data.ptr

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        with on_gpu(self.device):
            return sys.modules["cupy"].empty(shape, dtype)

    def stream(self) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(self.device).ptr


def _library_of(name: str, value: Any, device: int, other: type[Library]) -> Library | None:
    """None for anything on the host."""
    kind, index = getattr(value, "__dlpack_device__", lambda: (0, 0))()
    if kind != _CUDA:
        return None
    if index != device:
        raise Int8CudaError(
            f"input {name!r} is on GPU {index}, and the model on GPU {device}. "
            f"Copy it there, or load the model with device={index}."
        )
    for library, tensor in ((Torch, "Tensor"), (Cupy, "ndarray")):
        if isinstance(value, getattr(sys.modules.get(library.name), tensor, ())):
            return library(device)
    return other(device)


def checked(
    inputs: dict[str, Any], signature: Signature, device: int, other: type[Library]
) -> list[tuple[Any, Library | None]]:
    """Each input as the model needs it, in the model's order, with its library.

    `other` is for tensors on the GPU that are neither PyTorch's nor CuPy's.
    """
    signature.check_names(inputs)
    found = {}
    for name in signature.inputs:
        value = inputs[name]
        if library := _library_of(name, value, device, other):
            value = library.conform(name, value, signature)
        else:
            value = signature.host_array(
                name, value.detach() if hasattr(value, "detach") else value
            )
        found[name] = value, library
    return list(found.values())
