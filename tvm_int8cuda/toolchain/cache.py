"""Built files on disk, named by a hash of all that went into them."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ..errors import Int8CudaError


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()[:24]


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TVM_INT8CUDA_CACHE") or Path(base, "tvm-int8cuda")).absolute()


def _checksum_path(entry: Path) -> Path:
    return entry.with_name(entry.name + ".sum")


def is_cached(name: str) -> bool:
    """False for a damaged entry too, so that it is built again."""
    entry = cache_folder() / name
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
    except OSError as error:
        raise Int8CudaError(
            f"cannot write the kernel cache {entry.parent}: {error.strerror or error}. "
            "Free some space, or set TVM_INT8CUDA_CACHE to another folder."
        ) from error
    return entry
