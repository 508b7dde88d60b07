"""Every fault of TVM 0.27 that compiling steps around. Each has a test that shows the fault."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax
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


def returned_calls(function: Any) -> dict[Any, Any]:
    """The calls, by variable, from which a lowered function's result is put together."""
    values = {b.var: b.value for block in function.body.blocks for b in block.bindings}
    found, waiting = {}, list(relax.analysis.free_vars(function.body.body))
    while waiting:
        if (value := values.pop(var := waiting.pop(), None)) is not None:
            waiting.extend(relax.analysis.free_vars(value))
            if isinstance(value, relax.Call):
                found[var] = value
    return found


def rewrite_cuda_graph(module: Any) -> Any:
    """RewriteCUDAGraph, with each call's outputs in memory of their own.

    It keeps all storage from call to call, except that of outputs, which it loses track of at a
    reshape or a tuple's item. So while it runs, functions also return what lies behind those.
    """

    def returning(function: Any, result: Any, ty: Any) -> Any:
        body = relax.SeqExpr(function.body.blocks, result)
        return relax.Function(function.params, body, ty, function.is_pure, function.attrs)

    module = module.clone()
    functions = {name: f for name, f in module.functions_items() if isinstance(f, relax.Function)}
    for name, function in functions.items():
        behind = [var for var in returned_calls(function) if isinstance(var.ty, relax.TensorType)]
        widened = relax.Tuple([function.body.body, *behind])
        module[name] = returning(function, widened, relax.AnyType())
    module = relax.transform.RewriteCUDAGraph()(relax.transform.Normalize()(module))
    for name, function in functions.items():
        module[name] = returning(module[name], module[name].body.body.fields[0], function.ret_ty)
    return relax.transform.Normalize()(module)


def cuda_source_with_host(functions: Any, target: Any, is_entry: bool = False) -> str:
    """Kernels and their packed functions as one translation unit that links beside TVM's own."""
    with source_only():
        source = export_cuda_host(tvm.tirx.build(functions, target.with_host("cuda_host")))
    # The generated source defines what must exist once in a library, and TVM's export adds it too.
    if is_entry:
        return source
    source = source.replace("void* __tvm_ffi__library_ctx = NULL;", "")
    return source.replace("TVM_DLL int32_t __tvm_ffi_main(", "int32_t int8cuda_unused_main(")
