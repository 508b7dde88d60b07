"""Reads what the kernels of a Relay model report: an index outside its table, or an overflow."""

import _ctypes
import contextlib
import ctypes
from pathlib import Path
from typing import Any

from ..problems.norm import index_error
from ..support.errors import overflow_error

_Fault = ctypes.c_int64 * 2  # IndexFault: table rows, and index
_Link = ctypes.c_void_p * 2  # of the list in codegen/relay/loader.ll: a library, and the next link


class Faults:
    def __init__(self, library: Path) -> None:
        """The file must be loaded already, and stay so."""
        loaded = ctypes.CDLL(str(library))
        self._first, self._faults = ctypes.c_void_p(), list[Any]()
        with contextlib.suppress(ValueError):  # it has no kernel of ours, or is of the first format
            self._first = ctypes.c_void_p.in_dll(loaded, "int8cuda_libraries")
        _ctypes.dlclose(loaded._handle)

    def take_over(self) -> None:
        """After the first call, which opens each kernel's library."""
        link, self._faults = self._first.value, []
        while link:
            handle, link = _Link.from_address(link)
            take_over = ctypes.CDLL("", handle=handle).take_over_faults
            take_over.restype = ctypes.POINTER(_Fault)
            self._faults.append(take_over().contents)

    def check(self, where: str) -> None:
        if found := [tuple(fault) for fault in self._faults if fault[0]]:
            for fault in self._faults:
                fault[0] = 0
            table_rows, index = max(found)
            raise overflow_error(where) if table_rows < 0 else index_error(index, table_rows, where)
