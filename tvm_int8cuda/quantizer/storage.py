"""Keeping the file small: each weight once, and embedding tables in fewer bytes.

Constants are widened by plain operators, which every runtime folds when it loads the model.
"""

import hashlib
import math
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from ..importer.loading import MOST_FILE_BYTES
from ..support.files import PathLike, atomic_path
from .layers import quantized_weights
from .network import LARGE, Network, array_of, readers

TableType = Literal["int8", "fp16", "fp32"]
_MATRIX = 1024  # elements. Smaller constants are left as they are.
_LOOKUPS = {"Gather": (0,), "EmbedLayerNormalization": (2, 3, 4)}
MOST_INLINE_BYTES = int(0.99 * MOST_FILE_BYTES)


def _matrices(net: Network, dtype: ir.DataType) -> list[ir.Value]:
    tensors = ((value, value.const_value) for value in net.graph.initializers.values())
    return [
        value
        for value, tensor in tensors
        if tensor.dtype == dtype and len(tensor.shape) > 1 and tensor.size >= _MATRIX
        if not value.is_graph_output()
    ]


def tables_of(net: Network) -> list[ir.Value]:
    """The large float matrices whose rows are looked up."""
    return [
        value
        for value in _matrices(net, ir.DataType.FLOAT)
        if len(value.const_value.shape) == 2 and value.const_value.nbytes > LARGE
        if any(
            place in _LOOKUPS.get(node.op_type, ()) and not node.attributes.get_int("axis")
            for node, place in value.uses()
        )
    ]


def _is_exactly_half(value: ir.Value) -> bool:
    array = array_of(value)
    with np.errstate(over="ignore"):
        return all((x.astype("float16") == x).all() for x in (array[:1], array))


def _widened(net: Network, value: ir.Value, array: np.ndarray) -> ir.Value:
    stored = net.constant(array, f"{value.name}/{array.dtype.name}")
    return net.add("Cast", [stored], value.name, to=ir.DataType.FLOAT)


def shrink_tables(net: Network, kind: TableType) -> None:
    for table in tables_of(net):
        if kind == "int8":
            values, scales = quantized_weights(array_of(table), 0)
            smaller = net.add("Mul", [_widened(net, table, values), scales[:, None]], table.name)
        elif kind == "fp16":
            with np.errstate(over="ignore"):  # the measure sees what overflows
                smaller = _widened(net, table, array_of(table).astype("float16"))
        else:
            continue
        table.replace_all_uses_with(smaller)
    net.clean_up()


def _digest(array: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    return array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def store_once(net: Network) -> None:
    """Merges equal weights, and puts those that came from fp16 back in it."""
    for dtype in ir.DataType.INT8, ir.DataType.FLOAT:
        known: dict[tuple[tuple[int, ...], bytes], ir.Value] = {}
        for value in _matrices(net, dtype):
            array = array_of(value)
            if (first := known.setdefault(_digest(array), value)) is not value:
                value.replace_all_uses_with(first)
            # A language model's head is its table, turned round.
            elif array.ndim == 2 and {n.op_type for n in readers(value)} == {"Cast"}:
                if (head := known.get(_digest(array.T), value)) is not value:
                    value.replace_all_uses_with(net.add("Transpose", [head], value.name))
    net.clean_up()
    for value in _matrices(net, ir.DataType.INT8):
        # With session.x64quantprecision, onnxruntime cannot load a weight that two products read. So
        # each gets the whole of it through a Slice, whose end differs so that none are merged.
        for extra, (node, place) in enumerate(list(value.uses())[1:]):
            bounds = np.array([0]), np.array([value.const_value.shape[0] + extra])
            node.replace_input_with(place, net.add("Slice", [value, *bounds], value.name))
    for value in filter(_is_exactly_half, _matrices(net, ir.DataType.FLOAT)):
        value.replace_all_uses_with(_widened(net, value, array_of(value).astype("float16")))
    net.clean_up()


def data_file_of(path: PathLike) -> Path:
    return Path(f"{path}.data")


def _large(model: onnx.ModelProto) -> dict[str, int]:
    """The bytes of each large weight."""
    to_dtype = onnx.helper.tensor_dtype_to_np_dtype
    raw = (t for t in model.graph.initializer if t.HasField("raw_data"))
    sizes = {t.name: math.prod(t.dims) * to_dtype(t.data_type).itemsize for t in raw}
    return {name: size for name, size in sizes.items() if size > LARGE}


def weight_bytes(model: onnx.ModelProto) -> int:
    return sum(_large(model).values())


def is_too_large(model: onnx.ModelProto) -> bool:
    return weight_bytes(model) > MOST_INLINE_BYTES


def save(model: onnx.ModelProto, path: PathLike) -> None:
    """A model that is too large for one file has its weights moved to PATH.data."""
    with atomic_path(path) as temporary:
        if not is_too_large(model):
            temporary.write_bytes(model.SerializeToString())
            return
        large = _large(model)
        with atomic_path(data := data_file_of(path)) as weights, weights.open("wb") as file:
            for tensor in (t for t in model.graph.initializer if t.name in large):
                offset, length = file.tell(), file.write(tensor.raw_data)
                onnx.external_data_helper.set_external_data(tensor, data.name, offset, length)
                tensor.ClearField("raw_data")
            temporary.write_bytes(model.SerializeToString())
