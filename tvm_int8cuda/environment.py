"""What this machine has of all that compiling and running use."""

import importlib.util
from collections.abc import Callable

from . import __version__
from .errors import Int8CudaError
from .generation import import_tvm, is_relay_generation
from .gpu import devices, driver_cuda_version, require_device
from .toolchain.cache import cache_folder
from .toolchain.locate import find_cutlass, find_cxx, find_library, find_toolkit, missing_library


def _gpus() -> str:
    require_device("You can still compile with --arch, and run with --device cpu.")
    cuda = ".".join(map(str, driver_cuda_version() or "?"))
    return "; ".join(f"{d.name} ({d.gpu.name}, driver for CUDA {cuda})" for d in devices())


def _library(name: str) -> str:
    if not (path := find_library(name).path):
        raise Int8CudaError(f"only --backends {name} needs it. {missing_library(name)}")
    return str(path)


def _onnxruntime() -> str:
    if not importlib.util.find_spec("onnxruntime"):
        raise Int8CudaError("only `verify` needs it. Run: pip install onnxruntime")
    return "installed"


def _cache() -> str:
    sizes = [entry.stat().st_size for entry in cache_folder().glob("*.*o")]
    return f"{cache_folder()} ({len(sizes)} entries, {sum(sizes) / 2**20:.0f} MiB)"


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
