"""Which TVM is in use: today's, with Relax, or 0.19, the last with Relay."""

import functools
import sys
from pathlib import Path

from .toolchain.locate import package_folder


@functools.cache
def is_relay_generation() -> bool:
    """Answers without importing TVM, which is slow."""
    imported = getattr(sys.modules.get("tvm"), "__file__", None)
    folder = Path(imported).parent if imported else package_folder("tvm", "apache-tvm")
    return (folder / "relay").is_dir()
