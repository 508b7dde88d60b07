"""Builds and loads the C++ beside this file, which gives TVM a Vulkan device."""

import ctypes
import functools
import subprocess
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from ...support.errors import Int8CudaError
from ...toolchain.build import run_tool
from ...toolchain.cache import cached, digest, is_cached
from ...toolchain.locate import cxx_version, find_cxx

LOADER = "libvulkan.so.1"
_HERE = Path(__file__).parent


def _cache_name(source: str) -> str:
    texts = (path.read_bytes() for path in (_HERE / source, *sorted(_HERE.glob("*.h"))))
    return f"vulkan-{digest(*texts, tvm.__version__, tvm_ffi.__version__, cxx_version())}.so"


def _load(source: str, *libraries: str) -> None:
    def build(output: Path) -> None:
        roots = [Path(package.__file__).parent for package in (tvm, tvm_ffi)]
        folders = [flag for root in roots for flag in (f"-I{root}/include", f"-L{root}/lib")]
        flags = "-std=c++17", "-O1", "-shared", "-fPIC", "-s", "-ltvm_runtime", "-ltvm_ffi"
        run_tool(
            [find_cxx(), _HERE / source, *folders, *flags, *libraries, "-o", output], output.parent
        )

    ctypes.CDLL(str(cached(_cache_name(source), build)))


def _has_headers() -> bool:
    command = find_cxx(), "-E", "-xc++", "-include", "vulkan/vulkan_core.h", "/dev/null"
    return subprocess.run(command, capture_output=True).returncode == 0


@functools.cache
def _start() -> str | None:
    """Gives the reason if it cannot."""
    try:
        ctypes.CDLL(LOADER)
    except OSError:
        return (
            f"the Vulkan loader, {LOADER}, was not found. Install it with its headers: on Debian "
            "and Ubuntu, `apt install libvulkan1 libvulkan-dev`."
        )
    if not (is_cached(_cache_name("runtime.cc")) or _has_headers()):
        return (
            "the Vulkan headers were not found. Install them: on Debian and Ubuntu, "
            "`apt install libvulkan-dev`."
        )
    _load("runtime.cc", f"-l:{LOADER}")
    return None


def require_runtime() -> None:
    if reason := _start():
        raise Int8CudaError(reason)


def device_api() -> Any:
    """It does not raise, as `tvm.vulkan().exist` must be False on a machine without Vulkan."""
    if reason := _start():
        _load("absent.cc")
        return tvm_ffi.get_global_func("int8cuda.vulkan.absent_device_api")(reason)
    return tvm_ffi.get_global_func("int8cuda.vulkan.device_api")()


def target_property(device: Any, name: str) -> bool:
    require_runtime()
    return tvm_ffi.get_global_func("int8cuda.vulkan.supports")(name)


def load_module(saved: bytes) -> Any:
    require_runtime()
    return tvm_ffi.get_global_func("int8cuda.vulkan.load_module")(saved)
