"""Between TVM's targets and our own description of a GPU."""

from collections.abc import Sequence
from typing import Any

from ..support.gpu import VULKAN, Gpu, choose_gpu
from ..support.names import NAME
from ..toolchain.tvm_loader import import_tvm


def _cuda_fields(gpu: Gpu) -> dict[str, Any]:
    return {
        "kind": "cuda",
        "keys": [NAME, "cuda", "gpu"],
        "arch": gpu.name,
        "max_threads_per_block": 1024,
        "max_shared_memory_per_block": 48 * 1024,
    }


def _vulkan_fields(gpu: Gpu) -> dict[str, Any]:
    features = (
        *("int8", "int16", "int64", "float16", "8bit_buffer", "16bit_buffer"),
        *("storage_buffer_storage_class", "integer_dot_product"),
    )
    return {
        "kind": "vulkan",
        "keys": [NAME, "vulkan", "gpu"],
        "max_shared_memory_per_block": gpu.shared_bytes,
        **{f"supports_{feature}": True for feature in features},
    }


def make_target(gpu: Gpu, backends: Sequence[str] = ()) -> Any:
    fields = _vulkan_fields(gpu) if gpu.is_vulkan else _cuda_fields(gpu)
    if backends:  # TVM allows no new attributes, and this is its one open list
        fields["libs"] = [f"{NAME}.{name}" for name in backends]
    return import_tvm().target.Target(fields, host="llvm")


def backends_of(target: Any | None) -> list[str] | None:
    """Those that the target, or else the current one, allows; None for all."""
    libraries = map(str, getattr(_given_or_current(target), "attrs", {}).get("libs", ()))
    return [
        name.removeprefix(f"{NAME}.") for name in libraries if name.startswith(f"{NAME}.")
    ] or None


def _given_or_current(target: Any | None) -> Any:
    known = import_tvm().target.Target
    if target is None:
        return known.current(allow_none=True)
    return target if isinstance(target, known) else known(target)


def gpu_of(target: Any | None) -> Gpu:
    """With no target: the current one, else this machine's GPU, else sm_90."""
    target = _given_or_current(target)
    if target is None:
        return choose_gpu(None, or_default=True)
    return Gpu.named(str(target.attrs["arch"])) if target.kind.name == "cuda" else VULKAN
