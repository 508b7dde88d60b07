"""A compiled file's builds: one for each kind of GPU, with its code and its weights.

The file starts with the first build's library, whole, so that plain TVM can load it. Our executor
loads a copy of a library with holes in place of its tensors, and that is all that is stored of the
other builds. It reads the weights from the file, where each distinct one is once.
"""

import collections
import math
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..support.errors import Int8CudaError
from ..support.gpu import Device, Gpu

# What both generations of TVM write before a tensor's shape: a mark, its device, rank and type.
_TENSOR_MARK = struct.pack("<QQ", 0xDD5E40F096B4A13F, 0)
_TENSOR_HEAD = struct.Struct("<24xixBH")


@dataclass(frozen=True)
class Build:
    arch: int
    shared_bytes: int
    needs_relay: int = 0  # 1 if it has kernels that only TVM 0.19's runtime can launch
    library_bytes: int = 0
    extents: Sequence[Sequence[int]] = ()  # where in the file, where in the library, and how long
    weights: Sequence[int] = ()  # where in the file

    def to_json(self) -> list[Any]:
        """Only numbers, with each list's length before it, as c/compiled_file.cuh has no parser."""
        head = self.arch, self.shared_bytes, self.needs_relay, self.library_bytes
        return [*head, len(self.extents), self.extents, len(self.weights), self.weights]

    def write_library(self, contents: mmap.mmap, copy: int) -> None:
        os.ftruncate(copy, self.library_bytes)
        for in_file, in_library, size in self.extents:
            os.pwrite(copy, contents[in_file : in_file + size], in_library)


def builds_of(description: dict[str, Any]) -> list[Build]:
    if "builds" not in description:  # format 1
        arch = Gpu.named(description["report"]["arch"]).arch
        return [Build(arch, description.get("shared_bytes", 0))]
    return [Build(x[0], x[1], x[2], x[3], x[5], x[7]) for x in description["builds"][1:]]


def best_build(builds: Sequence[Build], device: Device) -> Build:
    gpu, names = device.gpu, ", ".join(Gpu(each.arch).name for each in builds)
    here, cure = f"{device.name} ({gpu.name})", f"Compile it with --arch {gpu.name}."
    if not (alike := [each for each in builds if gpu.runs_code_for(Gpu(each.arch))]):
        raise Int8CudaError(f"the model was compiled for {names}, and this GPU is {here}. {cure}")
    if not (fitting := [each for each in alike if each.shared_bytes <= gpu.shared_bytes]):
        needed = math.ceil(min(each.shared_bytes for each in alike) / 1024)
        raise Int8CudaError(
            f"the model was compiled for {names} and needs {needed} KiB of shared memory, but "
            f"{here} has {gpu.shared_bytes // 1024} KiB. {cure}"
        )
    return max(fitting, key=lambda each: each.arch)


def _tensors_in(library: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Where the data of each tensor that TVM stored begins and ends."""
    end = 0
    while (start := library.find(_TENSOR_MARK, end)) >= 0:
        rank, bits, lanes = _TENSOR_HEAD.unpack_from(library, start)
        start += _TENSOR_HEAD.size
        *shape, size = struct.unpack_from(f"<{rank + 1}q", library, start)
        assert size == math.prod(shape) * math.ceil(bits * lanes / 8), "TVM's format has changed"
        start += 8 * (rank + 1)
        yield start, (end := start + size)


class BuildWriter:
    """Appends builds to an open file. The first one's library must be that file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.builds = file, list[Build]()
        self._stored: dict[tuple[int, int], list[int]] = collections.defaultdict(list)

    def add(self, build: Build, library: Path, weights: Iterable[np.ndarray]) -> None:
        extents, start = [], 0
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            size = len(code)
            for begin, end in [*_tensors_in(code), (size, size)]:
                in_file = self._append(code[start:begin]) if self.builds else start
                extents.append((in_file, start, begin - start))
                if not self.builds:
                    self._stored[end - begin, zlib.crc32(code[begin:end])].append(begin)
                start = end
        places = [self._place(weight.tobytes()) for weight in weights]
        self.builds.append(replace(build, library_bytes=size, extents=extents, weights=places))

    def _append(self, data: bytes) -> int:
        place = self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        return place

    def _place(self, data: bytes) -> int:
        places = self._stored[len(data), zlib.crc32(data)]
        for place in places:
            self._file.seek(place)
            if self._file.read(len(data)) == data:
                return place
        places.append(self._append(data))
        return places[-1]
