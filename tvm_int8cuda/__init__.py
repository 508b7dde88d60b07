"""An Apache TVM plugin that makes int8 models fast on NVIDIA GPUs.

The names in __all__ are the whole public interface; docs/python.md describes them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .support.errors import Int8CudaError
from .support.names import __version__ as __version__
from .support.tvm_version import has_relay_compiler

if TYPE_CHECKING:
    from .api import (
        compile,
        inspect,
        partition_for_int8cuda,
        quantize,
        relay_from_onnx,
        target,
        tune,
        tuning_space,
    )
    from .runtime.model import Model, load
    from .serving.patch import patch_onnxruntime
    from .serving.session import InferenceSession
    from .text.model import TextModel

__all__ = [
    "InferenceSession",
    "Int8CudaError",
    "Model",
    "TextModel",
    "compile",
    "inspect",
    "load",
    "partition_for_int8cuda",
    "patch_onnxruntime",
    "quantize",
    "relay_from_onnx",
    "target",
    "tune",
    "tuning_space",
]
_HOMES = {
    "Model": ".runtime.model",
    "load": ".runtime.model",
    "InferenceSession": ".serving.session",
    "patch_onnxruntime": ".serving.patch",
    "TextModel": ".text.model",
}


def __getattr__(name: str) -> Any:
    # On first use, as every `import tvm` imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _HOMES.get(name, ".api")
    return getattr(importlib.import_module(module, __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# Later versions of TVM load their plugins themselves.
if has_relay_compiler():
    importlib.import_module(".plugin", __name__).register()
