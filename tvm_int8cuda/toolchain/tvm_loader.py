"""Importing TVM, with a clear error if the installation cannot work."""

import contextlib
import importlib.metadata
from types import ModuleType

from ..support.errors import Int8CudaError
from ..support.gpu import devices
from ..support.tvm_version import FFI_VERSION, is_relay_generation
from .libraries import load_library


def _check_ffi() -> None:
    try:
        found = importlib.metadata.version("apache-tvm-ffi")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != FFI_VERSION:
        raise Int8CudaError(
            f"apache-tvm-ffi {found} is installed, but only {FFI_VERSION} works with this TVM. "
            f"Run: pip install apache-tvm-ffi=={FFI_VERSION}"
        )


def import_tvm(compiler: bool = True) -> ModuleType:
    if not is_relay_generation():
        _check_ffi()
        if devices():
            # TVM's CUDA runtime needs this, and does not look in NVIDIA's wheel for it.
            with contextlib.suppress(Int8CudaError):
                load_library("cudart")
    import tvm

    if compiler and not (is_relay_generation() or hasattr(tvm, "relax")):
        raise Int8CudaError("TVM's compiler is not loaded. Unset TVM_USE_RUNTIME_LIB.")
    return tvm


def require_cuda_compiler() -> None:
    """Every wheel of a later TVM has it, but TVM 0.19 is built by hand."""
    if is_relay_generation() and not import_tvm().get_global_func("target.build.cuda", True):
        raise Int8CudaError(
            "this TVM 0.19 was built without CUDA. Build it with USE_CUDA=ON, or run "
            "scripts/setup-relay in a clone of tvm-int8cuda, which makes an environment that has it."
        )
