"""Where a command runs a model: what --device and --arch say together."""

from ..support.errors import Int8CudaError
from ..support.gpu import VULKAN, Gpu, choose_gpu, require_device
from .compile import registered_tvm


def gpu_for(device: str | None, arch: str | None) -> Gpu:
    """What to compile for."""
    gpu = choose_gpu(arch or (VULKAN.name if device == "vulkan" else None), or_default=True)
    require_match(device, gpu, f"--arch is {gpu.name}")
    return gpu


def require_match(device: str | None, gpu: Gpu, cause: str) -> None:
    if device not in (None, "cpu") and (device == "vulkan") != gpu.is_vulkan:
        raise Int8CudaError(f"{cause}, which cannot run on --device {device}. Leave that out.")


def device_name(gpu: Gpu, cure: str) -> str:
    """Of the device that runs code for `gpu`. `cure` is for a machine without CUDA."""
    if not gpu.is_vulkan:
        return require_device(cure).name
    registered_tvm()
    from ..vulkan.device import require_vulkan

    return f"{require_vulkan().device_name} under Vulkan"
