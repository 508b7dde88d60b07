"""What only opens the compiled files of earlier releases, which have format 1."""

from pathlib import Path

from ...support.tvm_version import is_relay_generation
from ..executor.interface import Executor
from ..executor.loading import load_module
from ..signature import Signature
from .graph_executor import GraphExecutor
from .packed import PackedExecutor
from .vm import VmExecutor


def open_stored(library: Path, signature: Signature, device: int, workspaces: int) -> Executor:
    module = load_module(library)
    if is_relay_generation():
        return GraphExecutor(module, library, signature, device)
    if module.implements_function("int8cuda_open", query_imports=True):
        return PackedExecutor(module, signature, device, workspaces)
    return VmExecutor(module, signature, device)
