"""Telling TVM about us. Every `import tvm` runs this, so the imports wait for their first use."""

import functools
import pkgutil
import sys
from typing import Any

from ..support.errors import Int8CudaError
from ..support.names import CHECKED_INDICES, NAME
from ..support.tvm_version import is_relay_generation

_VULKAN = {
    "target.build.vulkan": "module:build",
    "ffi.Module.load_from_bytes.vulkan": "runtime:load_module",
    "device_api.vulkan": "runtime:device_api",
    "device_api.vulkan.get_target_property": "runtime:target_property",
    CHECKED_INDICES: "device:checked_indices",
}


def _pipeline(**options: Any) -> Any:
    from .relax.pipeline import pipeline

    return pipeline(**options)


def _generate(functions: Any, options: Any, constant_names: Any) -> Any:
    from .relax.codegen import generate

    return generate(functions)


def _run_reference(*arguments: Any) -> None:
    from .relax.composite import run_reference

    run_reference(*arguments)


def _call_late(name: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"{__package__.partition('.')[0]}.vulkan.{name}")(*arguments)


def _supply_vulkan(tvm: Any) -> None:
    """Only what the installed TVM lacks."""
    for name, ours in _VULKAN.items():
        if not tvm.get_global_func(name, allow_missing=True):
            tvm.register_global_func(name, functools.partial(_call_late, ours))


def _make_default_for_our_targets(relax: Any) -> None:
    """TVM picks a default pipeline by the target's kind alone, and has no registry for that."""
    stock = relax.get_default_pipeline

    @functools.wraps(stock)
    def get_default_pipeline(target: Any) -> Any:
        return _pipeline() if NAME in target.keys else stock(target)

    relax.get_default_pipeline = relax.pipeline.get_default_pipeline = get_default_pipeline


def register() -> None:
    """A TVM with Relax must be imported, or be importing us."""
    if is_relay_generation():
        from .relay import hook, strategies, tvmc, workarounds  # noqa: F401 - they register

        return
    tvm = sys.modules["tvm"]
    # An error that passes through TVM's C++ keeps only its class's name.
    tvm.error.register_error(Int8CudaError.__name__, Int8CudaError)
    _supply_vulkan(tvm)
    if hasattr(tvm, "relax") and NAME not in tvm.relax.pipeline.PIPELINE_MAP:
        _make_default_for_our_targets(tvm.relax)
        tvm.relax.register_pipeline(NAME)(_pipeline)
        tvm.register_global_func(f"relax.ext.{NAME}", _generate)
        tvm.register_global_func(f"{NAME}.reference", _run_reference)
