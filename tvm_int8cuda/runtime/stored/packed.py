"""Relax files that carry an earlier executor of ours, behind TVM's packed functions."""

import functools
from typing import Any

import tvm

from ..context import primary_context
from ..executor import interface
from ..executor.interface import Request, when_collected
from ..signature import Signature
from .waiting import WaitingExecutor

_FAULT_IN_EARLIER_CALL = 1  # its other outcomes, and its requests, are as today's


class PackedExecutor(WaitingExecutor):
    def __init__(self, module: Any, signature: Signature, device: int, workspaces: int) -> None:
        from tvm.runtime.vm import VirtualMachine

        super().__init__(signature, device)
        # These keep the library loaded, but not the module with its host copy of the weights.
        start, close, self._run, self._take_fault, workspace_bytes = (
            module.get_function(f"int8cuda_{name}", query_imports=True)
            for name in ("open", "close", "call", "take_fault", "workspace_bytes")
        )
        context = int(primary_context(device))
        weights = VirtualMachine(module, tvm.cpu())["int8cuda_weights"]()
        self.handle = start(context, device, workspaces, signature.narrows, *weights)
        self.workspace_bytes = workspace_bytes()
        when_collected(self, functools.partial(close, self.handle))

    def enqueue(self, request: Request, stream: int, capturing: bool) -> int:
        request[interface.FLAGS] &= interface.ANY_ON_HOST
        outcome = self._run(request.buffer_info()[0])
        return interface.FAULT if outcome == _FAULT_IN_EARLIER_CALL else outcome

    def take_fault(self, request: Request) -> bool:
        return bool(self._take_fault(request.buffer_info()[0]))
