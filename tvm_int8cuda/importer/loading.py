"""Opening an ONNX file, and saying what is wrong with one that cannot be used."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .external_data import extents, external_tensors

MOST_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MOST_NODES = 200_000
MOST_NESTING = 32
OLDEST_OPSET = 10  # the first with quantization

Source = PathLike | bytes | onnx.ModelProto


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise Int8CudaError(
                f"{path} is over ONNX's limit of 2 GiB. Save it with external data."
            )
        data = path.read_bytes()
    except OSError as error:
        raise Int8CudaError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    return parse_onnx(data, path)


def parse_onnx(data: bytes, path: PathLike) -> onnx.ModelProto:
    """`path` is for messages."""
    if not data:
        raise Int8CudaError(f"{path} is empty. Download or export it again.")
    if data.startswith(b"version https://git-lfs"):
        raise Int8CudaError(f"{path} is a Git LFS pointer, not the model. Run: git lfs pull")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise Int8CudaError(
            f"{path} is truncated, or is not an ONNX model. Download or export it again."
        )
    return model


def input_names(path: PathLike) -> list[str]:
    graph = _parse(Path(path)).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in weights]


def data_files(path: PathLike) -> set[Path]:
    """Where the model's external data lies."""
    entries = [e for t in external_tensors(_parse(Path(path)).graph) for e in t.external_data]
    return {Path(path).parent / entry.value for entry in entries if entry.key == "location"}


def _check_size(model: onnx.ModelProto) -> None:
    """Counts nodes as they will be once the model's functions are inlined."""
    functions = {(f.domain, f.name): f for f in model.functions}
    counts: dict[tuple[str, str], tuple[int, int]] = {}

    def count(key: tuple[str, str], depth: int) -> tuple[int, int]:
        """Nodes, and levels of nesting."""
        if key not in functions or depth > MOST_NESTING:
            return 1, 0
        if key not in counts:
            inner = [count((n.domain, n.op_type), depth + 1) for n in functions[key].node] or [
                (0, 0)
            ]
            counts[key] = sum(nodes for nodes, _ in inner), 1 + max(levels for _, levels in inner)
        return counts[key]

    found = [count((node.domain, node.op_type), 0) for node in model.graph.node]
    if any(levels > MOST_NESTING for _, levels in found):
        raise Int8CudaError(
            f"the model's functions nest deeper than the limit of {MOST_NESTING}. Export it inlined."
        )
    if sum(nodes for nodes, _ in found) > MOST_NODES:
        raise Int8CudaError(
            f"the model has more nodes than the limit of {MOST_NODES}. Split the model."
        )


def _operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _operators(attribute.g)


def is_quantized(model: onnx.ModelProto) -> bool:
    kinds = set(_operators(model.graph)) - {"QuickGelu"}
    starts = "Q", "Dequantize", "DynamicQ", "MatMulNBits"
    return any(kind.startswith(starts) or "Integer" in kind for kind in kinds)


def opset_of(model: onnx.ModelProto) -> int:
    return next(
        (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), OLDEST_OPSET
    )


def load_structure(source: Source, oldest_opset: int = OLDEST_OPSET) -> onnx.ModelProto:
    """With its functions inlined. A file's external data is not read."""
    if isinstance(source, str | os.PathLike):
        model = _parse(Path(source))
    elif isinstance(source, bytes | onnx.ModelProto):
        model = parse_onnx(source, "the model") if isinstance(source, bytes) else source
        if external_tensors(model.graph):
            raise Int8CudaError(
                "the model's external data is not loaded. Pass the file's path instead."
            )
    else:
        raise Int8CudaError(
            f"the model is a {type(source).__name__}. "
            "Give an ONNX file's path, its bytes, or an onnx.ModelProto."
        )
    _check_size(model)
    if not oldest_opset <= (opset := opset_of(model)) <= onnx.defs.onnx_opset_version():
        raise Int8CudaError(
            f"the model has opset {opset}, and opsets {oldest_opset} to "
            f"{onnx.defs.onnx_opset_version()} are known. Export it with one of them, or upgrade onnx."
        )
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def load_onnx(source: Source) -> onnx.ModelProto:
    """With its external data read, and its functions inlined."""
    model = load_structure(source)
    if isinstance(source, str | os.PathLike):
        try:
            for tensor, extent in extents(model, Path(source)):
                extent.read_into(tensor)
        except OSError as error:
            raise Int8CudaError(
                f"cannot read {error.filename}: {error.strerror}. Check its permissions."
            ) from error
    return model
