"""Where nvcc, the C++ compiler and CUTLASS are.

Not through cuda-pathfinder, which gives one nvcc where we must choose among several.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..support.errors import Int8CudaError
from ..support.gpu import driver_cuda_version
from ..support.tvm_version import package_folder

OLDEST_CUDA = (12, 3)  # the first to keep programmatic dependent launch in a captured graph
_LIBRARY_FOLDERS = ("lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, ...]
    runtime_archive: Path


def _wheel_roots() -> Iterator[Path]:
    for folder in sys.path:
        yield from sorted(Path(folder, "nvidia").glob("cu*"))


def _system_roots() -> Iterator[Path]:
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ)
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")


def in_library_folders(root: Path, name: str) -> Path | None:
    return next((p for folder in _LIBRARY_FOLDERS if (p := root / folder / name).exists()), None)


def _toolkit_at(root: Path) -> Toolkit | None:
    nvcc, archive = root / "bin/nvcc", in_library_folders(root, "libcudart_static.a")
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


def find_cutlass() -> Path:
    return package_folder("cutlass_library", "nvidia-cutlass") / "source/include"
