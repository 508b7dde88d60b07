"""The compiled file: a shared library that TVM loads as it is, followed by a description in JSON.

    builds (see builds.py) | checksum, 8 bytes | JSON | its length, 8 bytes little-endian | MAGIC

The checksum is the CRC-32 of the builds and the JSON; format 1 has one inside the JSON instead.
So the description can be read, and the version and checksum checked, before any of the file's code runs.
"""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .builds import Build

FORMAT = 2  # 1 has no executor/interface.h: see stored/
MAGIC = b"tvm-int8cuda"


def is_library(path: PathLike) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False


def holds_code(path: PathLike, trusted: bool = False) -> bool:
    """Whether to open it as a compiled file. Its name or the caller must say so, as it is code."""
    if os.fspath(path).endswith(".so"):
        return True
    if not (is_code := is_library(path)) or trusted:
        return is_code
    raise Int8CudaError(
        f"{path} is native code, and is not named so. If it is a compiled model that you trust, "
        "give it a name that ends in .so, or in Python pass trust_code=True."
    )


def private_copy(path: PathLike) -> BinaryIO:
    """It has no name, so nothing can change it."""
    try:
        source = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise Int8CudaError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        with source:
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(source, copy, 1 << 22)
            copy.flush()
    except OSError as error:
        raise Int8CudaError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR."
        ) from error
    return copy


def _checksum(file: BinaryIO, size: int, so_far: int = 0) -> int:
    file.seek(0)
    while chunk := file.read(min(1 << 20, size - file.tell())):
        so_far = zlib.crc32(chunk, so_far)
    return so_far


def _is_intact(file: BinaryIO, start: int, text: bytes, description: dict[str, Any]) -> bool:
    """`text` is the description, which begins at `start`."""
    if "builds" in description or description["format"] == FORMAT:
        total = zlib.crc32(text, _checksum(file, start - 8))
        return total == int.from_bytes(file.read(8), "little")
    rest = {key: value for key, value in description.items() if key != "crc32"}
    stored = description.get("crc32")  # the first files have none
    return stored is None or stored == _checksum(file, start, zlib.crc32(json.dumps(rest).encode()))


def append_description(
    file: BinaryIO, builds: Sequence[Build], description: dict[str, Any]
) -> None:
    numbers = [len(builds), *(build.to_json() for build in builds)]
    text = json.dumps({"format": FORMAT, "builds": numbers, **description}).encode()
    total = zlib.crc32(text, _checksum(file, file.seek(0, os.SEEK_END)))
    file.write(total.to_bytes(8, "little") + text + len(text).to_bytes(8, "little") + MAGIC)


def read_description(path: PathLike, name: PathLike | None = None) -> dict[str, Any]:
    """Also checks the whole file. Errors use `name`."""
    name = name or path
    truncated = Int8CudaError(
        f"{name} is truncated or stripped, or is not a compiled model. Make one with `tvm-int8cuda compile`."
    )
    try:
        with Path(path).open("rb") as file:
            size, ending = file.seek(0, os.SEEK_END), 8 + len(MAGIC)
            file.seek(max(size - ending, 0))
            length = int.from_bytes(file.read(8), "little")
            if file.read() != MAGIC or length > size - ending:
                raise truncated
            library_bytes = file.seek(size - ending - length)
            description = json.loads(text := file.read(length))
            if description["format"] > FORMAT:
                raise Int8CudaError(
                    f"{name} has file format {description['format']}; this release reads up to "
                    f"{FORMAT}. Upgrade tvm-int8cuda, or compile the model again."
                )
            if not _is_intact(file, library_bytes, text, description):
                raise Int8CudaError(
                    f"{name} is damaged: its checksum does not match. Copy or compile it again."
                )
    except OSError as error:
        raise Int8CudaError(f"cannot read {name}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise truncated from error
    return description
