"""The user's own file, which all accuracy is measured against."""

import copy
import math
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import set_external_data

from ..importer.external_data import Extent, extents
from ..importer.loading import Source, load_structure
from ..importer.outputs import OutputNames, keep_only
from ..support.errors import Int8CudaError
from .network import LARGE
from .running import Session

OLDEST_OPSET = 7  # the first that onnxruntime runs
_MAPPED_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8)


def _mapped(tensor: onnx.TensorProto, extent: Extent) -> ir.TensorProtocol:
    """It takes memory only while something holds its array."""
    kind, shape = ir.DataType(tensor.data_type), tuple(tensor.dims)
    in_use = weakref.WeakValueDictionary[str, np.ndarray]()

    def read() -> ir.Tensor:
        if (array := in_use.get("array")) is None:
            array = in_use["array"] = np.memmap(
                extent.path, kind.numpy(), "c", extent.offset, shape
            )
        return ir.Tensor(np.asarray(array))

    lazy = ir.LazyTensor(read, kind, ir.Shape(shape))
    if lazy.nbytes != extent.length:
        raise Int8CudaError(
            f"the model is damaged: the data of {tensor.name!r} does not fit its shape. Export it again."
        )
    lazy.numpy()  # so that a file that cannot be read shows now
    return lazy


def _is_mappable(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in _MAPPED_TYPES and 4 * math.prod(tensor.dims) > LARGE


def _leave_in_file(model: onnx.ModelProto, path: Path) -> dict[str, ir.TensorProtocol]:
    """Maps the large initializers, whether they lie in the model's file or beside it."""
    names, mapped = {tensor.name for tensor in model.graph.initializer}, {}
    for tensor, extent in extents(model, path):
        if tensor.name in names and _is_mappable(tensor):
            mapped[tensor.name] = _mapped(tensor, extent)
        else:
            extent.read_into(tensor)
    if not path.is_file():  # a pipe
        return mapped
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 0
        for tensor in filter(_is_mappable, model.graph.initializer):
            if (raw := tensor.raw_data) and (offset := data.find(raw, start)) >= 0:
                mapped[tensor.name] = _mapped(tensor, Extent(path, offset, len(raw)))
                set_external_data(tensor, "memory")
                tensor.ClearField("raw_data")
                start = offset + len(raw)
    return mapped


class Original:
    """The model as it is stored. Its large weights stay in their files until they are read."""

    def __init__(self, source: Source, only_outputs: OutputNames = None) -> None:
        self._model = keep_only(load_structure(source, OLDEST_OPSET), only_outputs).model
        self._mapped: dict[str, ir.TensorProtocol] = {}
        if isinstance(source, str | os.PathLike):
            try:
                self._mapped = _leave_in_file(self._model, Path(source))
            except OSError as error:
                raise Int8CudaError(
                    f"cannot read {error.filename or source}: {error.strerror}. Check its permissions."
                ) from error
            self._model = copy.deepcopy(self._model)  # protobuf frees nothing that was cleared

    def load(self) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
        """The model, and the values of its external initializers. Neither may be changed."""
        return self._model, self._mapped

    def session(self) -> Session:
        return Session(self._model, self._mapped)
