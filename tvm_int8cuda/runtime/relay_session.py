"""A compiled Relay model on one GPU, under TVM 0.19's graph executor."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm.contrib.graph_executor import GraphModule

from ..support.errors import Int8CudaError
from .failures import explained
from .signature import Signature


class RelaySession:
    def __init__(self, library: Path, signature: Signature, device: int) -> None:
        self.signature, self.device, self._lock = signature, tvm.cuda(device), threading.Lock()
        with explained():
            # Not load_module, which would follow the link to a name without ".so".
            self._module = tvm.get_global_func("runtime.ModuleLoadFromFile")(str(library), "so")
            self._executor = GraphModule(self._module["default"](self.device))

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if any(
            getattr(value, "__dlpack_device__", lambda: (1,))()[0] != 1 for value in inputs.values()
        ):
            raise Int8CudaError(
                "under TVM 0.19 a model takes NumPy arrays. Copy the inputs to the host."
            )
        arrays = self.signature.host_arrays(inputs)
        with explained(), self._lock:
            for i, array in enumerate(arrays.values()):
                if self._executor.get_input_index(f"input{i}") >= 0:  # unused ones are dropped
                    self._executor.set_input(f"input{i}", array)
            self._executor.run()
            return {
                name: self._executor.get_output(i).numpy()
                for i, name in enumerate(self.signature.outputs)
            }

    def bound(self, inputs: dict[str, Any]) -> Callable[[], Any]:
        """A call on these inputs that copies nothing to or from the GPU, for timing."""
        self.call(inputs)
        return self._executor.run
