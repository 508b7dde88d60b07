"""What `import tvm` runs. It registers names, and leaves all imports to their first use."""

import functools
import sys
from typing import Any

NAME = "int8cuda"


def _pipeline(**options: Any) -> Any:
    from .relax.pipeline import pipeline

    return pipeline(**options)


def _generate(functions: Any, options: Any, constant_names: Any) -> Any:
    from .relax.codegen import generate

    return generate(functions)


@functools.cache
def register() -> None:
    tvm = sys.modules["tvm"]
    if hasattr(tvm, "relax") and NAME not in tvm.relax.pipeline.PIPELINE_MAP:
        tvm.relax.register_pipeline(NAME)(_pipeline)
        tvm.register_global_func(f"relax.ext.{NAME}", _generate)
