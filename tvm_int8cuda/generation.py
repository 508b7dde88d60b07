"""Which TVM is in use: today's, with Relax, or 0.19, the last with Relay."""

import contextlib
import functools
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

from . import plugin
from .errors import Int8CudaError
from .gpu import devices
from .runtime.libraries import load_library
from .toolchain.locate import package_folder

FFI_VERSION = "0.1.14.post1"  # as pinned in pyproject.toml


@functools.cache
def is_relay_generation() -> bool:
    """Answers without importing TVM, which is slow."""
    imported = getattr(sys.modules.get("tvm"), "__file__", None)
    folder = Path(imported).parent if imported else package_folder("tvm", "apache-tvm")
    return (folder / "relay").is_dir()


def import_tvm(compiler: bool = True) -> Any:
    """TVM, with the plugin registered."""
    if is_relay_generation():
        from .relay import register

        return register()
    try:
        found = importlib.metadata.version("apache-tvm-ffi")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != FFI_VERSION:
        raise Int8CudaError(
            f"apache-tvm-ffi {found} is installed, but only {FFI_VERSION} works with this TVM. "
            f"Run: pip install apache-tvm-ffi=={FFI_VERSION}"
        )
    if devices():
        # TVM's CUDA runtime needs this, and does not look in NVIDIA's wheel for it.
        with contextlib.suppress(Int8CudaError):
            load_library("cudart")
    import tvm

    if compiler and not hasattr(tvm, "relax"):
        raise Int8CudaError("TVM's compiler is not loaded. Unset TVM_USE_RUNTIME_LIB.")
    plugin.register()
    return tvm
