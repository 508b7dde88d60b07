"""The compiled file: a shared library that TVM loads as it is, followed by a description in JSON.

    library | JSON | its length, 8 bytes little-endian | MAGIC

So the description can be read, and the version checked, before any of the file's code runs.
"""

import json
import os
from pathlib import Path
from typing import Any

from ..support.errors import Int8CudaError
from ..support.files import PathLike

FORMAT = 1
MAGIC = b"tvm-int8cuda"


def is_library(path: PathLike) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False


def append_description(library: Path, description: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **description}).encode()
    with library.open("ab") as file:
        file.write(text + len(text).to_bytes(8, "little") + MAGIC)


def read_description(path: PathLike) -> dict[str, Any]:
    damaged = Int8CudaError(
        f"{path} is truncated or stripped, or is not a compiled model. Make one with `tvm-int8cuda compile`."
    )
    try:
        with Path(path).open("rb") as file:
            size, ending = file.seek(0, os.SEEK_END), 8 + len(MAGIC)
            file.seek(max(size - ending, 0))
            length = int.from_bytes(file.read(8), "little")
            if file.read() != MAGIC or length > size - ending:
                raise damaged
            file.seek(size - ending - length)
            description = json.loads(file.read(length))
    except OSError as error:
        raise Int8CudaError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise damaged from error
    if description["format"] > FORMAT:
        raise Int8CudaError(
            f"{path} has file format {description['format']}; this release reads up to {FORMAT}. "
            "Upgrade tvm-int8cuda, or compile the model again."
        )
    return description
