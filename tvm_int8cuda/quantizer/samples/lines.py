"""Reading a file of texts, or of pairs of them: once, and in bounded memory."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from ...support.errors import Int8CudaError
from ...support.files import PathLike

MOST_CHARACTERS = 2**16  # of a text. No model takes that many.
_LOOKED_AT = 8  # lines, to tell the file's kind
_TABLES = {".csv": "CSV", ".tsv": "TSV", ".jsonl": "JSONL", ".ndjson": "JSONL", ".json": "JSON"}
_JSON = re.compile(r'\[?\s*\{\s*"[^"]*"\s*:|\["|[\[{]$')
_CSV_HEADER = re.compile(r'("?[\w .-]{0,32}"?[,;](?! ))+"?[A-Za-z_][\w .-]{0,32}"?')


def _fields(file: TextIO) -> Iterator[list[str]]:
    """Each line's first few fields. What is past MOST_CHARACTERS in one is read and dropped."""
    fields = [""]
    while True:
        piece = file.readline(MOST_CHARACTERS)
        more, *new = piece.split("\t")
        fields[-1] = (fields[-1] + more).lstrip()[:MOST_CHARACTERS]
        fields = [each for each in (*fields, *new)[:-1] if each.strip()][:_LOOKED_AT] + [
            *fields,
            *new,
        ][-1:]
        if not piece or piece.endswith("\n"):
            if found := [each.strip() for each in fields if each.strip()]:
                yield found
            if not piece:
                return
            fields = [""]


def _table_kind(path: PathLike, head: Sequence[Sequence[str]], pairs: bool) -> str | None:
    lines, by_name = ["\t".join(fields) for fields in head], _TABLES.get(Path(path).suffix.lower())
    if not lines or (pairs and all(len(fields) == 2 for fields in head)):
        return None
    if _JSON.match(lines[0]) and (len(lines[0]) == 1 or all(map(_JSON.match, lines))):
        return "JSONL"
    if by_name and (by_name != "TSV" or len(head[0]) > 1):
        return None if pairs and by_name == "TSV" else by_name
    if not pairs and len(head) > 1 and len(head[0]) > 1 and len(set(map(len, head))) == 1:
        return "TSV"
    if len(lines) > 1 and _CSV_HEADER.fullmatch(lines[0]):
        rows = csv.reader(lines, delimiter=";" if ";" in lines[0] else ",")
        return "CSV" if len(set(map(len, rows))) == 1 else None
    return None


def read_texts(path: PathLike, pairs: bool = False) -> Iterator[tuple[str, ...]]:
    """A text for each line that is not empty; or two, with a tab between them."""
    wanted = "a query, a tab and a document" if pairs else "one text"
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            lines = _fields(file)
            head = list(itertools.islice(lines, _LOOKED_AT))
            if any("\0" in field for fields in head for field in fields):
                raise UnicodeError
            if kind := _table_kind(path, head, pairs):
                other = ", or use --pairs for a reranker" if kind == "TSV" else ""
                raise Int8CudaError(
                    f"{path} looks like {kind}, whose other fields would be taken for text. "
                    f"Give a plain file with {wanted} on each line{other}."
                )
            for number, fields in enumerate(itertools.chain(head, lines), 1):
                if pairs and len(fields) != 2:
                    raise Int8CudaError(
                        f"pair {number} of {path} has {len(fields)} fields, not 2. "
                        f"Give {wanted} on each line."
                    )
                yield tuple(fields) if pairs else (" ".join(fields)[:MOST_CHARACTERS],)
    except OSError as error:
        raise Int8CudaError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise Int8CudaError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
