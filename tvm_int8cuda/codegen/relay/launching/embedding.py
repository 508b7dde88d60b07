"""Running a command list from TIR, with its kernels carried along inside the built module.

So whatever builds, exports or uploads the module, AutoTVM's builders and runners included, needs no
linking step. TVM's pragma import_llvm does the carrying.
"""

import logging
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import autotvm, tir

from ....support.names import NAME
from ....support.tracing import log
from ....toolchain.build import compile_units, link_library
from ....toolchain.cache import cache_folder, cached, digest
from .commands import CommandList

_LOADER = Path(__file__).with_name("loader.ll")
_ESCAPES = [f"\\{byte:02X}" for byte in range(256)]
_RUN = f"tir.{NAME}_run_commands"


def _name_of(command_list: CommandList) -> str:
    units = (unit.name for unit in command_list.units())
    return f"{NAME}_{digest(*units, command_list.text(), _LOADER.read_text())}"


def _build(command_list: CommandList) -> str:
    name, count = _name_of(command_list), command_list.arguments

    def write(path: Path) -> None:
        library = link_library(compile_units(command_list.units()))
        image, text = library.read_bytes(), command_list.text()
        stores = (
            f"  %slot{i} = getelementptr [{count} x i8*], [{count} x i8*]* %arguments, i32 0, i32 {i}\n"
            f"  store i8* %argument{i}, i8** %slot{i}"
            for i in range(count)
        )
        filled = string.Template(_LOADER.read_text()).substitute(
            name=name,
            library=f"{NAME}_{library.stem}",
            size=len(image),
            image="".join(map(_ESCAPES.__getitem__, image)),
            text=text,
            length=len(text) + 1,
            count=count,
            parameters=", ".join(f"i8* %argument{i}" for i in range(count)),
            stores="\n".join(stores),
        )
        path.write_text(filled)

    cached(f"{name}.ll", write)
    return name


def _lower(run: Any) -> Any:
    """nvcc runs only here, as TVM and its tuners ask for many schedules that they never build."""
    command_list, *arguments = run.args
    level = log.level
    if autotvm.GLOBAL_SCOPE.in_tuning and not level:
        log.setLevel(logging.WARNING)  # a builder's processes would print every command
    try:
        return tir.call_extern("handle", _build(CommandList.loads(command_list.value)), *arguments)
    finally:
        log.setLevel(level)


tvm.ir.register_op_attr(_RUN, "TCallEffectKind", tir.CallEffectKind.Opaque)
tvm.ir.register_intrin_lowering(_RUN, "default", f=_lower)


def call(builder: Any, command_list: CommandList, pointers: Sequence[Any]) -> None:
    """Emits the launches, on TVM's stream."""
    file = cache_folder() / f"{_name_of(command_list)}.ll"
    builder.scope_attr(0, "pragma_import_llvm", tir.StringImm(str(file)))
    stream = tir.Call("handle", "tir.tvm_call_packed", [tir.StringImm("runtime.get_cuda_stream")])
    arguments = [tir.StringImm(command_list.dumps()), stream, *pointers]
    status = builder.let("status", tir.Call("handle", _RUN, arguments))
    with builder.if_scope(tir.Not(tir.isnullptr(status))):
        builder.emit(tir.call_extern("int32", "TVMAPISetLastError", status))
        builder.emit(tir.tvm_throw_last_error())
