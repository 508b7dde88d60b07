"""Which TVM is installed: a current one, with Relax, or 0.19, the last with Relay."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

from .errors import Int8CudaError

FFI_VERSION = "0.1.14.post1"  # as pinned in pyproject.toml


def package_folder(package: str, requirement: str) -> Path:
    """Without importing the package."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise Int8CudaError(f"the package {package} is missing. Run: pip install {requirement}")
    return Path(spec.submodule_search_locations[0])


@functools.cache
def is_relay_generation() -> bool:
    """Answers without importing TVM, which is slow."""
    imported = getattr(sys.modules.get("tvm"), "__file__", None)
    folder = Path(imported).parent if imported else package_folder("tvm", "apache-tvm")
    return (folder / "relay").is_dir()


def has_relay_compiler() -> bool:
    installed = "tvm" in sys.modules or importlib.util.find_spec("tvm") is not None
    return installed and is_relay_generation() and not os.environ.get("TVM_USE_RUNTIME_LIB")
