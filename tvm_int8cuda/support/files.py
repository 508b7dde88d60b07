"""Writing files so that a failure never damages what was there."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from .errors import Int8CudaError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Fails now, rather than after minutes of work."""
    path = Path(path)
    if path.is_dir():
        raise Int8CudaError(f"cannot write {path}: it is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise Int8CudaError(f"cannot write {path}: create the folder {path.parent} first.")
    if not os.access(path.parent, os.W_OK):
        raise Int8CudaError(f"cannot write {path}: no permission. Choose another folder.")


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds."""
    path = Path(path)
    check_writable(path)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise Int8CudaError(
            f"cannot write {path}: {error.strerror or error}. Free some space or write elsewhere."
        ) from error
    finally:
        temporary.unlink(missing_ok=True)
