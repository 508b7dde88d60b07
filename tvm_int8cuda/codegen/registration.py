"""Telling TVM about us. Every `import tvm` runs this, so the imports wait for their first use."""

import sys
from typing import Any

from ..support.names import NAME
from ..support.tvm_version import is_relay_generation


def _pipeline(**options: Any) -> Any:
    from .relax.pipeline import pipeline

    return pipeline(**options)


def _generate(functions: Any, options: Any, constant_names: Any) -> Any:
    from .relax.codegen import generate

    return generate(functions)


def _run_reference(*arguments: Any) -> None:
    from .relax.composite import run_reference

    run_reference(*arguments)


def register() -> None:
    """TVM must be imported, or be importing us."""
    tvm = sys.modules["tvm"]
    if is_relay_generation():
        from .relay import hook, strategies, workarounds  # noqa: F401 - importing registers them
    elif hasattr(tvm, "relax") and NAME not in tvm.relax.pipeline.PIPELINE_MAP:
        tvm.relax.register_pipeline(NAME)(_pipeline)
        tvm.register_global_func(f"relax.ext.{NAME}", _generate)
        tvm.register_global_func(f"{NAME}.reference", _run_reference)
