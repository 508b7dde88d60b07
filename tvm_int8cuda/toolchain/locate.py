"""Where nvcc, the C++ compiler, CUTLASS and NVIDIA's optional libraries are."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import Int8CudaError
from ..gpu import driver_cuda_version

OLDEST_CUDA = (12, 3)  # the first to keep programmatic dependent launch in a captured graph
_LIBRARY_FOLDERS = ("lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, ...]
    runtime_archive: Path


@dataclass(frozen=True)
class Library:
    soname: str
    include: Path | None  # needed to compile
    path: Path | None  # needed to run


def _wheel_roots() -> Iterator[Path]:
    for folder in sys.path:
        yield from sorted(Path(folder, "nvidia").glob("cu*"))


def _system_roots() -> Iterator[Path]:
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ)
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")


def _in_library_folders(root: Path, name: str) -> Path | None:
    return next((p for folder in _LIBRARY_FOLDERS if (p := root / folder / name).exists()), None)


def _toolkit_at(root: Path) -> Toolkit | None:
    nvcc, archive = root / "bin/nvcc", _in_library_folders(root, "libcudart_static.a")
    if not (archive and os.access(nvcc, os.X_OK)):
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    match = re.search(r"V(\d+)\.(\d+)\.(\d+)", banner.stdout)
    version = tuple(map(int, match.groups())) if match else (0,)
    return Toolkit(nvcc, version, archive) if version >= OLDEST_CUDA else None


@functools.cache
def find_toolkit() -> Toolkit:
    """The one that the user names, else the system's, else the one from NVIDIA's wheels."""
    named = os.environ.get("TVM_INT8CUDA_TOOLKIT")
    roots = [Path(named)] if named else [*_system_roots(), *_wheel_roots()]
    found = [toolkit for root in dict.fromkeys(roots) if (toolkit := _toolkit_at(root))]
    if not found:
        raise Int8CudaError(
            f"no nvcc of CUDA {'.'.join(map(str, OLDEST_CUDA))} or later was found"
            f"{f' in {named} (TVM_INT8CUDA_TOOLKIT)' if named else ''}. Set CUDA_HOME, or run: "
            'pip install "cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*"'
        )
    newest, _ = driver_cuda_version() or (sys.maxsize, 0)
    return next((toolkit for toolkit in found if toolkit.version[0] <= newest), found[0])


def find_cxx() -> str:
    for name in (os.environ.get("CXX"), "g++", "c++", "clang++"):
        if name and (path := shutil.which(name)):
            return path
    raise Int8CudaError("no C++ compiler was found. Install g++, or set CXX.")


def package_folder(package: str, requirement: str) -> Path:
    """Without importing the package."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise Int8CudaError(f"the package {package} is missing. Run: pip install {requirement}")
    return Path(spec.submodule_search_locations[0])


def find_cutlass() -> Path:
    return package_folder("cutlass_library", "nvidia-cutlass") / "source/include"


_LIBRARIES = {
    "cudart": ("cuda_runtime.h", "libcudart.so.13"),
    "nvrtc": ("nvrtc.h", "libnvrtc.so.13"),
    "cublas": ("cublasLt.h", "libcublasLt.so.13"),
    "cudnn": ("cudnn.h", "libcudnn.so.9"),
}


@functools.cache
def find_library(name: str) -> Library:
    header, soname = _LIBRARIES[name]
    roots = [*_wheel_roots(), *_system_roots(), Path("/usr")]
    includes = (
        root / folder for root in roots for folder in ("include", "include/x86_64-linux-gnu")
    )
    return Library(
        soname,
        next((folder for folder in includes if (folder / header).exists()), None),
        next(filter(None, (_in_library_folders(root, soname) for root in roots)), None),
    )


def missing_library(name: str) -> str:
    return f'{name} was not found. Run: pip install "tvm-int8cuda[{name}]"'
