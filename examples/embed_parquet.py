"""Adds a column of embeddings to a Parquet corpus, with Ray Data.

python examples/embed_parquet.py CORPUS OUT_DIR
"""

import argparse
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
from cluster import connected, worker_needs
from embedding import Embedder, add_options
from ray import data

BATCHES_IN_A_BLOCK = 32


class AddEmbeddings:
    def __init__(self, embedder: Embedder, column: str) -> None:
        self.embedder, self.column = embedder, column
        embedder(["A worker loads the model before it takes any rows."])

    def __call__(self, rows: pa.Table) -> pa.Table:
        vectors = self.embedder([text or "" for text in rows[self.column].to_pylist()])
        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return rows.append_column("embedding", lists)


def check(args: argparse.Namespace) -> None:
    try:
        schema = pyarrow.dataset.dataset(args.corpus).schema
    except (OSError, pa.ArrowException) as error:
        sys.exit(f"error: cannot read {args.corpus} as Parquet: {error}")
    texts = [
        each.name for each in schema if "string" in str(each.type) and not each.type.num_fields
    ]
    if args.column not in texts:
        sys.exit(
            f"error: the corpus has no text column {args.column!r}. Give --column one of {texts}."
        )
    if "embedding" in schema.names:
        sys.exit("error: the corpus has a column 'embedding' already. Drop or rename it.")
    if Path(args.output).is_file() or any(Path(args.output).glob("*")):
        sys.exit(f"error: {args.output} is not an empty folder. Give a new one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a new folder")
    parser.add_argument("--column", default="text")
    add_options(parser)
    args = parser.parse_args()
    check(args)
    with connected(args):
        # Workers share the blocks out. If one dies, Ray gives its unfinished blocks to a new one.
        rows = data.read_parquet(args.corpus)
        rows.repartition(target_num_rows_per_block=BATCHES_IN_A_BLOCK * args.batch).map_batches(
            AddEmbeddings,
            fn_constructor_args=(Embedder(args), args.column),
            batch_size=args.batch,
            batch_format="pyarrow",
            compute=data.ActorPoolStrategy(size=args.workers),
            **worker_needs(args),
        ).write_parquet(args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
