"""Built files on disk, named by a hash of all that went into them."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ..support.errors import Int8CudaError

DEFAULT_MEBIBYTES = 4096
IN_USE_SECONDS = 900  # a compile may be about to link what it built or found this recently


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()[:24]


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TVM_INT8CUDA_CACHE") or Path(base, "tvm-int8cuda")).absolute()


def _trusted_folder() -> Path:
    """It holds whole models, and code that will be run."""
    folder = cache_folder()
    try:
        status = folder.stat()
    except OSError:
        return folder  # it has nothing to read, and writing says what is wrong
    is_mine, is_named = status.st_uid == os.geteuid(), bool(os.environ.get("TVM_INT8CUDA_CACHE"))
    if is_mine and not is_named and status.st_mode & 0o077 and not status.st_mode & 0o002:
        with contextlib.suppress(OSError):  # release 0.1 made it readable by everyone
            folder.chmod(0o700)
            status = folder.stat()
    if status.st_mode & 0o022 or not (is_mine or status.st_uid == 0):
        raise Int8CudaError(
            f"others can write to the kernel cache {folder}, whose code would be run. "
            "Set TVM_INT8CUDA_CACHE to a folder of your own with the mode 700."
        )
    return folder


def cache_limit() -> int:
    """In bytes."""
    given = os.environ.get("TVM_INT8CUDA_CACHE_MIB", "").strip() or str(DEFAULT_MEBIBYTES)
    if not given.isdecimal():
        raise Int8CudaError(f"TVM_INT8CUDA_CACHE_MIB is {given!r}. Give a whole number of MiB.")
    return int(given) << 20


def cache_entries() -> dict[Path, os.stat_result]:
    """The files that have a checksum like ours beside them."""
    entries = {}
    for checksum in cache_folder().glob("*.*.sum"):
        with contextlib.suppress(FileNotFoundError):  # another process may be pruning
            if checksum.stat().st_size == len(digest()):
                entries[checksum.with_suffix("")] = checksum.with_suffix("").stat()
    return entries


def _prune() -> None:
    """Removes the least recently used entries until the rest fit the limit."""
    entries = cache_entries()
    excess = sum(status.st_size for status in entries.values()) - cache_limit()
    for entry, status in sorted(entries.items(), key=lambda item: item[1].st_mtime):
        if excess <= 0 or status.st_mtime > time.time() - IN_USE_SECONDS:
            return
        if not _is_intact(entry):
            continue  # only our checksum proves that it is ours
        for path in (_checksum_path(entry), entry, Path(f"{entry}.lock")):
            path.unlink(missing_ok=True)
        excess -= status.st_size


def _checksum_path(entry: Path) -> Path:
    return entry.with_name(entry.name + ".sum")


def _is_intact(entry: Path) -> bool:
    try:
        return digest(entry.read_bytes()).encode() == _checksum_path(entry).read_bytes()
    except OSError:
        return False


def is_cached(name: str) -> bool:
    """False for a damaged entry too, so that it is built again."""
    entry = _trusted_folder() / name
    with contextlib.suppress(OSError):  # a cache that cannot be written can still be read
        os.utime(entry)
    return _is_intact(entry)


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The entry `name`. If it is missing, one process has `build` write it while others wait."""
    entry = cache_folder() / name
    if is_cached(name):
        return entry
    try:
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        _trusted_folder()
        with FileLock(f"{entry}.lock"), tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            if not is_cached(name):
                built = Path(scratch, name)
                build(built)
                _checksum_path(built).write_text(digest(built.read_bytes()))
                for path in (built, _checksum_path(built)):
                    path.chmod(0o600)
                built.replace(entry)
                _checksum_path(built).replace(_checksum_path(entry))
        _prune()
    except OSError as error:
        raise Int8CudaError(
            f"cannot write the kernel cache {entry.parent}: {error.strerror or error}. "
            "Free some space, or set TVM_INT8CUDA_CACHE to another folder."
        ) from error
    return entry
