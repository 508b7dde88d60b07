"""Convolutions in cuDNN's int8x32 layout, which only its descriptor API has on Hopper."""

from dataclasses import dataclass

import numpy as np

from ...problems import Conv2d, Epilogue, Product
from ...problems.base import BYTES
from ...support import dims
from ...support.gpu import Gpu
from ...toolchain.libraries import find_library, missing_library
from ..base import Backend, Config, Kernel, alignment, ceil_div, plain_int8_refusal, workspace_bytes
from ..source import C_TYPES, product_struct

VECTOR = 32
_SCRATCH_MEBIBYTES = 16  # for cuDNN's own tables, beyond its copies of the operands
_IN_CUDNN = ((), ("relu",), ("residual",), ("residual", "relu"))


@dataclass(frozen=True)
class Int8x32(Config):
    kind = "cudnn_int8x32"


def _whole_vectors(count: int) -> int:
    return ceil_div(count, VECTOR) * VECTOR


def _rounds_first(e: Epilogue) -> bool:
    return e.steps[:1] in (("as_int8",), ("as_uint8",)) or e.steps[:2] == ("clip", "round")


def _epilogue_refusal(e: Epilogue) -> str | None:
    if e.a_params or e.b_zero or e.row_scales:
        return "it takes neither scales found at run time nor zero points of the filters"
    if _rounds_first(e) and "bias" not in e.steps:
        return None
    if e.out_dtype not in BYTES or (e.residual_dtype or "int8") not in BYTES:
        return "its result and its residual are bytes"
    if e.steps not in _IN_CUDNN or e.table or e.out_scales:
        return "before it rounds, it can only add a residual and apply ReLU"
    return None


def _pack(filters: np.ndarray) -> np.ndarray:
    """Their sums, and then the filters as [filter, channels / 32, y, x, 32]."""
    count, rows, columns, channels = filters.shape
    wide = np.pad(filters, ((0, -count % VECTOR), (0, 0), (0, 0), (0, -channels % VECTOR)))
    vectors = wide.reshape(len(wide), rows, columns, -1, VECTOR).transpose(0, 3, 1, 2, 4)
    return np.concatenate(
        [x.ravel().view("uint8") for x in (wide.sum((1, 2, 3), "int32"), vectors)]
    )


class CudnnInt8x32(Backend[Conv2d, Int8x32]):
    name = "cudnn_int8x32"
    takes = (Product,)
    config_kinds = (Int8x32,)

    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if not isinstance(problem, Conv2d):
            return "it takes convolutions only"
        if reason := plain_int8_refusal(problem) or super().refusal(problem, gpu):
            return reason
        if not problem.constant_b or problem.b_dtype != "int8":
            return "it takes signed filters that are known at compile time"
        if problem.window.dilation != (1, 1):
            return "cuDNN has no dilation in this layout"
        if reason := _epilogue_refusal(problem.epilogue):
            return reason
        if not problem.per_tensor:
            return "cuDNN has one scale for the whole tensor here, and not one for each channel"
        return None if find_library("cudnn").include else missing_library("cudnn")

    def configs(self, problem: Conv2d, gpu: Gpu, typical: Conv2d) -> list[Int8x32]:
        return [Int8x32()]

    def kernel(self, problem: Conv2d, config: Int8x32, gpu: Gpu) -> Kernel:
        e, pixels = problem.epilogue, problem.extents[1]
        needs_pass = _rounds_first(e)
        channels, filters = _whole_vectors(problem.channels), _whole_vectors(problem.filters)
        image, out = problem.padded_pixels * channels, pixels * filters
        copies = dims.largest(image + 2 * out) + filters * problem.window.taps * channels
        scratch = _SCRATCH_MEBIBYTES + ceil_div(copies, 1 << 20)
        buffers = [
            image,
            out,
            out if e.residual_dtype and not needs_pass else 0,
            4 * pixels * problem.filters if needs_pass else 0,
            4 * filters,
            scratch << 20,
        ]
        is_unsigned = e.steps[0] == "as_uint8" if needs_pass else e.out_dtype == "uint8"
        values = {
            "Pass": needs_pass,
            "Clips": e.steps[:1] == ("clip",),
            "LeastByte": 0 if is_unsigned else -128,
            "Relu": not needs_pass and "relu" in e.steps,
            "Vector": alignment(problem.filters, 4),
            "ScratchMebibytes": scratch,
        }
        return Kernel(
            problem,
            "cudnn/conv_int8x32.cuh",
            "conv_int8x32<Config>",
            product_struct(e, {"Image": C_TYPES[problem.a_dtype]}, values),
            workspace_bytes(buffers),
            libraries=("cudnn",),
            recordable=False,
            prepares=True,
            finishes=True,
            pack=_pack,
        )
