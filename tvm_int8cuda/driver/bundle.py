"""A folder with all that a C program needs to run a compiled model, but for NVIDIA's driver."""

import importlib.metadata
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..runtime.builds import builds_of
from ..runtime.container import FORMAT
from ..runtime.model import Model
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from ..support.tvm_version import package_folder
from ..toolchain.build import PACKAGE, Unit, compile_unit, run_tool
from ..toolchain.libraries import find_library, missing_library
from ..toolchain.locate import find_cxx, find_toolkit

_MOST_RANK = 8  # INT8CUDA_MAX_RANK
# What a model calls, and what that opens in turn: the files, and the wheel that has their licence.
_NVIDIA = {
    "cublas": ("libcublasLt.so.13", "nvidia-cublas"),
    "nvrtc": ("libnvrtc*.so.13*", "nvidia-cuda-nvrtc"),
    "cudnn": ("libcudnn*.so.9", "nvidia-cudnn-cu13"),
}


def _nvidia_libraries(names: Iterable[str]) -> dict[str, list[Path]]:
    """By their wheel."""
    found = {}
    for name in _NVIDIA if "cudnn" in names else names:
        if not (path := find_library(name).path):
            raise Int8CudaError(missing_library(name))
        pattern, wheel = _NVIDIA[name]
        found[wheel] = sorted(path.parent.glob(pattern))
    return found


def _licences(wheel: str) -> list[Path]:
    try:
        files = importlib.metadata.files(wheel) or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    found = [Path(str(x.locate())) for x in files if re.match("licen[cs]e|notice", x.name, re.I)]
    if found:
        return found
    # It is from the system's toolkit, or from a checkout of this package.
    other = (
        find_toolkit().nvcc.parents[1] / "EULA.txt"
        if "nvidia" in wheel
        else PACKAGE.parent / "LICENSE"
    )
    if not other.exists():
        raise Int8CudaError(f"the licence of {wheel} was not found. Run: pip install {wheel}")
    return [other]


def _newest(prefix: str, binaries: Iterable[bytes]) -> str:
    """The latest symbol version of that prefix which they need."""
    pattern = re.escape(prefix).encode() + rb"(\d+)"
    return f"{prefix}{max(int(n) for each in binaries for n in re.findall(pattern, each))}"


def _check(model: Model, path: PathLike) -> None:
    if model._description["format"] < FORMAT:
        raise Int8CudaError(
            f"{path} is from release 0.1, which has no C interface. Compile it again."
        )
    if model._gpu.is_vulkan:
        raise Int8CudaError(f"{path} is for Vulkan, which has no C interface. Compile it for CUDA.")
    if any(build.needs_relay for build in builds_of(model._description)):
        raise Int8CudaError(
            f"{path} has kernels that only TVM 0.19 can launch. Compile it with today's TVM."
        )
    for name, info in (model.inputs | model.outputs).items():
        if len(info.shape) > _MOST_RANK:
            raise Int8CudaError(
                f"{name!r} has more than {_MOST_RANK} axes. Reshape it in the model."
            )


def _fill(folder: Path, model: Model) -> str:
    libraries = _nvidia_libraries({name for x in model._reports for name in x["libraries"]})
    small = [folder / "libint8cuda.so"]
    if model._description["runtime"] == "relax":
        small.append(package_folder("tvm_ffi", "apache-tvm-ffi") / "lib/libtvm_ffi.so")
        libraries["apache-tvm-ffi"] = small[1:]
    copied = [shutil.copyfile(x, folder / x.name).name for each in libraries.values() for x in each]
    # The CUDA runtime and parts of CUTLASS are inside the model.
    for wheel in ("tvm-int8cuda", "nvidia-cuda-runtime", "nvidia-cutlass", *libraries):
        (folder / "licenses").mkdir(exist_ok=True)
        texts = (path.read_bytes() for path in _licences(wheel))
        (folder / "licenses" / f"{wheel}.txt").write_bytes(b"\n\n".join(texts))
    model.save(folder / "model.so")
    shutil.copyfile(PACKAGE / "runtime/c/int8cuda.h", folder / "int8cuda.h")

    builds = builds_of(model._description)
    source = '#include "runtime/c/library.cuh"\n'
    built = compile_unit(Unit(source, builds[0].arch, host_only=True))
    # It names the others, so that they are loaded from this folder before the model asks for them.
    others = ["-L.", "-Wl,--no-as-needed", *(f"-l:{name}" for name in copied), "-Wl,--as-needed"]
    flags = ["-shared", "-s", "-Wl,-soname,libint8cuda.so,-rpath,$ORIGIN", *others, "-ldl"]
    run_tool([find_cxx(), built, *flags, "-o", "libint8cuda.so"], folder)

    whole = (folder / "model.so").read_bytes()
    code = [whole[start : start + size] for each in builds for start, _, size in each.extents]
    code += [path.read_bytes() for path in small]
    glibc, cxx = _newest("GLIBC_2.", code).removeprefix("GLIBC_"), _newest("GLIBCXX_3.4.", code)
    needs = (
        f"It needs NVIDIA's driver, glibc {glibc} or later, and a libstdc++ that has {cxx}.\n"
        f"It runs on {', '.join(each['arch'] for each in model._reports)}."
    )
    (folder / "README.txt").write_text(
        f"model.so is a compiled model, and int8cuda.h says how to run it.\n{needs}\n\n"
        "    cc main.c -I. -L. -lint8cuda -Wl,-rpath,'$ORIGIN' -o main\n"
    )
    return needs


def write_bundle(path: PathLike, output: PathLike) -> str:
    """Gives what it needs of the machine that runs it."""
    model, target = Model(path), Path(output).resolve()
    _check(model, path)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Int8CudaError(f"{output} exists, and is not an empty folder. Give a new name.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            (folder := Path(scratch, "bundle")).mkdir()
            needs = _fill(folder, model)
            folder.replace(target)
    except OSError as error:
        raise Int8CudaError(
            f"cannot write {output}: {error.strerror}. Check the path and the free space."
        ) from error
    return needs
