"""Loading a build's code, and opening its executor."""

import contextlib
import mmap
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tvm

from ...support.tvm_version import is_relay_generation
from ..builds import Build
from ..signature import Signature
from .interface import Executor, NativeExecutor


@contextlib.contextmanager
def named(descriptor: int) -> Iterator[Path]:
    """A new name each time, or the loader would hand back a file that it saw under the old."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"{uuid.uuid4().hex}.so")
        link.symlink_to(f"/proc/self/fd/{descriptor}")
        yield link


def load_module(library: Path) -> Any:
    if is_relay_generation():
        # Not tvm.runtime.load_module, which would follow the link to a name without ".so".
        return tvm.get_global_func("runtime.ModuleLoadFromFile")(str(library), "so")
    import tvm_ffi

    return tvm_ffi.load_module(str(library), keep_module_alive=False)


def open_executor(
    file: BinaryIO, build: Build, signature: Signature, device: int, workspaces: int
) -> Executor:
    with (
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents,
        os.fdopen(os.memfd_create("int8cuda"), "r+b") as copy,
        named(copy.fileno()) as library,
    ):
        build.write_library(contents, copy.fileno())
        start = np.frombuffer(contents, "uint8").ctypes.data
        weights = [start + offset for offset in build.weights]
        executor = NativeExecutor(library, signature, weights, device, workspaces)
        if build.needs_relay:  # its functions find their kernels in this module
            executor.module = load_module(library).imported_modules[0]
    return executor
