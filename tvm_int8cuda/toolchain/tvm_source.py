"""Getting CUDA source from TVM 0.27 that nvcc takes. Each workaround has a test of its fault."""

import contextlib
import math
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm.backend.cuda import export_cuda_host

_ENVIRONMENT = threading.RLock()
_WORDS = {"s32": "int", "u32": "unsigned"}
_FORCE_FALLBACK = "TVM_COMPILE_FORCE_FALLBACK"

# StorageRewrite lends an int8 shared buffer to an int32 one, which LowerIntrin then rejects.
WMMA_LOWERING = {"tirx.use_async_copy": True, "tirx.disable_storage_rewrite": True}


@contextlib.contextmanager
def source_only() -> Iterator[None]:
    """Has TVM generate CUDA source and stop.

    With a GPU it would compile the source with fast math, whose division misrounds quantization;
    without one it would not compile it at all. We compile it ourselves in both cases.
    """
    with _ENVIRONMENT:
        before = os.environ.get(_FORCE_FALLBACK)
        os.environ[_FORCE_FALLBACK] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_FORCE_FALLBACK]
            else:
                os.environ[_FORCE_FALLBACK] = before


def with_mixed_dp4a(source: str) -> str:
    """TVM calls __dp4a with signed and unsigned operands mixed, which CUDA does not declare."""
    overloads = "".join(
        f"static __device__ int mixed_dp4a({_WORDS[a]} a, {_WORDS[b]} b, int c) {{ "
        f'asm("dp4a.{a}.{b} %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c; }}\n'
        for a in _WORDS
        for b in _WORDS
    )
    return (
        overloads + source.replace("+ __dp4a(", "+ mixed_dp4a(") if "__dp4a(" in source else source
    )


def with_private_helpers(source: str) -> str:
    """TVM's helpers for fp16 have external linkage, so two of its sources cannot share a library."""
    return re.sub(r"^(?=(__host__ )?__device__ )", "static ", source, flags=re.MULTILINE)


def with_our_launches(source: str) -> str:
    """Has TVM's host code launch as ours does, so that a CUDA graph can be made without a capture."""
    source = source.replace("return cudaLaunchKernelEx(", "return int8cuda::enqueue(")
    return f'#include "toolchain/cuda/launch.cuh"\n{source}'


@dataclass(frozen=True)
class Launch:
    parameters: list[str]
    extents: dict[str, Any]  # by thread axis, and the dynamic shared memory
    static_bytes: int


def launches_of(function: Any, target: Any) -> list[Launch]:
    """Lowers a scheduled function, and raises what TVM raises if it cannot."""
    target = target.with_host("cuda_host")
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    lowering, _, finish = tvm.tirx.get_default_tir_pipeline(target)
    lowered = lowering(tvm.tirx.transform.BindTarget(target)(module))
    found = []

    def note(call: Any) -> None:
        if getattr(call.op, "name", "") != "tirx.call_ffi_kernel":
            return
        name, sizes = call.args[0].value, []
        kernel = finish()(tvm.IRModule({name: lowered[name]}))[name]
        tvm_ffi.structural_walk(
            kernel.body, (tvm.tirx.AllocBuffer, lambda a: sizes.append(a.buffer))
        )
        own = (extent for b in sizes if b.scope() == "local" for extent in b.shape)
        if not all(isinstance(extent, tvm.tirx.IntImm) for extent in own):
            raise ValueError("a thread's array has a free size, which no generator can write")
        static = sum(
            math.prod(map(int, b.shape)) * tvm.DataType(str(b.dtype)).itemsize
            for b in sizes
            if b.scope() == "shared"
        )
        keys = map(str, kernel.attrs["tirx.kernel_launch_params"])
        extents = dict(zip(keys, list(call.args)[1 + len(kernel.params) :], strict=True))
        found.append(Launch([parameter.name for parameter in kernel.params], extents, static))

    tvm_ffi.structural_walk(lowered["main"].body, (tvm.ir.Call, note))
    return found


def with_light_host(source: str) -> str:
    """Quick to compile, and launching nothing for an empty tensor, where TVM would run one block."""
    for old, new in (
        ("<tvm/ffi/extra/cuda/device_guard.h>", '"toolchain/cuda/device_scope.cuh"'),
        ("<tvm/ffi/function.h>", "<tvm/ffi/c_api.h>"),  # nvcc takes seconds to read the C++ headers
        ("TVM_FFI_SAFE_CALL_BEGIN();", ""),  # nothing in this code throws
        ("TVM_FFI_SAFE_CALL_END();", ""),
        ("tvm::ffi::CUDADeviceGuard ", "int8cuda::DeviceScope "),
    ):
        source = source.replace(old, new)
    return re.sub(r"^ *if \((cuda_dim\w*) == 0\) \1 = 1;\n", "", source, flags=re.MULTILINE)


def cuda_source_with_host(functions: Any, target: Any, is_entry: bool = False) -> str:
    """Kernels and their packed functions as one translation unit that links beside TVM's own."""
    with source_only():
        source = export_cuda_host(tvm.tirx.build(functions, target.with_host("cuda_host")))
    source = with_our_launches(with_light_host(source))
    # The generated source defines what must exist once in a library, and TVM's export adds it too.
    if is_entry:
        return source
    source = source.replace("void* __tvm_ffi__library_ctx = NULL;", "")
    return source.replace("TVM_DLL int32_t __tvm_ffi_main(", "int32_t int8cuda_unused_main(")
