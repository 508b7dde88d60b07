"""Working on one GPU from Python, without changing which one is current for the caller."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ..support.gpu import call_driver


@functools.cache
def primary_context(device: int) -> Any:
    """The one that PyTorch and CuPy use too. It is held for good, as outputs outlive models."""
    return call_driver("cuDevicePrimaryCtxRetain", call_driver("cuDeviceGet", device))


def current_device() -> int:
    """That of this thread, or 0 if it has none yet."""
    try:
        return int(call_driver("cuCtxGetDevice"))
    except RuntimeError:
        return 0


@contextlib.contextmanager
def on_gpu(device: int) -> Iterator[None]:
    """TVM makes a GPU current whenever it touches it. Leaving this block undoes that."""
    call_driver("cuCtxPushCurrent", primary_context(device))
    try:
        yield
    finally:
        call_driver("cuCtxPopCurrent")
