"""A DLPack capsule for memory that is known only by its address, and that the caller keeps alive."""

import struct
from ctypes import (
    CDLL,
    PYFUNCTYPE,
    c_char_p,
    c_size_t,
    c_void_p,
    cast,
    memmove,
    py_object,
    pythonapi,
)

import numpy as np

_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
# DLManagedTensor: data, device, rank, type, shape, strides, offset, manager and deleter.
_MANAGED_TENSOR = struct.Struct("P 2i i 2BH P P Q P P")
_malloc = PYFUNCTYPE(c_void_p, c_size_t)(("malloc", CDLL(None)))
_FREE = cast(CDLL(None).free, c_void_p).value
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", pythonapi))


def capsule_for(layout: np.ndarray, device: tuple[int, int]) -> object:
    """The shape follows the struct in one allocation, so `free` is the deleter."""
    shape = np.array(layout.shape, "int64").tobytes()
    block = _malloc(size := _MANAGED_TENSOR.size + len(shape))
    dtype = _TYPE_CODES[layout.dtype.kind], 8 * layout.itemsize, 1
    fields = layout.ctypes.data, *device, layout.ndim, *dtype, block + _MANAGED_TENSOR.size
    memmove(block, _MANAGED_TENSOR.pack(*fields, 0, 0, 0, _FREE) + shape, size)
    return _new_capsule(block, b"dltensor", None)
