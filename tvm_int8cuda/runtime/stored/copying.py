"""Files that only TVM's own executors can run. A call's tensors are copied to theirs, and back."""

import collections
import math
import threading
from abc import abstractmethod
from typing import Any

import numpy as np

from ...support import dims
from ...support.gpu import call_driver
from ..context import on_gpu
from ..executor import interface
from ..executor.interface import Executor, Request
from ..signature import Signature
from ..tensors.dlpack import address_of

# TVM has one memory pool for each GPU, so all of these models take turns there.
_LOCK = threading.Lock()
_LAST_STREAM: dict[int, int] = collections.defaultdict(int)


class CopyingExecutor(Executor):
    inputs: list[Any]  # TVM's tensors, of the largest shapes; None for one that it has dropped

    def __init__(self, signature: Signature, device: int) -> None:
        self.device, self._specs = device, list(signature.inputs.values())
        self._symbols = dims.symbols(dim for spec in self._specs for dim in spec.shape)

    @abstractmethod
    def launch(self, shapes: list[tuple[int, ...]], stream: int, capturing: bool) -> list[Any]:
        """Runs on `inputs`, and gives the outputs."""

    def run(self, request: Request) -> int:
        rest, stream = iter(request[interface.REST :]), max(request[interface.STREAM], 0)
        sizes = {symbol: next(rest) for symbol in self._symbols}
        shapes = [tuple(dims.substitute(dim, sizes) for dim in spec.shape) for spec in self._specs]

        def copy(target: int, source: int, shape: Any, dtype: Any) -> None:
            if size := math.prod(shape) * np.dtype(str(dtype)).itemsize:
                call_driver("cuMemcpyAsync", target, source, size, stream)

        with _LOCK, on_gpu(self.device):
            if self.take_fault(request):
                return interface.FAULT_IN_EARLIER_CALL
            capturing = bool(call_driver("cuStreamIsCapturing", stream))
            if not capturing and _LAST_STREAM[self.device] != stream:
                call_driver("cuCtxSynchronize")
                _LAST_STREAM[self.device] = stream
            for tensor, shape, address in zip(self.inputs, shapes, rest, strict=False):
                if tensor is not None:
                    copy(address_of(tensor), address, shape, tensor.dtype)
            for tensor, address in zip(self.launch(shapes, stream, capturing), rest, strict=False):
                copy(address, address_of(tensor), tensor.shape, tensor.dtype)
            if request[interface.ANY_ON_HOST]:
                call_driver("cuStreamSynchronize", stream)
                if self.take_fault(request):
                    return interface.FAULT_IN_THIS_CALL
        return interface.DONE
