"""Tuning records: versioned JSON lines, one for each measurement. docs/tuning.md has the format."""

import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backends.base import Config
from ..problems import Problem, serial
from ..support.errors import Int8CudaError
from ..support.files import PathLike

VERSION = 1
_OPENING = '{"version"'


@dataclass(frozen=True)
class Record:
    problem: dict[str, Any]
    arch: str
    device: str
    backend: str
    config: dict[str, Any]
    status: str  # ok, wrong, failed, crashed or hung; or pinned: use this, whatever was measured
    microseconds: float | None = None
    detail: str = ""

    @property
    def candidate(self) -> tuple[str, Config | None]:
        """The backend, and the config with its defaults; None for one that cannot be read."""
        try:
            return self.backend, Config.from_json(self.config)
        except ValueError:
            return self.backend, None

    def line(self) -> str:
        return json.dumps({"version": VERSION, **vars(self)}) + "\n"


def _parse(text: str, where: str) -> Record | None:
    """None for a record that was cut off."""
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and (text.startswith(_OPENING) or _OPENING.startswith(text)):
            return None
        fields = None
    version = fields.pop("version", None) if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise Int8CudaError(
            f"{where} has record format {version}; this release reads up to {VERSION}. "
            "Upgrade tvm-int8cuda."
        )
    try:
        record = Record(**fields)
        timed = record.status != "ok" or math.isfinite(record.microseconds)  # type: ignore[arg-type]
        if version == VERSION and timed and isinstance(record.config, dict):
            return record
    except TypeError:
        pass
    raise Int8CudaError(f"{where} is not a tuning record. Give a file that `tune` wrote.")


def read(path: PathLike) -> list[Record]:
    try:
        text = Path(path).read_text("utf-8-sig", "replace")
    except OSError as error:
        raise Int8CudaError(
            f"cannot read the tuning records {path}: {error.strerror}. Make them with `tune`."
        ) from error
    records = []
    for number, line in enumerate(text.replace("\ufeff", "").splitlines(), 1):
        # Concatenating after a torn line puts two records on one.
        for entry in line.replace(_OPENING, "\n" + _OPENING).splitlines():
            if entry.strip() and (record := _parse(entry.strip(), f"{path}, line {number},")):
                records.append(record)
    return records


def append(path: PathLike, record: Record) -> None:
    try:
        with Path(path).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            separator = b"" if file.read(1) in (b"", b"\n") else b"\n"  # after a torn line
            file.write(separator + record.line().encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Int8CudaError(
            f"cannot write {path}: {error.strerror}. Free some space or write elsewhere."
        ) from error


class Records:
    """The records for one architecture, by problem."""

    def __init__(self, records: Iterable[Record], arch: str, device: str | None = None) -> None:
        self._device = device
        self._by_problem: dict[str, list[Record]] = defaultdict(list)
        self.other_gpus = set()
        for record in records:
            if record.arch == arch:
                self.add(record)
            if record.arch != arch or device not in (None, record.device):
                self.other_gpus.add((record.device, record.arch))

    def add(self, record: Record) -> None:
        self._by_problem[serial.key(record.problem)].append(record)

    @staticmethod
    def load(path: PathLike, arch: str, device: str | None) -> "Records":
        records = Records(read(path), arch, device)
        for name, its_arch in sorted(records.other_gpus):
            fate = "used where this card has none" if its_arch == arch else "ignored"
            warnings.warn(
                f"{path} has records for another GPU, {name} ({its_arch}); they are {fate}",
                stacklevel=2,
            )
        return records

    def of(self, problem: Problem) -> list[Record]:
        """This card's records, else those of the card tuned last. Two cards' times do not mix."""
        found = self._by_problem.get(serial.key(serial.encode(problem)), [])
        mine = [record for record in found if record.device == self._device]
        return mine or [record for record in found if record.device == found[-1].device]

    def ranked(self, problem: Problem) -> list[Record]:
        """The usable ones, best first."""
        found = self.of(problem)
        failed = self.failed(problem)
        timed = [r for r in found if r.status == "ok" and r.candidate not in failed]
        # A pin holds until something new is measured.
        pinned = [record for record in found[-1:] if record.status == "pinned"]
        return pinned + sorted(timed, key=lambda record: record.microseconds or 0)

    def failed(self, problem: Problem) -> list[tuple[str, Config | None]]:
        return [r.candidate for r in self.of(problem) if r.status not in ("ok", "pinned")]
