"""The pool of pinned memory, with a stand-in for the driver."""

import contextlib
import gc
import mmap

import numpy as np

from tvm_int8cuda.runtime.tensors import pinned


def test_a_pinned_address_is_not_given_to_other_memory_when_its_pool_goes(monkeypatch):
    size, calls = 8 << 20, []
    monkeypatch.setattr(pinned, "call_driver", lambda *call: calls.append(call))
    monkeypatch.setattr(pinned, "on_gpu", contextlib.nullcontext)
    address = pinned.Pool().empty((size,), "uint8", 0).ctypes.data
    gc.collect()
    assert calls == [("cuMemHostRegister", address, size, 1)]
    others = [np.frombuffer(mmap.mmap(-1, size), "uint8") for _ in range(8)]
    assert all(abs(other.ctypes.data - address) >= size for other in others)
