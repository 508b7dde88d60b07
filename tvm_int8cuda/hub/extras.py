"""Libraries that only some jobs need."""

import importlib
import importlib.util
from typing import Any

from ..support.errors import Int8CudaError


def require(module: str, job: str, extra: str) -> Any:
    if not importlib.util.find_spec(module.partition(".")[0]):
        raise Int8CudaError(
            f"{job} needs {module}, from the extra {extra!r}. "
            f'In the clone of tvm-int8cuda, run: pip install ".[{extra}]"'
        )
    return importlib.import_module(module)
