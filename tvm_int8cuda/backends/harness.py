"""Running one kernel by itself, with no TVM: for the tuner, the tests and the benchmarks."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..problems import Arrays, Problem
from ..support.errors import Int8CudaError
from ..support.gpu import Gpu
from ..toolchain.build import Unit, compile_units, link_library
from ..toolchain.libraries import load_library
from .base import Kernel


def harness_unit(gpu: Gpu) -> Unit:
    return Unit('#include "backends/harness.cuh"\n', gpu.arch)


def build(kernel: Kernel, gpu: Gpu) -> Path:
    return link_library(compile_units([kernel.unit(gpu), harness_unit(gpu)]))


@dataclass(frozen=True)
class Call:
    """The arguments of int8cuda_measure."""

    buffers: list[np.ndarray | None]  # by slot
    byte_counts: np.ndarray
    sizes: np.ndarray
    outputs: Arrays

    @staticmethod
    def of(problem: Problem, kernel: Kernel, operands: Arrays) -> "Call":
        given = {name: np.ascontiguousarray(array) for name, array in operands.items()}
        if kernel.pack:
            given["packed"] = kernel.pack(given["b"])
        outputs = {name: np.empty(s.largest_shape, s.dtype) for name, s in problem.outputs.items()}
        counts = {name: array.nbytes for name, array in given.items()}
        counts |= {name: -array.nbytes for name, array in outputs.items()}
        return Call(
            [(given | outputs).get(slot) for slot in problem.slots],
            np.array([counts.get(slot, 0) for slot in problem.slots], "int64"),
            np.array([*problem.sizes.values()], "int64"),
            outputs,
        )


def run(
    library: Path, problem: Problem, kernel: Kernel, operands: Arrays, timed: bool = False
) -> tuple[Arrays, float]:
    """The kernel's outputs and, if `timed`, the seconds that it takes."""
    for name in kernel.libraries:
        load_library(name)
    loaded, call = ctypes.CDLL(str(library)), Call.of(problem, kernel, operands)
    pointers = np.array([0 if b is None else b.ctypes.data for b in call.buffers], "uint64")
    seconds = ctypes.c_double()
    loaded.int8cuda_measure.restype = ctypes.c_char_p
    failure = loaded.int8cuda_measure(
        loaded[kernel.name],
        ctypes.c_int64(len(pointers)),
        *(array.ctypes for array in (pointers, call.byte_counts, call.sizes)),
        ctypes.c_int64(kernel.workspace),
        ctypes.byref(seconds) if timed else None,
    )
    if failure:
        raise Int8CudaError(failure.decode())
    return call.outputs, seconds.value
