"""NumPy arrays in pinned memory, which the GPU fills several times as fast as any other.

Pinning is slow, so an array's memory returns to a pool when the array and its views are gone.
"""

import collections
import math
import mmap
import threading
import weakref

import numpy as np

from ...support.gpu import call_driver
from ..context import on_gpu

MOST_BYTES = 512 << 20  # in the whole process, lent or not
LEAST_BYTES = 256 << 10  # below this, pinning gains nothing
_PORTABLE = 1  # pinned for every GPU
# A pinned block must stay mapped, even if its pool goes. CUDA would otherwise read its old pages in
# place of whatever is mapped there next, such as a model's weights.
_PINNED: set[mmap.mmap] = set()


def _address(block: mmap.mmap) -> int:
    return np.frombuffer(block, np.uint8).ctypes.data


class Pool:
    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._room, self._lock = most_bytes, threading.Lock()
        # Finalizers append to this with no lock, as they may run while one is held.
        self._free: collections.deque[mmap.mmap] = collections.deque()

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> np.ndarray:
        """An ordinary array if it is small, or if callers hold all that may be pinned."""
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < LEAST_BYTES or (block := self._take(size, device)) is None:
            return np.empty(shape, dtype)
        flat = np.frombuffer(block, dtype, count)  # the base of every view
        weakref.finalize(flat, self._free.append, block).atexit = False
        return flat.reshape(shape)

    def _take(self, size: int, device: int) -> mmap.mmap | None:
        size = 1 << (size - 1).bit_length()
        with self._lock:
            free = list(self._free)
            if block := next((block for block in free if len(block) == size), None):
                self._free.remove(block)
                return block
            if self._room + sum(map(len, free)) < size:
                return None
            with on_gpu(device):
                while self._room < size:
                    unused = self._free.popleft()
                    call_driver("cuMemHostUnregister", _address(unused))
                    _PINNED.remove(unused)
                    self._room += len(unused)
                block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                try:
                    call_driver("cuMemHostRegister", _address(block), size, _PORTABLE)
                except RuntimeError:
                    return None  # the system pins no more
            _PINNED.add(block)
            self._room -= size
            return block


POOL = Pool()
