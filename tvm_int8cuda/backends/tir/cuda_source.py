"""From a scheduled TIR function to a kernel with the same C launcher as every other."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ...problems import Gemm
from ...support.gpu import Gpu
from ...toolchain.cache import digest
from ...toolchain.tvm_source import (
    WMMA_LOWERING,
    source_only,
    with_mixed_dp4a,
    with_private_helpers,
)
from ..base import Kernel


def _column_sums(b: np.ndarray) -> np.ndarray:
    return b.sum(-1, "int32")


def _launch_of(function: Any, target: Any) -> tuple[list[str], dict[str, int]]:
    """The buffers that the kernel takes, and its grid, block and shared memory."""
    bound = tvm.tirx.transform.BindTarget(target)(tvm.IRModule({"main": function}))
    lowered = tvm.tirx.get_default_tir_pipeline(target)[0](bound)
    calls = []

    def note(call: Any) -> None:
        if getattr(call.op, "name", "") == "tirx.call_ffi_kernel":
            calls.append(call)

    tvm_ffi.structural_walk(lowered["main"].body, (tvm.ir.Call, note))
    kernel = lowered["main_kernel"]
    extents = [int(extent) for extent in list(calls[0].args)[1 + len(kernel.params) :]]
    launch = dict(zip(map(str, kernel.attrs["tirx.kernel_launch_params"]), extents, strict=True))
    return [parameter.name.removesuffix("_ptr") for parameter in kernel.params], launch


def as_kernel(function: Any, problem: Gemm, gpu: Gpu) -> Kernel:
    target = tvm.target.Target({"kind": "cuda", "arch": gpu.name}, host="cuda_host")
    with tvm.transform.PassContext(config=WMMA_LOWERING), source_only():
        source = tvm.tirx.build(function, target).imports[0].inspect_source("cuda")
        buffers, launch = _launch_of(function, target)
    name = f"generated_{digest(source)}"
    keys = ("blockIdx.x", "threadIdx.x", "threadIdx.y")
    numbers: list[int | str] = [
        *(launch.get(key, 1) for key in keys),
        launch.get("tirx.use_dyn_shared_memory", 0),
    ]
    numbers += [f"&Arguments::{buffer}" for buffer in buffers]
    return Kernel(
        problem,
        "tir/launch_generated.cuh",
        f"launch_generated<{name}, {', '.join(map(str, numbers))}>",
        generated=with_private_helpers(with_mixed_dp4a(source.replace("main_kernel", name))),
        pack=_column_sums if "packed" in buffers else None,
    )
