"""Files that only TVM's own executors can run. A call's tensors are copied to theirs, and back."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from ...support import dims
from ...support.gpu import call_driver
from ..executor import interface
from ..executor.interface import Request
from ..signature import Signature
from ..tensors.dlpack import address_of
from .waiting import WaitingExecutor


class CopyingExecutor(WaitingExecutor):
    inputs: list[Any]  # TVM's tensors, of the largest shapes; None for one that it has dropped

    def __init__(self, signature: Signature, device: int) -> None:
        super().__init__(signature, device)
        self._specs = list(signature.inputs.values())

    @abstractmethod
    def launch(self, shapes: list[tuple[int, ...]], stream: int, capturing: bool) -> list[Any]:
        """Runs on `inputs`, and gives the outputs."""

    def enqueue(self, request: Request, stream: int, capturing: bool) -> int:
        rest = iter(request[interface.REST :])
        sizes = {symbol: next(rest) for symbol in self.signature.symbols}
        shapes = [tuple(dims.substitute(dim, sizes) for dim in spec.shape) for spec in self._specs]

        def copy(target: int, source: int, shape: Any, dtype: Any) -> None:
            if size := math.prod(shape) * np.dtype(str(dtype)).itemsize:
                call_driver("cuMemcpyAsync", target, source, size, stream)

        for tensor, shape, address in zip(self.inputs, shapes, rest, strict=False):
            if tensor is not None:
                copy(address_of(tensor), address, shape, tensor.dtype)
        for tensor, address in zip(self.launch(shapes, stream, capturing), rest, strict=False):
            copy(address, address_of(tensor), tensor.shape, tensor.dtype)
        return interface.DONE
