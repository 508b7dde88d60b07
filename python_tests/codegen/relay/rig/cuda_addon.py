"""Gives the CUDA-less wheel of TVM 0.19 CUDA, by compiling the runtime sources that it ships."""

import contextlib
import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
import tvm.contrib.nvcc

from tvm_int8cuda.toolchain.build import run_tool
from tvm_int8cuda.toolchain.cache import cached, digest
from tvm_int8cuda.toolchain.libraries import find_library
from tvm_int8cuda.toolchain.locate import find_cxx, find_toolkit

HERE, TVM = Path(__file__).parent, Path(tvm.__file__).parent
FOLDERS = (
    "include",
    "src",
    "3rdparty/dlpack/include",
    "3rdparty/dmlc-core/include",
    "3rdparty/compiler-rt",
)
FLAGS = (
    *("-std=c++17", "-O1", "-w", "-fPIC", "-DNDEBUG", "-DUSE_FALLBACK_STL_MAP=0"),
    "-DDMLC_USE_LOGGING_LIBRARY=<tvm/runtime/logging.h>",
)


def _load(sources, libraries):
    found = [find_library(name) for name in libraries]
    toolkit = find_toolkit().nvcc.parents[1] / "include"
    folders = [
        *(TVM / name for name in FOLDERS),
        HERE / "include",
        toolkit,
        *(x.include for x in found),
    ]
    for library in found:
        ctypes.CDLL(str(library.path), ctypes.RTLD_GLOBAL)

    def build(library):
        def compile_(source):
            run_tool(
                [find_cxx(), *FLAGS, *(f"-I{f}" for f in folders), "-c", source], library.parent
            )
            return source.stem + ".o"

        objects = list(ThreadPoolExecutor().map(compile_, sources))
        # libtvm.so has a CUDAModuleCreate of its own, which only says that CUDA is not enabled.
        run_tool(
            [find_cxx(), "-shared", "-Wl,-Bsymbolic-functions", *objects, "-o", library],
            library.parent,
        )

    library = cached(digest(*FLAGS, *(source.read_bytes() for source in sources)) + ".so", build)
    # Lazily, which ctypes cannot do: with no driver, the cu* symbols do not exist.
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    assert dlopen(bytes(library), os.RTLD_LAZY | os.RTLD_GLOBAL), f"cannot open {library}"


def _build_cuda(module, target):
    variables, functions = zip(*module.functions.items(), strict=True)
    source = str(tvm.get_global_func("cuda_addon.source")(list(variables), list(functions)))
    with target:
        binary = tvm.get_global_func("tvm_callback_cuda_compile")(source, target)
    return tvm.get_global_func("cuda_addon.module")(binary, "cubin", module, source)


def load():
    if tvm.get_global_func("target.build.cuda", allow_missing=True):
        return  # a real CUDA build
    os.environ["PATH"] += os.pathsep + str(find_toolkit().nvcc.parent)
    # Compiling needs no driver. CUDA is not started here, as RPC servers fork for each session.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    runtime = TVM / "src/runtime/cuda"
    _load(
        [runtime / "cuda_device_api.cc", runtime / "cuda_module.cc", HERE / "codegen_glue.cc"],
        ["cudart"],
    )
    tvm.register_func("target.build.cuda", _build_cuda)


def load_cublas():
    """TVM's own cuBLAS calls, for the stock baseline."""
    ctypes.CDLL(str(find_library("cublas").path.with_name("libcublas.so.13")), ctypes.RTLD_GLOBAL)
    _load(
        [TVM / f"src/runtime/contrib/cublas/{name}.cc" for name in ("cublas", "cublas_utils")],
        ["cublas"],
    )
