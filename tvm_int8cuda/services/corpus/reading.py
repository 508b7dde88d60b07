"""A file of texts, or a folder of them, as tables that all have the same columns."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from ...support.errors import Int8CudaError
from ...support.files import PathLike, check_writable
from ...support.tracing import log
from .formats import READERS, column_among

EMBEDDING = "embedding"
_KINDS = "lines of text (.txt), CSV (.csv, .tsv), JSON lines (.jsonl) or Parquet (.parquet)"


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        if not path.is_file():
            raise Int8CudaError(f"{path} is not a file or a folder. Check the path.")
        if path.suffix.lower() not in READERS:
            raise Int8CudaError(f"the name {path.name} does not say its format. Give {_KINDS}.")
        return [path]
    # Tools leave markers such as _SUCCESS beside their data.
    shown = [
        each
        for each in sorted(path.rglob("*"))
        if each.is_file()
        and not any(p.startswith((".", "_")) for p in each.relative_to(path).parts)
    ]
    files = [each for each in shown if each.suffix.lower() in READERS]
    if not files:
        raise Int8CudaError(f"the folder {path} has no file to embed. Give {_KINDS}.")
    if others := sorted(set(shown) - set(files)):
        log.warning("left out %d files of other formats, such as %s", len(others), others[0])
    return files


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise Int8CudaError(
            f"cannot read {path}: {error}. Check that it is whole, and that each column has one "
            "type throughout."
        ) from error


class Corpus:
    """Reads it all once when it is made, so that a bad row shows before any work is done."""

    def __init__(self, path: PathLike, column: str, output: PathLike) -> None:
        self.column, self.files = column, _files_in(Path(path).absolute())
        check_writable(output, self.files)
        self.rows, self.schema = 0, pa.schema([])
        for file in self.files:
            names: dict[str, None] = {}
            with _explained(file):
                for table in self._read(file):
                    self.rows += len(table)
                    names |= dict.fromkeys(table.column_names)
                    self._check(file, table.schema)
                    schemas = self.schema, table.schema.remove_metadata()
                    self.schema = pa.unify_schemas(schemas, promote_options="permissive")
            if column not in names:
                raise Int8CudaError(
                    f"{file} has no column {column!r}. Give --column one of those that it has: "
                    f"{', '.join(map(repr, names)) or 'none'}."
                )
        # Another file may lack any of them.
        self.schema = pa.schema([field.with_nullable(True) for field in self.schema])

    def _check(self, file: Path, schema: pa.Schema) -> None:
        if twice := [name for name in schema.names if schema.names.count(name) > 1]:
            raise Int8CudaError(f"{file} has two columns named {twice[0]!r}. Rename one.")
        if EMBEDDING in schema.names:
            raise Int8CudaError(f"{file} has a column {EMBEDDING!r} already. Drop or rename it.")
        if self.column in schema.names and not _is_text(kind := schema.field(self.column).type):
            raise Int8CudaError(
                f"the column {self.column!r} of {file} holds {kind}, not text. Give another --column."
            )

    def _read(self, file: Path) -> Iterator[pa.Table]:
        for table in READERS[file.suffix.lower()](file, self.column):
            found = column_among(table.column_names, self.column)
            yield table.rename_columns(
                [self.column if n == found else n for n in table.schema.names]
            )

    def tables_of(self, file: Path) -> Iterator[pa.Table]:
        with _explained(file):
            for table in filter(len, self._read(file)):
                both = self.schema.empty_table(), table
                yield pa.concat_tables(both, promote_options="permissive").cast(self.schema)

    def tables(self) -> Iterator[pa.Table]:
        for file in self.files:
            yield from self.tables_of(file)
