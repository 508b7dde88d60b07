"""What the compiler needs to know about a GPU, and asking the driver for it."""

import ctypes
import functools
import re
from dataclasses import dataclass

from .errors import Int8CudaError

# arch: (shared memory for one block in KiB, SMs of a typical part)
_ARCHES = {
    60: (48, 56), 61: (48, 30), 70: (96, 80), 72: (96, 8), 75: (64, 40), 80: (163, 108),
    86: (99, 72), 87: (163, 16), 89: (99, 58), 90: (227, 132), 100: (227, 148), 103: (227, 148),
    110: (227, 20), 120: (99, 170), 121: (99, 48),
}  # fmt: skip
# The SMs of other common parts: RTX 2080 Ti; RTX 3060 and 3090; RTX 4090 and L40S.
_OTHER_PARTS = {75: (68,), 86: (28, 82), 89: (128, 142)}


@dataclass(frozen=True)
class Gpu:
    arch: int  # 90 for sm_90; 0 for a GPU that is not reached through CUDA

    @staticmethod
    def named(arch: str) -> "Gpu":
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", str(arch).strip().lower())
        if not match or int(match[1] + match[2]) not in _ARCHES:
            known = ", ".join(f"sm_{number}" for number in _ARCHES)
            raise Int8CudaError(f"unknown GPU architecture {arch!r}. Choose one of {known}.")
        return Gpu(int(match[1] + match[2]))

    @property
    def name(self) -> str:
        return f"sm_{self.arch}" if self.arch else "a GPU without CUDA"

    @property
    def shared_bytes(self) -> int:
        return 1024 * (_ARCHES[self.arch][0] if self.arch else 16)

    @property
    def sm_count(self) -> int:
        return _ARCHES[self.arch][1] if self.arch else 32

    @property
    def sm_counts(self) -> tuple[int, ...]:
        return self.sm_count, *_OTHER_PARTS.get(self.arch, ())

    @property
    def has_int8_tensor_cores(self) -> bool:
        return self.arch >= 75

    @property
    def has_wgmma(self) -> bool:
        return self.arch == 90

    def runs_code_for(self, built: "Gpu") -> bool:
        return self.arch // 10 == built.arch // 10 and self.arch >= built.arch


@dataclass(frozen=True)
class Device:
    name: str
    gpu: Gpu


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. It starts no CUDA, so the process may still fork."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


@functools.cache
def devices() -> tuple[Device, ...]:
    driver = _driver()
    if driver is None or driver.cuInit(0):
        return ()

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    found = []
    for index in range(ask("cuDeviceGetCount")):
        handle, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), handle)
        major, minor = (ask("cuDeviceGetAttribute", key, handle) for key in (75, 76))
        found.append(Device(name.value.decode(), Gpu(10 * major + minor)))
    return tuple(found)


def require_device(cure: str, index: int = 0) -> Device:
    if not devices():
        raise Int8CudaError(f"no NVIDIA GPU or driver was found. {cure}")
    if not 0 <= index < len(devices()):
        raise Int8CudaError(f"there is no GPU {index}. Choose from 0 to {len(devices()) - 1}.")
    return devices()[index]


def choose_gpu(arch: str | None, or_default: bool = False) -> Gpu:
    """`or_default` is for work that builds nothing: with no GPU here, it assumes sm_90."""
    if arch is None and or_default and not devices():
        return Gpu(90)
    if arch is None:
        arch = require_device("To compile without one, name the GPU: --arch sm_90.").gpu.name
    return Gpu.named(arch)
