"""Embeds a corpus on Ray Data. This machine reads and writes, so workers need no shared disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...support.errors import Int8CudaError
from ..cluster import ShippedModel
from .embedding import embedded
from .formats import ROWS
from .reading import Corpus

_ROWS_ON_CPU = 64  # the reference is slow, and the progress should still move
_BLOCK_BYTES = 16 << 20


class Embedder:
    def __init__(self, model: ShippedModel, column: str) -> None:
        self._model, self._column = model.open(), column

    def __call__(self, table: pa.Table) -> pa.Table:
        return embedded(self._model, table, self._column)


def embedded_on_ray(model: ShippedModel, corpus: Corpus, workers: int) -> Iterator[pa.Table]:
    """If a worker dies, Ray gives its unfinished blocks to a new one, and passes each on once."""
    if not corpus.rows:
        return
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.target_max_block_size = _BLOCK_BYTES
    context.enable_progress_bars = context.print_on_execution_start = False
    this_machine = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)

    def read(files: pa.Table) -> Iterator[pa.Table]:
        for file in files["item"].to_pylist():
            yield from corpus.tables_of(Path(file))

    whole_blocks: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}
    rows = (
        ray.data.from_items([str(file) for file in corpus.files])
        .map_batches(read, scheduling_strategy=this_machine, **whole_blocks)
        .repartition(target_num_rows_per_block=_ROWS_ON_CPU if model.device == "cpu" else ROWS)
        .map_batches(
            Embedder,
            fn_constructor_args=(model, corpus.column),
            compute=ray.data.ActorPoolStrategy(size=workers),
            **whole_blocks,
            **model.resources,
        )
    )
    try:
        yield from (table for table in rows.iter_batches(**whole_blocks) if len(table))
    except ray.exceptions.RayError as error:
        raise Int8CudaError(
            f"a worker failed: {str(error).strip().splitlines()[-1]} Check that every machine of "
            "the cluster has this package, and try without --workers."
        ) from error
