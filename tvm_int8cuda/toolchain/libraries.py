"""Finding NVIDIA's libraries, and loading them so that kernels can open them by name."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from ..support.errors import Int8CudaError
from .locate import in_library_folders

_SONAMES = {
    "cudart": "libcudart.so.13",
    "nvrtc": "libnvrtc.so.13",
    "cublas": "libcublasLt.so.13",
    "cudnn": "libcudnn.so.9",
}
_NEEDS = {"cudnn": ("cublas", "nvrtc")}  # cuDNN opens these itself, by name


@dataclass(frozen=True)
class Library:
    soname: str
    include: Path | None  # needed to compile
    path: Path | None  # None leaves it to the system's loader


@functools.cache
def find_library(name: str) -> Library:
    """The one beside the headers. pathfinder's own loader would settle for PyTorch's CUDA 12 one."""
    if not (include := find_nvidia_header_directory(name)):
        return Library(_SONAMES[name], None, None)
    beside = in_library_folders(Path(include).parent, _SONAMES[name])
    return Library(_SONAMES[name], Path(include), beside)


def missing_library(name: str) -> str:
    cure = f'Run: pip install "tvm-int8cuda[{name}]"'
    if name == "cudnn":  # no extra installs it, as its wheels for CUDA 12 and 13 share their files
        cure += ", and unless PyTorch has brought its cuDNN: pip install nvidia-cudnn-cu13"
    return f"{name} was not found. {cure}"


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
