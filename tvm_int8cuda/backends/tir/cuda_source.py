"""From a scheduled TIR function to a kernel with the same C launcher as every other."""

from typing import Any

import numpy as np
import tvm

from ...problems import Gemm
from ...support.gpu import Gpu
from ...toolchain.cache import digest
from ...toolchain.tvm_source import (
    WMMA_LOWERING,
    launches_of,
    source_only,
    with_mixed_dp4a,
    with_private_helpers,
)
from ..base import Kernel


def _column_sums(b: np.ndarray) -> np.ndarray:
    return b.sum(-1, "int32")


def as_kernel(function: Any, problem: Gemm, gpu: Gpu) -> Kernel:
    target = tvm.target.Target({"kind": "cuda", "arch": gpu.name}, host="cuda_host")
    with tvm.transform.PassContext(config=WMMA_LOWERING), source_only():
        source = tvm.tirx.build(function, target).imports[0].inspect_source("cuda")
        (found,) = launches_of(function, target)
    buffers = [parameter.removesuffix("_ptr") for parameter in found.parameters]
    launch = {key: int(extent) for key, extent in found.extents.items()}
    name = f"generated_{digest(source)}"
    keys = ("blockIdx.x", "threadIdx.x", "threadIdx.y")
    extents = ", ".join(str(launch.get(key, 1)) for key in keys)
    members = ", ".join(f"&Arguments::{buffer}" for buffer in buffers)
    return Kernel(
        problem,
        "tir/launch_generated.cuh",
        f"launch_generated<{name}, {extents}, kSharedBytes, {members}>",
        shared_bytes=launch.get("tirx.use_dyn_shared_memory", 0),
        recordable=False,
        generated=with_private_helpers(with_mixed_dp4a(source.replace("main_kernel", name))),
        pack=_column_sums if "packed" in buffers else None,
    )
