"""Adds the column of vectors to a corpus's tables, and writes them."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from ...support.files import PathLike, atomic_path
from ...text.model import TextModel
from .reading import EMBEDDING, Corpus

# Not a list of fixed size, which many readers of Parquet cannot take with nulls.
_VECTORS = pa.list_(pa.float32())
_TABLES_UNDER_WAY = 2  # the GPU works on one while the other starts or ends


def embedded(model: TextModel, table: pa.Table, column: str) -> pa.Table:
    """With two more columns: the vectors, and last whether each text was cut."""
    texts = table[column].to_pylist()
    given = np.array([text is not None for text in texts], bool)
    results = model.embed([text for text in texts if text is not None])
    offsets = np.r_[0, given.cumsum() * results.values.shape[1]].astype("int32")
    vectors = pa.ListArray.from_arrays(offsets, results.values.ravel(), mask=pa.array(~given))
    cut = np.zeros(len(texts), bool)
    cut[given] = results.cut
    return table.append_column(EMBEDDING, vectors).append_column(f"{EMBEDDING} was cut", [cut])


def embedded_here(model: TextModel, corpus: Corpus) -> Iterator[pa.Table]:
    pool, waiting = ThreadPoolExecutor(_TABLES_UNDER_WAY), deque[Future[pa.Table]]()
    try:
        for table in corpus.tables():
            waiting.append(pool.submit(embedded, model, table, corpus.column))
            if len(waiting) > _TABLES_UNDER_WAY:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def write(tables: Iterable[pa.Table], corpus: Corpus, path: PathLike) -> int:
    """Gives how many texts were cut."""
    schema, cut = corpus.schema.append(pa.field(EMBEDDING, _VECTORS)), 0
    # Vectors have nothing that a dictionary or a range would save.
    options = {"use_dictionary": corpus.schema.names, "write_statistics": corpus.schema.names}
    options["write_batch_size"] = 1 << 16  # in values; the default takes 40 % longer
    with (
        atomic_path(path) as temporary,
        pq.ParquetWriter(temporary, schema, **options) as writer,
        tqdm(total=corpus.rows, unit=" rows") as bar,
    ):
        for table in tables:
            cut += int(np.count_nonzero(table.columns[-1]))
            writer.write_table(table.remove_column(len(schema)).cast(schema))
            bar.update(len(table))
    return cut
