"""Opening a compiled file. TVM reads its weights, which are stored once for both executors."""

from pathlib import Path
from typing import Any

import tvm

from ...support.tvm_version import is_relay_generation
from ..tensors.dlpack import address_of
from .interface import Executor, NativeExecutor

WEIGHTS = "int8cuda_weights"  # the Relax function that gives them


def load_module(library: Path) -> Any:
    if is_relay_generation():
        # Not tvm.runtime.load_module, which would follow the link to a name without ".so".
        return tvm.get_global_func("runtime.ModuleLoadFromFile")(str(library), "so")
    import tvm_ffi

    return tvm_ffi.load_module(str(library), keep_module_alive=False)


def weights_of(module: Any) -> list[Any]:
    """On the host. Relay's are in the order of their names."""
    if is_relay_generation():
        named = {str(name): x for name, x in module["get_graph_params"]().items()}
        return [named[name] for name in sorted(named)]
    from tvm.runtime.vm import VirtualMachine

    return list(VirtualMachine(module, tvm.cpu())[WEIGHTS]())


def open_executor(library: Path, device: int, workspaces: int) -> Executor:
    module = load_module(library)  # it holds the host's copy of the weights, so it is not kept
    weights = weights_of(module)
    executor = NativeExecutor(library, [*map(address_of, weights)], device, workspaces)
    if is_relay_generation():
        executor.module = module.imported_modules[0]  # TVM's functions find their kernels there
    return executor
