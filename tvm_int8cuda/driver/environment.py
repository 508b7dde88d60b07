"""Which of the tools and libraries for compiling and running this machine has."""

import importlib.util
from collections.abc import Callable

from ..support.errors import Int8CudaError
from ..support.gpu import devices, driver_cuda_version, require_device
from ..support.names import __version__
from ..support.tvm_version import is_relay_generation
from ..toolchain.cache import cache_entries, cache_folder, cache_limit
from ..toolchain.libraries import find_library, missing_library
from ..toolchain.locate import check_driver, find_cutlass, find_cxx, find_toolkit
from ..toolchain.tvm_loader import import_tvm

_NEEDED = ("TVM", "driver", "nvcc", "C++ compiler", "CUTLASS")  # one can compile without a GPU


def _gpus() -> str:
    require_device("You can still compile with --arch, and run with --device cpu.")
    return "; ".join(f"{device.name} ({device.gpu.name})" for device in devices())


def _arch() -> int | None:
    return devices()[0].gpu.arch if devices() else None


def _driver() -> str:
    if not (version := driver_cuda_version()):
        return "none"
    check_driver(_arch())
    return f"for CUDA {version[0]}.{version[1]}"


def _nvcc() -> str:
    toolkit = find_toolkit(_arch())
    return f"{toolkit.nvcc} ({'.'.join(map(str, toolkit.version))})"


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


def survey() -> tuple[dict[str, str], list[str]]:
    """What was found of each part, and the required parts that are missing."""
    probes: dict[str, Callable[[], object]] = {
        "tvm-int8cuda": lambda: __version__,
        "TVM": lambda: (
            f"{import_tvm(False).__version__} ({'Relay' if is_relay_generation() else 'Relax'})"
        ),
        "GPU": _gpus,
        "driver": _driver,
        "nvcc": _nvcc,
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
    return found, [name for name in _NEEDED if found[name].startswith("missing: ")]
