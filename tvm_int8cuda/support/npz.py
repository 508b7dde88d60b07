"""Reading and writing .npz files."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from .errors import Int8CudaError
from .files import PathLike, atomic_path

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_FOREIGN = (ValueError, TypeError, SyntaxError, tokenize.TokenError)


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except OSError as error:
        raise Int8CudaError(
            f"cannot read {path}: {error.strerror or error}. Check the path."
        ) from error
    except (*_DAMAGE, *_FOREIGN) as error:
        raise Int8CudaError(
            f"{path} is damaged, or is not an .npz file of numeric arrays. "
            "Make one with numpy.savez, naming each input."
        ) from error


def array_names(path: PathLike) -> list[str]:
    with _opened(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_array(path: PathLike, name: str) -> np.ndarray:
    with _opened(path) as archive, archive.open(f"{name}.npy") as file:
        return np.lib.format.read_array(file)


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    return {name: read_array(path, name) for name in array_names(path)}


def _header(file: zipfile.ZipExtFile) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def array_shape(path: PathLike, name: str) -> tuple[int, ...]:
    with _opened(path) as archive, archive.open(f"{name}.npy") as file:
        return _header(file)[0]  # type: ignore[arg-type]


def read_rows(path: PathLike, name: str) -> Iterator[np.ndarray]:
    """One at a time, as the whole array may not fit in memory."""
    with _opened(path) as archive, archive.open(f"{name}.npy") as file:
        (count, *shape), is_fortran, dtype = _header(file)  # type: ignore[arg-type]
        if is_fortran:
            yield from read_array(path, name)
            return
        for _ in range(count):
            yield np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    # Not numpy.savez, whose own argument names a tensor may have.
    with atomic_path(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array)
