"""What the compiler needs to know about a GPU, and asking the driver for it."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .errors import Int8CudaError

# arch: (shared memory for one block in KiB, SMs of a typical part)
_ARCHES = {
    60: (48, 56), 61: (48, 30), 70: (96, 80), 72: (96, 8), 75: (64, 40), 80: (163, 108),
    86: (99, 72), 87: (163, 16), 89: (99, 58), 90: (227, 132), 100: (227, 148), 103: (227, 148),
    110: (227, 20), 120: (99, 170), 121: (99, 48),
}  # fmt: skip
# The SMs of other common parts: RTX 2080 Ti; RTX 3060 and 3090; RTX 4090 and L40S.
_OTHER_PARTS = {75: (68,), 86: (28, 82), 89: (128, 142)}


def _relatives(arch: int) -> list[tuple[int, int]]:
    """Its entry. A GPU that has none is taken for the smallest of its family, or of the newest."""
    if arch in _ARCHES:
        return [_ARCHES[arch]]
    family = min(arch, max(_ARCHES)) // 10
    return [facts for known, facts in _ARCHES.items() if known // 10 == family]


@dataclass(frozen=True)
class Gpu:
    arch: int  # 90 for sm_90; 0 for any device under Vulkan

    @staticmethod
    def named(arch: str) -> "Gpu":
        if str(arch).strip().lower() == VULKAN.name:
            return VULKAN
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[af]?", str(arch).strip().lower())
        if not match or not _relatives(int(match[1] + match[2])):
            known = ", ".join(f"sm_{number}" for number in _ARCHES)
            raise Int8CudaError(
                f"unknown GPU architecture {arch!r}. Choose one of {known}, or vulkan."
            )
        return Gpu(int(match[1] + match[2]))

    @property
    def name(self) -> str:
        return f"sm_{self.arch}" if self.arch else "vulkan"

    @property
    def is_vulkan(self) -> bool:
        return not self.arch

    @property
    def shared_bytes(self) -> int:
        return 1024 * (min(_relatives(self.arch))[0] if self.arch else 16)

    @property
    def sm_count(self) -> int:
        return min(_relatives(self.arch))[1] if self.arch else 32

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


VULKAN = Gpu(0)


@dataclass(frozen=True)
class Device:
    name: str
    gpu: Gpu


@functools.cache
def _driver() -> ModuleType:
    from cuda.bindings import driver  # not before it is needed, as this takes tens of milliseconds

    return driver


def call_driver(function: str, *arguments: object) -> Any:
    """Gives the function's answer, if it has one. Raises RuntimeError if it fails, or has no driver."""
    status, *answers = getattr(_driver(), function)(*arguments)
    if status:
        message = _driver().cuGetErrorString(status)[1] or b""
        raise RuntimeError(f"{function}: {message.decode()}")
    return answers[0] if answers else None


@functools.cache
def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. It starts no CUDA, so the process may still fork."""
    try:
        version = call_driver("cuDriverGetVersion")
    except RuntimeError:
        return None
    return version // 1000, version % 1000 // 10


def _device(index: int) -> Device:
    handle, keys = call_driver("cuDeviceGet", index), _driver().CUdevice_attribute
    major, minor = (
        call_driver("cuDeviceGetAttribute", key, handle)
        for key in (
            keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = call_driver("cuDeviceGetName", 256, handle).partition(b"\0")[0]
    return Device(name.decode(), Gpu(10 * major + minor))


def would_start_cuda() -> bool:
    """Whether asking for the GPUs would start it. A process that forks later must not have."""
    if driver_cuda_version() is None:
        return False
    return _driver().cuDeviceGetCount()[0] == _driver().CUresult.CUDA_ERROR_NOT_INITIALIZED


@functools.cache
def devices() -> tuple[Device, ...]:
    try:
        call_driver("cuInit", 0)
    except RuntimeError:
        return ()
    return tuple(map(_device, range(call_driver("cuDeviceGetCount"))))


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


def choose_gpus(arch: str | Sequence[str] | None, or_default: bool = False) -> list[Gpu]:
    """For a list, or for names with commas between them."""
    if arch is None:
        return [choose_gpu(None, or_default)]
    text = ",".join(map(str, arch)) if isinstance(arch, list | tuple) else str(arch)
    gpus = list(dict.fromkeys(map(choose_gpu, re.split(r"[,;\s]+", text.strip(",; ")))))
    if VULKAN in gpus and len(gpus) > 1:
        raise Int8CudaError("one file cannot be for both Vulkan and CUDA. Compile one for each.")
    return gpus
