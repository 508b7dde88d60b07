"""The user's own file, which all accuracy is measured against."""

import os
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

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


class Original:
    """A file is read again for each use, so that its weights are not held twice."""

    def __init__(self, source: Source, only_outputs: OutputNames = None) -> None:
        is_pipe = isinstance(source, str | os.PathLike) and not Path(source).is_file()
        self._source = load_structure(source, OLDEST_OPSET) if is_pipe else source
        self._only_outputs = only_outputs

    def load(self) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
        """The model, and those of its large initializers that are left in their own files."""
        model = keep_only(load_structure(self._source, OLDEST_OPSET), self._only_outputs).model
        names, mapped = {tensor.name for tensor in model.graph.initializer}, {}
        if isinstance(self._source, str | os.PathLike):
            try:
                for tensor, extent in extents(model, Path(self._source)):
                    is_weight = tensor.name in names and tensor.data_type in _MAPPED_TYPES
                    if is_weight and extent.length > LARGE:
                        mapped[tensor.name] = _mapped(tensor, extent)
                    else:
                        extent.read_into(tensor)
            except OSError as error:
                raise Int8CudaError(
                    f"cannot read {error.filename}: {error.strerror}. Check its permissions."
                ) from error
        return model, mapped

    def session(self) -> Session:
        model, mapped = self.load()
        return Session(model, {name: tensor.numpy() for name, tensor in mapped.items()})
