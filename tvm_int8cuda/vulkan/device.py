"""This machine's Vulkan device, whether TVM's own runtime or ours gives it."""

from typing import Any

import tvm

from ..problems.kinds.norm import index_error
from ..support.errors import Int8CudaError

NO_DOT_NOTE = (
    "has no integer dot product, so int8 products use plain multiplications: as exact, but slower. "
    "Every driver for Vulkan 1.3 has it."
)


def require_vulkan(index: int = 0) -> Any:
    device = tvm.vulkan(index)
    # Our runtime answers this with an error that names what to install.
    if not (device.device_name and device.exist):
        raise Int8CudaError("no Vulkan device was found. Install your GPU's Vulkan driver.")
    return device


def has_dot_product(device: Any) -> bool:
    ask = tvm.get_global_func("device_api.vulkan.get_target_property")
    return bool(ask(device, "supports_integer_dot_product"))


def checked_indices(indices: Any, rows: int) -> Any:
    """Called by a model before each lookup, as a shader has no way to fail its call."""
    values = indices.numpy()
    for index in (int(values.min()), int(values.max())) if values.size else ():
        if not -rows <= index < rows:
            raise index_error(index, rows)
    return indices
