"""The entry point that `import tvm` calls."""

from .codegen.registration import register

__all__ = ["register"]
