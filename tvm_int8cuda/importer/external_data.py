"""Reading the weights that a model keeps in other files, and no file that is not its own."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ..support.errors import Int8CudaError

MOST_WEIGHT_BYTES = 32 * 2**30


def external_tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    sparse = [x for a in attributes for x in (a.sparse_tensor, *a.sparse_tensors)]
    own = [*graph.initializer, *(t for a in attributes for t in (a.t, *a.tensors))]
    own += [t for x in (*graph.sparse_initializer, *sparse) for t in (x.values, x.indices)]
    branches = [g for a in attributes for g in (a.g, *a.graphs)]
    return [*filter(uses_external_data, own), *(t for g in branches for t in external_tensors(g))]


def _hub_stores(folder: Path) -> list[Path]:
    """A hub's CACHE/REPOSITORY/snapshots links into the repository's blobs, and the cache's."""
    repositories = [each.parent for each in folder.parents if each.name == "snapshots"]
    return [owner / "blobs" for each in repositories for owner in (each, each.parent)]


def _belongs_to(source: Path, location: Path) -> bool:
    """Whether the file that `location` leads to, through any links, is kept with the model."""
    if location.is_absolute() or ".." in location.parts:
        return False
    folder, model, data = (
        Path(os.path.realpath(path)) for path in (source.parent, source, source.parent / location)
    )
    if data == model.parent / location:  # both are links to where the model really lies
        return True
    return any(map(data.is_relative_to, (folder, *_hub_stores(folder))))


class Extent(NamedTuple):
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    length: int

    def read_into(self, tensor: onnx.TensorProto) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            tensor.raw_data = file.read(self.length)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def extents(model: onnx.ModelProto, source: Path) -> Iterator[tuple[onnx.TensorProto, Extent]]:
    """Of the model's external tensors, checked."""
    total = 0
    for tensor in external_tensors(model.graph):
        try:
            info = ExternalDataInfo(tensor)
        except ValueError as error:
            raise Int8CudaError(f"the model is damaged: {error}. Export it again.") from error
        path, offset = source.parent / info.location, info.offset or 0
        if not _belongs_to(source, Path(info.location)):
            raise Int8CudaError(
                f"the data of {tensor.name!r} lies outside the model's folder, in "
                f"{os.path.realpath(path)}. Copy the data beside the model, or save the model again."
            )
        if not path.is_file():
            raise Int8CudaError(
                f"the model's data file {path} is missing. Copy it beside the model."
            )
        length = path.stat().st_size - offset if info.length is None else info.length
        if (total := total + length) > MOST_WEIGHT_BYTES:
            raise Int8CudaError(
                "the model's weights are over the limit of 32 GiB. Split the model."
            )
        if length < 0 or offset + length > path.stat().st_size:
            raise Int8CudaError(f"the model's data file {path} is truncated. Download it again.")
        yield tensor, Extent(path, offset, length)
