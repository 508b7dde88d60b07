"""Calling a kernel from TIR, with the kernel carried along inside the built module.

So whatever builds, exports or uploads the module, AutoTVM's builders and runners included, needs no
linking step. TVM's pragma import_llvm does the carrying.
"""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm import tir

from ...strategy.choice import Choice
from ...toolchain.build import Unit, compile_units, link_library
from ...toolchain.cache import cache_folder, cached, digest
from .. import dispatch

_LOADER = Path(__file__).with_name("loader.ll")
_ESCAPES = [f"\\{byte:02X}" for byte in range(256)]


def units(choice: Choice) -> list[Unit]:
    entry = (
        '#include "toolchain/cuda/launch.cuh"\n'
        f"{dispatch.dispatcher(choice)}"
        "INT8CUDA_EXPORT Status entry(void* const* arguments, void* stream) {\n"
        f"  return {dispatch.name_of(choice)}(arguments, nullptr, stream);\n}}\n"
    )
    return [choice.kernels[0].unit(choice.gpu), Unit(entry, choice.gpu.arch)]


def _name(choice: Choice) -> str:
    return "int8cuda_" + digest(*(unit.name for unit in units(choice)), _LOADER.read_text())


def build(choice: Choice) -> None:
    """Makes the file that `call` refers to. Apart, as TVM asks for calls that it then discards."""

    def write(path: Path) -> None:
        image = link_library(compile_units(units(choice))).read_bytes()
        count = (
            len(choice.problem.inputs)
            + bool(choice.kernels[0].pack)
            + len(dispatch.results(choice))
        )
        stores = (
            f"  %slot{i} = getelementptr [{count} x i8*], [{count} x i8*]* %arguments, i32 0, i32 {i}\n"
            f"  store i8* %argument{i}, i8** %slot{i}"
            for i in range(count)
        )
        text = string.Template(_LOADER.read_text()).substitute(
            name=_name(choice),
            size=len(image),
            image="".join(map(_ESCAPES.__getitem__, image)),
            count=count,
            parameters=", ".join(f"i8* %argument{i}" for i in range(count)),
            stores="\n".join(stores),
        )
        path.write_text(text)

    cached(f"{_name(choice)}.ll", write)


def call(builder: Any, choice: Choice, pointers: Sequence[Any]) -> None:
    """Emits the launch, on TVM's stream. `pointers` are in the order of codegen/dispatch.py."""
    name = _name(choice)
    builder.scope_attr(0, "pragma_import_llvm", tir.StringImm(str(cache_folder() / f"{name}.ll")))
    stream = tir.Call("handle", "tir.tvm_call_packed", [tir.StringImm("runtime.get_cuda_stream")])
    status = builder.let("status", tir.call_extern("handle", name, stream, *pointers))
    with builder.if_scope(tir.Not(tir.isnullptr(status))):
        builder.emit(tir.call_extern("int32", "TVMAPISetLastError", status))
        builder.emit(tir.tvm_throw_last_error())
