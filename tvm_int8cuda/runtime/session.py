"""A compiled model on one GPU, whichever TVM runs it."""

from collections.abc import Callable
from typing import Any, Protocol

from .signature import Signature


class Session(Protocol):
    signature: Signature
    device: Any  # TVM's

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]: ...

    def bound(self, inputs: dict[str, Any]) -> Callable[[], object]:
        """A call on these inputs that copies nothing to or from the GPU, for timing."""
