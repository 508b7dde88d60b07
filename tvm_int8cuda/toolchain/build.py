"""Compiling CUDA sources in parallel, and linking them so that they need only a driver."""

import functools
import importlib.metadata
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ..support.errors import Int8CudaError
from ..support.gpu import Gpu
from ..support.tracing import NO_DUMP, Dump, log, phase
from ..support.tvm_version import package_folder
from .cache import cached, digest, is_cached
from .libraries import find_library, missing_library
from .locate import INSTALL_TOOLKIT, Toolkit, cxx_version, find_cutlass, find_cxx, find_toolkit

PACKAGE = Path(__file__).resolve().parent.parent
# No fast math: quantization needs correctly rounded division. Symbols are hidden so that two
# models in one process never share a kernel's static state.
_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-w"),
    "-Xcompiler=-fPIC,-fvisibility=hidden",
)
_built_by: dict[Path, Toolkit] = {}  # an object needs the CUDA runtime of its own toolkit


class ToolError(Int8CudaError):
    """A compiler or linker refused its input."""


@dataclass(frozen=True)
class Unit:
    """One translation unit."""

    source: str
    arch: int
    libraries: tuple[str, ...] = ()  # whose headers it includes: cublas, cudnn or tvm_ffi
    machine: int | None = None  # assemble for this later GPU, to test an older path on it
    host_only: bool = False  # plain C++, which compiles in half the time

    @property
    def toolkit(self) -> Toolkit:
        return find_toolkit(self.machine or self.arch)

    @property
    def flags(self) -> list[str]:
        virtual = "90a" if self.arch == 90 else self.arch
        # Machine code only: the driver may be too old for this toolkit's PTX.
        code = f"-gencode=arch=compute_{virtual},code=sm_{self.machine or virtual}"
        limit = f"-DINT8CUDA_SHARED_BYTES={Gpu(self.arch).shared_bytes}"
        language = ["-x", "c++"] if self.host_only else []
        return [*_FLAGS, *language, code, f"-DINT8CUDA_ARCH={self.arch}", limit]

    @property
    def headers(self) -> dict[Path, str]:
        """The text of each of our own that it includes."""
        return {header: _read(header) for header in sorted(_headers_of(self.source, PACKAGE))}

    @property
    def name(self) -> str:
        texts = self.headers.values()
        nvcc = f"{self.toolkit.version} {os.uname().machine}"
        versions = [nvcc, cxx_version(), *map(_version, ("cutlass", *self.libraries))]
        return digest(self.source, *self.flags, *texts, *versions) + ".o"

    def listing(self) -> str:
        return f"// nvcc {shlex.join(self.flags)}\n{self.source}"


@functools.cache
def _read(header: Path) -> str:
    return header.read_text()


@functools.cache
def _headers_of(source: str, folder: Path) -> frozenset[Path]:
    """Our own headers, which are the ones in quotes."""
    found: set[Path] = set()
    for name in re.findall(r'^#include "(.+)"', source, re.MULTILINE):
        header = (folder / name).resolve()
        found |= {header, *_headers_of(_read(header), header.parent)}
    return frozenset(found)


@functools.cache
def _version(library: str) -> str:
    if library == "cutlass":
        return _read(find_cutlass() / "cutlass/version.h")
    if library == "tvm_ffi":
        return importlib.metadata.version("apache-tvm-ffi")
    return find_library(library).soname


def _includes(library: str) -> list[Path]:
    if library == "tvm_ffi":
        root = package_folder("tvm_ffi", "apache-tvm-ffi")
        return [root / "include", root / "3rdparty/dlpack/include"]
    if include := find_library(library).include:
        return [include]
    raise Int8CudaError(missing_library(library))


def run_tool(command: Sequence[str | Path], folder: Path) -> None:
    log.info("%s", shlex.join(map(str, command)))
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    output = (done.stdout + done.stderr).strip()
    if "No space left" in output:
        raise Int8CudaError(f"the disk is full. Free some space in {folder.parent} and in TMPDIR.")
    if re.search(r"mathcalls\.h.*exception specification is incompatible", output):
        raise Int8CudaError(
            f"the CUDA headers of {command[0]} are too old for this system's glibc. "
            f"Run: {INSTALL_TOOLKIT}"
        )
    if done.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    if done.returncode:
        raise ToolError(f"{Path(command[0]).name} failed:\n{output[:3000]}")


def compile_unit(unit: Unit) -> Path:
    def build(built: Path) -> None:
        source = built.with_suffix(".cu")
        source.write_text(unit.source)
        # The toolkit's own headers must win over any that lie beside a library's.
        extra = [f"-Xcompiler=-idirafter,{p}" for name in unit.libraries for p in _includes(name)]
        includes = [f"-I{PACKAGE}", f"-I{find_cutlass()}", *extra]
        command = [
            str(unit.toolkit.nvcc),
            "-ccbin",
            find_cxx(),
            *unit.flags,
            *includes,
            "-c",
            source.name,
        ]
        run_tool([*command, "-o", built.name], built.parent)

    entry = cached(unit.name, build)
    _built_by[entry] = unit.toolkit
    return entry


def compile_units(units: Sequence[Unit], dump: Dump = NO_DUMP) -> list[Path]:
    for unit in units:
        dump.write(Path(unit.name).with_suffix(".cu").name, unit.listing)
    missing = [unit for unit in dict.fromkeys(units) if not is_cached(unit.name)]
    if missing:
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            built = pool.map(compile_unit, missing)
            with phase(f"nvcc on {len(missing)} files"):
                list(tqdm(built, "building kernels", len(missing), leave=False, disable=None))
        finally:
            pool.shutdown(cancel_futures=True)
    return [compile_unit(unit) for unit in units]


def _link(objects: Sequence[Path], suffix: str, before: list[str], after: list[str]) -> Path:
    inputs: list[Path] = [*dict.fromkeys(objects), _built_by[objects[0]].runtime_archive]

    def build(built: Path) -> None:
        run_tool([find_cxx(), *before, *inputs, *after, "-o", built], built.parent)

    return cached(
        digest(*(path.name for path in objects), str(inputs[-1]), *before) + suffix, build
    )


def link_object(objects: Sequence[Path]) -> Path:
    """One object with the CUDA runtime inside, so that any link command can take it."""
    return _link(objects, ".o", ["-r", "-nostdlib"], [])


def link_model(output: str, objects: Sequence[str], options: Sequence[str] = ()) -> None:
    """A compiled file, from the objects that TVM exports. It is not cached."""
    folder = Path(output).parent
    # Some of the C++ library's symbols, if exported, would keep the file from being unloaded.
    (folder / "exports").write_text("{ local: _Z*; };")
    flags = ["-ldl", "-lrt", "-lpthread", "-Wl,--version-script=exports"]
    flags.append("-Wl,--build-id=none")  # hashing the weights would be most of the link
    # From GCC 13 on, a header that includes <iostream> names this marker, which nothing calls. Left
    # undefined, it would keep the file from loading with an older libstdc++.
    flags.append("-Wl,--defsym=_ZSt21ios_base_library_initv=0")
    run_tool([find_cxx(), "-shared", "-fPIC", *objects, *options, *flags, "-o", output], folder)


def link_library(objects: Sequence[Path]) -> Path:
    return _link(objects, ".so", ["-shared", "-s"], ["-ldl", "-lrt", "-lpthread"])
