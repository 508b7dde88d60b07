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


def cache_limit() -> int:
    """In bytes."""
    given = os.environ.get("TVM_INT8CUDA_CACHE_MIB", "").strip() or str(DEFAULT_MEBIBYTES)
    if not given.isdecimal():
        raise Int8CudaError(f"TVM_INT8CUDA_CACHE_MIB is {given!r}. Give a whole number of MiB.")
    return int(given) << 20


def cache_entries() -> dict[Path, os.stat_result]:
    """Only files with a checksum beside them are ours."""
    entries = {}
    for checksum in cache_folder().glob("*.*.sum"):
        with contextlib.suppress(FileNotFoundError):  # another process may be pruning
            entries[checksum.with_suffix("")] = checksum.with_suffix("").stat()
    return entries


def _prune() -> None:
    """Removes the least recently used entries until the rest fit the limit."""
    entries = cache_entries()
    excess = sum(status.st_size for status in entries.values()) - cache_limit()
    for entry, status in sorted(entries.items(), key=lambda item: item[1].st_mtime):
        if excess <= 0 or status.st_mtime > time.time() - IN_USE_SECONDS:
            return
        for path in (_checksum_path(entry), entry, Path(f"{entry}.lock")):
            path.unlink(missing_ok=True)
        excess -= status.st_size


def _checksum_path(entry: Path) -> Path:
    return entry.with_name(entry.name + ".sum")


def is_cached(name: str) -> bool:
    """False for a damaged entry too, so that it is built again."""
    entry = cache_folder() / name
    with contextlib.suppress(OSError):  # a cache that cannot be written can still be read
        os.utime(entry)
    try:
        return digest(entry.read_bytes()).encode() == _checksum_path(entry).read_bytes()
    except OSError:
        return False


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The entry `name`. If it is missing, one process has `build` write it while others wait."""
    entry = cache_folder() / name
    if is_cached(name):
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry}.lock"), tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            if not is_cached(name):
                built = Path(scratch, name)
                build(built)
                _checksum_path(built).write_text(digest(built.read_bytes()))
                built.replace(entry)
                _checksum_path(built).replace(_checksum_path(entry))
        _prune()
    except OSError as error:
        raise Int8CudaError(
            f"cannot write the kernel cache {entry.parent}: {error.strerror or error}. "
            "Free some space, or set TVM_INT8CUDA_CACHE to another folder."
        ) from error
    return entry
