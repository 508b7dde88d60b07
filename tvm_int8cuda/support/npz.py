"""Reading and writing .npz files."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from .errors import Int8CudaError
from .files import PathLike, atomic_path

# An .npz file, or its arrays by name, or many such batches.
Samples = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any]]
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_BAD_ARRAY = (ValueError, TypeError, AttributeError, SyntaxError, tokenize.TokenError)


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    try:
        with Path(path).open("rb") as file, np.load(file) as archive:
            yield archive
    except OSError as error:
        raise Int8CudaError(
            f"cannot read {path}: {error.strerror or error}. Check the path."
        ) from error
    except (*_BAD_ZIP, *_BAD_ARRAY) as error:
        raise Int8CudaError(
            f"{path} is damaged, or is not an .npz file of numeric arrays. "
            "Make one with numpy.savez, naming each input."
        ) from error


def array_names(path: PathLike) -> list[str]:
    with _opened(path) as archive:
        return [name[:-4] for name in archive.zip.namelist() if name.endswith(".npy")]


def read_arrays(path: PathLike, names: Iterable[str]) -> dict[str, np.ndarray]:
    with _opened(path) as archive:
        # NumPy returns a member that is not an array as bytes, which have no `view`.
        return {name: archive[f"{name}.npy"].view() for name in names}


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def array_shape(path: PathLike, name: str) -> tuple[int, ...]:
    with _opened(path) as archive, archive.zip.open(f"{name}.npy") as file:
        return _header(file)[0]


def read_rows(path: PathLike, name: str) -> Iterator[np.ndarray]:
    """One at a time, which np.load cannot do. The whole array may not fit in memory."""
    with _opened(path) as archive, archive.zip.open(f"{name}.npy") as file:
        (count, *shape), is_fortran, dtype = _header(file)
        if is_fortran:
            yield from archive[f"{name}.npy"]
            return
        for _ in range(count):
            yield np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    # Not numpy.savez, whose own argument names a tensor may have.
    with atomic_path(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array)
