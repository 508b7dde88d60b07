"""The front end for TVM 0.19. Nothing here needs tvm-ffi or Relax."""

from typing import Any


def register() -> Any:
    """TVM, with our op strategies, AutoTVM tasks and code generator registered."""
    import tvm

    from . import codegen, strategies  # noqa: F401 - importing them registers them

    return tvm
