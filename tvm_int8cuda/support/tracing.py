"""Seeing inside the compiler: a log of its phases, and a folder of what each one made."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import Int8CudaError
from .files import PathLike, atomic_path

log = logging.getLogger("tvm_int8cuda")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    log.info("%s: %.2f s", name, time.perf_counter() - start)


class Dump:
    """Writes into a folder. With none, it does not even make the texts."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self._folder, self._stages = folder, itertools.count()
        try:
            if folder:
                Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Int8CudaError(
                f"cannot make the folder {folder}: {error.strerror}. Give --dump another."
            ) from error

    def write(self, name: str, text: Callable[[], str]) -> None:
        if self._folder:
            with atomic_path(Path(self._folder, name)) as temporary:
                temporary.write_text(text(), "utf-8")

    def stage(self, name: str, text: Callable[[], str]) -> None:
        """Numbered, so that the folder lists the stages in order."""
        self.write(f"{next(self._stages):02}_{name}", text)


NO_DUMP = Dump()
