"""The first Relax files, which have no executor of ours."""

from typing import Any

import tvm

from ..executor.interface import Request
from ..signature import Signature
from .copying import CopyingExecutor

# Never freed: what a library made may outlive its model, and a caller's graph writes to its outputs.
_KEPT: list[Any] = []


class VmExecutor(CopyingExecutor):
    def __init__(self, module: Any, signature: Signature, device: int) -> None:
        from tvm.runtime.vm import VirtualMachine

        super().__init__(signature, device)
        self._gpu, self._has_one_output = tvm.cuda(device), len(signature.outputs) == 1
        self._take_fault = module.get_function("int8cuda_take_index_fault", query_imports=True)
        _KEPT.append(self._take_fault)
        self._machine = VirtualMachine(module, self._gpu)
        self._main = self._machine["main"]
        self.inputs = [tvm.runtime.empty(s.largest_shape, s.dtype, self._gpu) for s in self._specs]

    def launch(self, shapes: list[tuple[int, ...]], stream: int, capturing: bool) -> list[Any]:
        import tvm_ffi

        views = [x._create_view(shape) for x, shape in zip(self.inputs, shapes, strict=True)]
        with tvm_ffi.use_raw_stream(self._gpu, stream):
            result = self._main(*views)
        if capturing:
            _KEPT.append(result)
        return [result] if self._has_one_output else list(result)

    def take_fault(self, request: Request) -> bool:
        request[0], request[1] = self._take_fault()
        return request[0] != 0
