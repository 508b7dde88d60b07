"""add a column of embeddings to a corpus of texts"""

import argparse
import contextlib
import signal

from ..hub.extras import require
from ..support.errors import Int8CudaError
from . import common
from .text_options import add_text_model, device_here


def configure(parser: argparse.ArgumentParser) -> None:
    add_text_model(parser)
    parser.add_argument("input", help="a .txt, .csv, .jsonl or .parquet file, or a folder of them")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.parquet")
    parser.add_argument("--column", default="text", help="the one with the texts (default: text)")


def main(args: argparse.Namespace) -> None:
    for module in ("pyarrow", "webencodings"):
        require(module, "embed", "embed")
    from ..services import cluster
    from ..services.corpus.embedding import embedded_here, write
    from ..services.corpus.reading import Corpus
    from ..text.model import TextModel

    corpus = Corpus(args.input, args.column, args.output)
    model = TextModel(args.model, device_here(args))
    if model.is_cross_encoder:
        raise Int8CudaError(f"{args.model} is a cross-encoder. Give an embedding model.")
    with contextlib.ExitStack() as stack:
        if args.workers:
            shipped = cluster.ShippedModel(model, args.device)
            stack.enter_context(cluster.connected(args.workers, args.device))
            from ..services.corpus.on_ray import embedded_on_ray

            tables = embedded_on_ray(shipped, corpus, args.workers)
        else:
            model.embed(["a"])  # CUDA takes seconds to start, which would spoil the progress bar
            tables = embedded_here(model, corpus)
        # As after Ctrl-C, the unfinished file is then removed.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        cut = write(tables, corpus, args.output)
    where = "the NumPy reference on the CPU" if args.device == "cpu" else args.device
    note = f"; {cut} texts were cut to {model.max_seq_length} tokens" if cut else ""
    print(
        f"ran on {where}; wrote {corpus.rows} rows to {args.output}{note}",
        file=common.message_stream(args.output),
    )
