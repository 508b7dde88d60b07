"""Between TVM's targets and our own description of a GPU."""

from typing import Any

from .generation import import_tvm
from .gpu import Gpu, choose_gpu
from .plugin import NAME


def make_target(gpu: Gpu) -> Any:
    fields = {
        "kind": "cuda",
        "keys": [NAME, "cuda", "gpu"],
        "arch": gpu.name,
        "max_threads_per_block": 1024,
        "max_shared_memory_per_block": 48 * 1024,
    }
    return import_tvm().target.Target(fields, host="llvm")


def gpu_of(target: Any | None) -> Gpu:
    """With no target: the current one, else this machine's GPU, else sm_90."""
    tvm = import_tvm()
    target = tvm.target.Target(target) if target else tvm.target.Target.current(allow_none=True)
    if target is None:
        return choose_gpu(None, or_default=True)
    return Gpu.named(str(target.attrs["arch"])) if target.kind.name == "cuda" else Gpu(0)
