"""Int8 convolutions on cuDNN's graph API."""

import ctypes
import functools
from dataclasses import dataclass

import numpy as np

from ...problems import Conv2d, Epilogue, Product
from ...support.gpu import Gpu, devices
from ...toolchain.build import Unit, compile_unit, link_library
from ...toolchain.libraries import find_library, load_library, missing_library
from ..base import Backend, Config, Kernel, alignment, ceil_div, plain_int8_refusal, workspace_bytes
from ..source import arguments_struct, product_struct

LIBRARY_WORKSPACE = 16 << 20
MULTIPLE = 16  # of the channels and the filters that cuDNN's int8 tensor-core engines take
_FUSED = (
    Epilogue("int8"),
    Epilogue("int8", steps=("relu",)),
    Epilogue("int8", steps=("residual",), residual_dtype="int8"),
    Epilogue("int8", steps=("residual", "relu"), residual_dtype="int8"),
)


@dataclass(frozen=True)
class Engine(Config):
    kind = "cudnn"

    rank: int = 0  # in cuDNN's own order of preference
    fused: bool = False  # otherwise it gives int32, and the epilogue is one following kernel


def _widened(count: int) -> int:
    return ceil_div(count, MULTIPLE) * MULTIPLE


def _needs_widening(problem: Conv2d) -> bool:
    return bool(problem.channels % MULTIPLE or problem.filters % MULTIPLE)


def _needs_staging(problem: Conv2d) -> bool:
    uneven = problem.window.padding[:2] != problem.window.padding[2:]
    odd = problem.a_dtype == "uint8" or problem.channels % MULTIPLE > 0
    return uneven or odd or not problem.pads_with_zero


_PROBE = """#include "backends/cudnn/conv_cudnn.cuh"
INT8CUDA_EXPORT Status probe(const int64_t* sizes, int multiple, int stage,
                             int fused, int residual, int relu) {
  using namespace int8cuda;
  void* const no_tensors[sizeof(Arguments) / sizeof(void*)] = {};
  const CudnnMode mode{bool(fused), bool(residual), bool(relu)};
  return probe_cudnn(Arguments::from(no_tensors, sizes), multiple, stage, mode);
}
"""


@functools.cache
def _missing_engine(problem: Conv2d, gpu: Gpu, fused: bool) -> str | None:
    """Only the GPU itself can tell. Without it, a missing engine is an error at the first run."""
    if not devices() or devices()[0].gpu != gpu:
        return None
    load_library("cudnn")
    unit = Unit(arguments_struct(problem) + _PROBE, gpu.arch, ("cudnn",))
    probe = ctypes.CDLL(str(link_library([compile_unit(unit)]))).probe
    probe.restype, sizes = ctypes.c_char_p, np.array([*problem.largest().sizes.values()], "int64")
    steps = ("residual" in problem.epilogue.steps, "relu" in problem.epilogue.steps)
    failure = probe(sizes.ctypes, MULTIPLE, _needs_staging(problem), fused, *steps)
    return failure.decode() if failure else None


def _pack(filters: np.ndarray) -> np.ndarray:
    count, _, _, channels = filters.shape
    wide = np.pad(filters, ((0, -count % MULTIPLE), (0, 0), (0, 0), (0, -channels % MULTIPLE)))
    parts = [wide.sum((1, 2, 3), "int32"), *([wide] if wide.shape != filters.shape else [])]
    return np.concatenate([part.ravel().view("uint8") for part in parts])


class Cudnn(Backend[Conv2d, Engine]):
    name = "cudnn"
    takes = (Product,)
    config_kinds = (Engine,)

    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if reason := plain_int8_refusal(problem):
            return reason
        if not isinstance(problem, Conv2d):
            return "it takes convolutions only"
        if not gpu.has_int8_tensor_cores:
            return f"cuDNN 9 for CUDA 13 does not run on {gpu.name}"
        if problem.b_dtype != "int8":
            return "it takes signed filters only"
        if not problem.constant_b and (problem.a_dtype == "uint8" or _needs_widening(problem)):
            return "unsigned images and odd channel counts need filters known at compile time"
        return None if find_library("cudnn").include else missing_library("cudnn")

    def late_refusal(self, problem: Conv2d, gpu: Gpu) -> str | None:
        return None if self.configs(problem, gpu, problem) else _missing_engine(problem, gpu, False)

    def configs(self, problem: Conv2d, gpu: Gpu, typical: Conv2d) -> list[Engine]:
        can_fuse = (
            problem.epilogue in _FUSED
            and problem.a_dtype == "int8"
            and problem.filters % MULTIPLE == 0
        )
        modes = (True, False) if can_fuse else (False,)
        offered = [fused for fused in modes if not _missing_engine(problem, gpu, fused)]
        return [Engine(rank, fused) for fused in offered for rank in range(3)]

    def kernel(self, problem: Conv2d, config: Engine, gpu: Gpu) -> Kernel:
        shift, widen = problem.a_dtype == "uint8", _needs_widening(problem)
        stage = _needs_staging(problem)
        needs_pass = not config.fused and (shift or widen or problem.epilogue != Epilogue())
        buffers = [
            LIBRARY_WORKSPACE,
            4 * problem.extents[1] * _widened(problem.filters) if needs_pass else 0,
            problem.padded_pixels * _widened(problem.channels) if stage else 0,
        ]
        values = {
            "Rank": config.rank,
            "Fused": config.fused,
            "Relu": "relu" in problem.epilogue.steps,
            "Multiple": MULTIPLE,
            "Shift": shift,
            "StagedChannels": _widened(problem.channels) if stage else 0,
            "Widen": widen,
            "Pass": needs_pass,
            "Vector": alignment(problem.filters, 4),
        }
        return Kernel(
            problem,
            "cudnn/conv_cudnn.cuh",
            "conv_cudnn<Config>",
            product_struct(problem.epilogue, {}, values),
            workspace_bytes(buffers),
            libraries=("cudnn",),
            recordable=False,
            prepares=stage,
            finishes=needs_pass,
            pack=_pack if shift or widen else None,
        )
