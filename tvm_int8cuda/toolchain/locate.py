"""Where nvcc, the C++ compiler and CUTLASS are.

Not through cuda-pathfinder, which gives one nvcc where we must choose among several.
"""

import functools
import os
import platform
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
INSTALL_TOOLKIT = 'pip install --upgrade "cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]>=13.2,<14"'
# These versions of glibc declare math functions in a way that earlier toolkits' headers clash with.
_GLIBC_NEEDS = {(2, 41): (13, 0), (2, 42): (13, 2)}
_RUNTIME = "libcudart_static.a"
_LIBRARY_FOLDERS = ("lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, ...]
    runtime_archive: Path
    arches: frozenset[int]  # the GPUs that it compiles for

    @property
    def name(self) -> str:
        return "CUDA " + ".".join(map(str, self.version[:2]))

    @property
    def suits_driver(self) -> bool:
        """Its machine code runs on any driver for the same major version."""
        return self.version[0] <= (driver_cuda_version() or self.version)[0]

    @property
    def suits_glibc(self) -> bool:
        """False may be wrong, as some distributions patch the headers."""
        glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
        return all(glibc < since or self.version >= cuda for since, cuda in _GLIBC_NEEDS.items())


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


@functools.cache
def _toolkit_at(root: Path) -> Toolkit | None:
    nvcc = root / "bin/nvcc"
    if not (os.access(nvcc, os.X_OK) and (archive := in_library_folders(root, _RUNTIME))):
        return None
    banner, listed = (
        subprocess.run([nvcc, flag], capture_output=True, text=True, check=False).stdout
        for flag in ("--version", "--list-gpu-arch")
    )
    match = re.search(r"V(\d+)\.(\d+)\.(\d+)", banner)
    version = tuple(map(int, match.groups())) if match else (0,)
    arches = frozenset(map(int, re.findall(r"compute_(\d+)", listed)))
    return Toolkit(nvcc, version, archive, arches) if version >= OLDEST_CUDA else None


@functools.cache
def find_toolkit(arch: int | None = None) -> Toolkit:
    """The one that the user names; else the system's, unless one from NVIDIA's wheels suits better."""
    named = os.environ.get("TVM_INT8CUDA_TOOLKIT")
    roots = [Path(named)] if named else [*_system_roots(), *_wheel_roots()]
    found = [toolkit for root in dict.fromkeys(roots) if (toolkit := _toolkit_at(root))]
    if not found:
        raise Int8CudaError(
            f"no nvcc of CUDA {'.'.join(map(str, OLDEST_CUDA))} or later was found"
            f"{f' in {named} (TVM_INT8CUDA_TOOLKIT)' if named else ''}. Set CUDA_HOME, or run: "
            f"{INSTALL_TOOLKIT}"
        )
    if arch and all(arch not in toolkit.arches for toolkit in found):
        cure = "Set CUDA_HOME to a CUDA 12 toolkit." if arch < 75 else f"Run: {INSTALL_TOOLKIT}"
        raise Int8CudaError(f"{found[0].name} cannot compile for sm_{arch}. {cure}")
    able = [toolkit for toolkit in found if not arch or arch in toolkit.arches]
    return max(able, key=lambda toolkit: (toolkit.suits_driver, toolkit.suits_glibc))


def check_driver(arch: int | None = None) -> None:
    """Raises if the driver cannot run what would be built here."""
    if not (toolkit := find_toolkit(arch)).suits_driver:
        has = ".".join(map(str, driver_cuda_version() or ()))
        raise Int8CudaError(
            f"the NVIDIA driver is too old: it is for CUDA {has}, and nvcc is of {toolkit.name}. "
            "Update it to 580 or later, or set CUDA_HOME to a toolkit that suits it."
        )


def find_cxx() -> str:
    for name in (os.environ.get("CXX"), "g++", "c++", "clang++"):
        if name and (path := shutil.which(name)):
            return path
    raise Int8CudaError("no C++ compiler was found. Install g++, or set CXX.")


@functools.cache
def _banner(compiler: str) -> str:
    return subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout


def cxx_version() -> str:
    return _banner(find_cxx())


def find_cutlass() -> Path:
    return package_folder("cutlass_library", "nvidia-cutlass") / "source/include"
