"""The code generator that RunCodegen calls: from composite functions to one linked object."""

from collections.abc import Sequence
from typing import Any

import tvm

from ...backends.joining import units_of
from ...strategy.choice import Choice
from ...support.tracing import NO_DUMP, Dump
from ...toolchain.build import Unit, compile_units, link_object
from .. import dispatch
from ..faults import fault_check_unit
from .emit import CHOICE

_SUPPORT = (
    "int8cuda_run_graph",
    "int8cuda_new_graph_cache",
    "int8cuda_new_faults",
    "int8cuda_watch_faults",
)


def choices_of(functions: Sequence[Any]) -> dict[str, Choice]:
    """By the name of the packed function."""
    return {str(f.attrs["global_symbol"]): Choice.loads(str(f.attrs[CHOICE])) for f in functions}


def support_units(arch: int) -> list[Unit]:
    support = Unit('#include "codegen/relax/vm_support.cuh"\n', arch, ("tvm_ffi",), host_only=True)
    return [support, fault_check_unit(arch)]


def kernel_units(choices: dict[str, Choice], arch: int, model: str = "") -> list[Unit]:
    distinct = {dispatch.name_of(choice): choice for _, choice in sorted(choices.items())}
    source = '#include "codegen/relax/binding.cuh"\n' + "".join(
        map(dispatch.dispatcher, distinct.values())
    )
    for name, choice in sorted(choices.items()):
        source += (
            f"static constexpr auto {name} = {dispatch.name_of(choice)};\nINT8CUDA_BIND({name})\n"
        )
    kernels = [kernel for choice in distinct.values() for kernel in choice.all_kernels]
    units = list(units_of(kernels, next(iter(choices.values())).gpu).values()) if choices else []
    bindings = Unit(source + model, arch, ("tvm_ffi",), host_only=True)
    return [*units, bindings] if units or model else []


def external_modules(
    units: Sequence[Unit], names: Sequence[str], dump: Dump = NO_DUMP
) -> list[Any]:
    linked = link_object(compile_units(units, dump))
    # With no LLVM module among them, exporting would spell the weights out as C source.
    nothing = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)).with_attr(
        "global_symbol", "int8cuda_anchor"
    )
    return [
        tvm.tirx.build(nothing, "llvm"),
        tvm.runtime.load_static_library(str(linked), [*names, *_SUPPORT]),
    ]


def generate(functions: Sequence[Any]) -> list[Any]:
    """For a pipeline other than ours, which builds these with everything else in one go."""
    choices = choices_of(functions)
    arch = next(iter(choices.values())).gpu.arch
    return external_modules([*kernel_units(choices, arch), *support_units(arch)], list(choices))
