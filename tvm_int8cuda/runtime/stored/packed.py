"""Relax files that carry our executor behind TVM's packed functions. Its requests are as today's."""

import functools
from typing import Any

from ..context import primary_context
from ..executor.interface import Executor, Request, when_collected
from ..executor.loading import weights_of


class PackedExecutor(Executor):
    def __init__(self, module: Any, device: int, workspaces: int, narrows: bool) -> None:
        # These keep the library loaded, but not the module with its host copy of the weights.
        start, close, self._run, self._take_fault, workspace_bytes = (
            module.get_function(f"int8cuda_{name}", query_imports=True)
            for name in ("open", "close", "call", "take_fault", "workspace_bytes")
        )
        context = int(primary_context(device))
        self.handle = start(context, device, workspaces, narrows, *weights_of(module))
        self.workspace_bytes = workspace_bytes()
        when_collected(self, functools.partial(close, self.handle))

    def run(self, request: Request) -> int:
        return self._run(request.buffer_info()[0])

    def take_fault(self, request: Request) -> bool:
        return bool(self._take_fault(request.buffer_info()[0]))
