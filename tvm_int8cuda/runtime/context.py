"""Working on one GPU from Python, without changing which one is current for the caller."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator


def call_driver(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        message = ctypes.c_char_p(b"")
        _driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"{function}: {(message.value or b'').decode()}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def primary_context(device: int) -> ctypes.c_void_p:
    """The one that PyTorch and CuPy use too. It is held for good, as outputs outlive models."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    call_driver("cuDeviceGet", ctypes.byref(handle), device)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    return context


def current_device() -> int:
    """That of this thread, or 0 if it has none yet."""
    index = ctypes.c_int()
    return 0 if _driver().cuCtxGetDevice(ctypes.byref(index)) else index.value


@contextlib.contextmanager
def on_gpu(device: int) -> Iterator[None]:
    """TVM makes a GPU current whenever it touches it. Leaving this block undoes that."""
    call_driver("cuCtxPushCurrent_v2", primary_context(device))
    try:
        yield
    finally:
        call_driver("cuCtxPopCurrent_v2", None)
