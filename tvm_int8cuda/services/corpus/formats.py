"""Reads one file of a corpus, a bounded number of rows at a time."""

import csv
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import webencodings

from ...support.errors import Int8CudaError

ROWS = 8192
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MOST_ROWS_BEFORE_HEADER = 20

csv.field_size_limit(2**31 - 1)


def column_among(names: Sequence[str], wanted: str) -> str | None:
    """Letter case and surrounding spaces count only where they tell two columns apart."""
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


def _lines(path: Path) -> Iterator[str]:
    """With their ends."""
    with path.open("rb") as file:
        chunks, held = iter(functools.partial(file.read, 1 << 20), b""), ""
        try:
            for text in webencodings.iter_decode(chunks, "utf-8", "strict")[0]:
                *whole, held = io.StringIO(held + text, newline="").readlines() or [""]
                yield from whole
        except UnicodeDecodeError as error:
            raise Int8CudaError(
                f"{path} is not UTF-8 text: it has the byte {error.object[error.start]:#x}. "
                'Save it as UTF-8, which spreadsheets call "CSV UTF-8".'
            ) from error
        yield held


def _groups(rows: Iterable[Any]) -> Iterator[list[Any]]:
    """At least one, so that a file with no rows still has its columns."""
    rest = iter(rows)
    yield list(itertools.islice(rest, ROWS))
    while group := list(itertools.islice(rest, ROWS)):
        yield group


def _read_text(path: Path, column: str) -> Iterator[pa.Table]:
    for group in _groups(line.rstrip("\r\n") for line in _lines(path) if line.strip()):
        yield pa.table({column: pa.array(group, pa.string())})


def _header(path: Path, column: str, delimiter: str) -> tuple[int, list[str]]:
    """The header's last line, and its cells. A title above it has only one cell."""
    reader, first = (
        csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True),
        (0, list[str]()),
    )
    for row in itertools.islice(reader, _MOST_ROWS_BEFORE_HEADER):
        cells = [cell.strip() for cell in row]
        if column_among(cells, column) or sum(map(bool, cells)) > 1:
            return reader.line_num, cells
        if any(cells) and not first[1]:
            first = reader.line_num, cells
    return first


def _read_csv(path: Path, column: str) -> Iterator[pa.Table]:
    """Every cell is text, so that an id such as 007 stays as it is."""
    headers = {each: _header(path, column, each) for each in _DELIMITERS}
    delimiter = max(
        headers, key=lambda d: (bool(column_among(headers[d][1], column)), len(headers[d][1]))
    )
    skipped, names = headers[delimiter]
    if len(names) == 1:  # a spreadsheet quotes only its own delimiter, which is not to be seen
        delimiter = _NO_DELIMITER
    while names and not names[-1]:
        names.pop()
    names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
    reader = csv.reader(
        itertools.islice(_lines(path), skipped, None),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )

    def rows() -> Iterator[list[str]]:
        try:
            for row in reader:
                if any(row[len(names) :]):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(names)}")
                if any(map(str.strip, row)):
                    yield row + [""] * (len(names) - len(row))
        except csv.Error as error:
            raise Int8CudaError(
                f"cannot read line {skipped + reader.line_num} of {path}: {error}. Put quotes around "
                "a cell that holds a delimiter or a quote, and double the quotes inside it."
            ) from error

    for group in _groups(rows()):
        columns = [[row[i] or None for row in group] for i in range(len(names))]
        yield pa.table([pa.array(each, pa.string()) for each in columns], names)


def _read_json_lines(path: Path, column: str) -> Iterator[pa.Table]:
    def rows() -> Iterator[dict[str, Any]]:
        for number, line in enumerate(_lines(path), 1):
            if not line.strip():
                continue
            try:
                if not isinstance(row := json.loads(line), dict):
                    raise ValueError("it is not an object")
            except (ValueError, RecursionError) as error:
                raise Int8CudaError(
                    f"cannot read line {number} of {path}: {error}. Give one JSON object a line."
                ) from error
            yield row

    for group in _groups(rows()):
        yield pa.Table.from_struct_array(pa.array(group)) if group else pa.table({column: []})


def _read_parquet(path: Path, column: str) -> Iterator[pa.Table]:
    # With a buffer, it does not hold a whole row group.
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield file.schema_arrow.empty_table()
        yield from (pa.table(batch) for batch in file.iter_batches(ROWS))


READERS: dict[str, Callable[[Path, str], Iterator[pa.Table]]] = {
    **dict.fromkeys((".txt", ".text"), _read_text),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json_lines),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
}
