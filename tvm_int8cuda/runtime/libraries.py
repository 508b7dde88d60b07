"""Loading NVIDIA's libraries from wherever they were installed, so that kernels find them by name."""

import ctypes
import functools

from ..errors import Int8CudaError
from ..toolchain.locate import find_library, missing_library

# cuDNN opens these itself, by name.
_NEEDS = {"cudnn": ("cublas", "nvrtc")}


@functools.cache
def load_library(name: str) -> None:
    library = find_library(name)
    try:
        for needed in _NEEDS.get(name, ()):
            if find_library(needed).path:
                load_library(needed)
        ctypes.CDLL(str(library.path or library.soname))
    except OSError as error:
        raise Int8CudaError(missing_library(name)) from error
