"""Writing files so that a failure never damages what was there."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from .errors import Int8CudaError

PathLike = str | os.PathLike[str]


def is_same_file(first: PathLike, second: PathLike) -> bool:
    try:
        return Path(first).samefile(second)
    except OSError:
        return False


def _replaced_file(path: Path) -> Path | None:
    """Where its links lead. None for a pipe or a device, which must be written in place."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return target
    return target if path.is_file() and is_same_file(path, target) else None


def check_writable(path: PathLike, keep: Iterable[PathLike | None] = ()) -> None:
    """Fails now, rather than after minutes of work. `keep` are files that the work reads."""
    path = Path(path)
    try:
        if path.is_dir():
            raise Int8CudaError(f"cannot write {path}: it is a folder. Give a file name.")
        target = _replaced_file(path)
        if target and not target.parent.is_dir():
            raise Int8CudaError(f"cannot write {path}: create the folder {target.parent} first.")
    except OSError as error:
        raise Int8CudaError(f"cannot write {path}: {error.strerror}. Write elsewhere.") from error
    if not os.access(target.parent if target else path, os.W_OK, effective_ids=True):
        raise Int8CudaError(f"cannot write {path}: no permission. Choose another folder.")
    for kept in keep:
        if target and kept and is_same_file(path, kept):
            raise Int8CudaError(
                f"the output would replace the model or its inputs, {kept}. Give it another name."
            )


@contextlib.contextmanager
def _renamed_to(target: Path) -> Iterator[Path]:
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _copied_to(stream: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield (temporary := Path(folder, "output"))
        with temporary.open("rb") as source, stream.open("wb") as sink:
            shutil.copyfileobj(source, sink)


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path, whose contents become those of `path` if the block succeeds."""
    check_writable(path)
    target = _replaced_file(Path(path))
    try:
        with _renamed_to(target) if target else _copied_to(Path(path)) as temporary:
            yield temporary
    except OSError as error:
        raise Int8CudaError(
            f"cannot write {path}: {error.strerror or error}. Free some space or write elsewhere."
        ) from error
