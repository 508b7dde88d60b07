"""What this machine has of all that compiling and running use."""

import importlib.util
from collections.abc import Callable

from ..support.errors import Int8CudaError
from ..support.gpu import devices, driver_cuda_version, require_device
from ..support.names import __version__
from ..support.tvm_version import is_relay_generation
from ..toolchain.cache import cache_entries, cache_folder, cache_limit
from ..toolchain.libraries import find_library, missing_library
from ..toolchain.locate import find_cutlass, find_cxx, find_toolkit
from ..toolchain.tvm_loader import import_tvm


def _gpus() -> str:
    require_device("You can still compile with --arch, and run with --device cpu.")
    cuda = ".".join(map(str, driver_cuda_version() or "?"))
    return "; ".join(f"{d.name} ({d.gpu.name}, driver for CUDA {cuda})" for d in devices())


def _library(name: str) -> str:
    library = find_library(name)
    if not library.include:
        raise Int8CudaError(f"only --backends {name} needs it. {missing_library(name)}")
    return str(library.path or library.soname)


def _onnxruntime() -> str:
    if not importlib.util.find_spec("onnxruntime"):
        raise Int8CudaError("only `verify` needs it. Run: pip install onnxruntime")
    return "installed"


def _cache() -> str:
    sizes = [status.st_size for status in cache_entries().values()]
    used = f"{sum(sizes) / 2**20:.0f} of {cache_limit() / 2**20:.0f} MiB"
    return f"{cache_folder()} ({len(sizes)} entries, {used})"


def survey() -> dict[str, str]:
    probes: dict[str, Callable[[], object]] = {
        "tvm-int8cuda": lambda: __version__,
        "TVM": lambda: (
            f"{import_tvm(False).__version__} ({'Relay' if is_relay_generation() else 'Relax'})"
        ),
        "GPU": _gpus,
        "nvcc": lambda: f"{find_toolkit().nvcc} ({'.'.join(map(str, find_toolkit().version))})",
        "C++ compiler": find_cxx,
        "CUTLASS": find_cutlass,
        "cuBLAS": lambda: _library("cublas"),
        "cuDNN": lambda: _library("cudnn"),
        "onnxruntime": _onnxruntime,
        "kernel cache": _cache,
    }
    found = {}
    for name, probe in probes.items():
        try:
            found[name] = str(probe())
        except Int8CudaError as error:
            found[name] = f"missing: {error}"
    return found
