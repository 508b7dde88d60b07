"""A model's inputs and outputs, and checking a caller's arguments against them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..problems import Spec, serial
from ..problems.kinds.norm import index_error
from ..support import dims
from ..support.dims import Symbol
from ..support.errors import Int8CudaError, unknown_name
from ..support.names import COUNTS

Extents = tuple[int, ...]


def _on_host(vector: Any) -> list[int]:
    return (vector if hasattr(vector, "tolist") else vector.numpy()).tolist()


def _first(tensor: Any, axis: int, count: int) -> Any:
    """Contiguous, and of the same library."""
    kept = (*(slice(None),) * axis, slice(count))
    if hasattr(tensor, "tolist"):
        part = tensor[kept]
        return (
            part if not axis else part.contiguous() if hasattr(part, "contiguous") else part.copy()
        )
    import tvm  # its tensors have no slices

    return (getattr(tvm.runtime, "tensor", None) or tvm.nd.array)(
        tensor.numpy()[kept], tensor.device
    )


@dataclass(frozen=True)
class Signature:
    """Each dimension of an input is a number or one symbol."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    table_rows: dict[str, int] = field(default_factory=dict)
    unused: tuple[str, ...] = ()  # inputs that --only-outputs left unread: they may still be passed
    narrows: bool = False  # fp16 stands in for wider floats, so an overflow in it is an error
    dimensions: dict[str, int] = field(default_factory=dict)  # the model's names for the symbols
    metadata: dict[str, Any] = field(default_factory=dict)  # as onnxruntime's ModelMetadata has it
    # The outputs' axes whose sizes depend on values. `outputs` has their bounds, and the output
    # COUNTS their real sizes, in this order.
    counted: tuple[tuple[str, int], ...] = ()

    @property
    def symbols(self) -> list[Symbol]:
        return dims.symbols(dim for spec in self.inputs.values() for dim in spec.shape)

    def to_json(self) -> dict[str, Any]:
        def specs(given: dict[str, Spec]) -> list[Any]:
            return [[name, serial.encode(s.shape), s.dtype] for name, s in given.items()]

        return {
            "inputs": specs(self.inputs),
            "outputs": specs(self.outputs),
            "table_rows": self.table_rows,
            "unused": self.unused,
            "narrows": self.narrows,
            "dimensions": self.dimensions,
            "metadata": self.metadata,
            "counted": self.counted,
        }

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Signature":
        inputs, outputs = (
            {name: Spec(serial.decode(shape), dtype) for name, shape, dtype in stored[key]}
            for key in ("inputs", "outputs")
        )
        unused, narrows = tuple(stored.get("unused", ())), stored.get("narrows", False)
        words = stored.get("dimensions", {}), stored.get("metadata", {})
        counted = tuple((name, axis) for name, axis in stored.get("counted", ()))
        return Signature(inputs, outputs, stored["table_rows"], unused, narrows, *words, counted)

    def trimmed(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Without the padding of the counted axes, and without the counts. Reading those waits."""
        if not self.counted:
            return outputs
        real = {name: x for name, x in outputs.items() if name != COUNTS}
        for (name, axis), count in zip(self.counted, _on_host(outputs[COUNTS]), strict=True):
            real[name] = _first(real[name], axis, int(count))
        return real

    def check_names(self, given: Collection[str]) -> None:
        for name in given:
            if name not in self.inputs and name not in self.unused:
                raise unknown_name(name, self.inputs)
        if missing := [name for name in self.inputs if name not in given]:
            raise Int8CudaError(f"no value was given for {', '.join(missing)}. Pass every input.")

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[Symbol, int]:
        """The values of the symbols, if the shapes are ones that the model takes."""
        found: dict[Symbol, int] = {}
        for name, spec in self.inputs.items():
            shape = tuple(shapes[name])
            problem = f"input {name!r} has the shape {shape}"
            if len(shape) != len(spec.shape):
                raise Int8CudaError(
                    f"{problem}, of rank {len(shape)}. Pass rank {len(spec.shape)}."
                )
            for extent, dim in zip(shape, spec.shape, strict=True):
                symbol = next(iter(dims.symbols([dim])), None)
                if symbol is None and extent != dim:
                    raise Int8CudaError(
                        f"{problem}, but the model was compiled for {spec.largest_shape}. "
                        "Compile with these --shapes, or with --max-shapes to take many."
                    )
                if symbol and not 1 <= extent <= symbol.limit:
                    raise Int8CudaError(
                        f"{problem}, but the model takes sizes from 1 to {spec.largest_shape}. "
                        "Compile with larger --max-shapes, or split the batch."
                    )
                if symbol and extent not in symbol.values:
                    multiple = (
                        f"a multiple of {symbol.multiple}, of " if symbol.multiple > 1 else ""
                    )
                    raise Int8CudaError(
                        f"{problem}, but where it has {extent} the model's layers need "
                        f"{multiple}at least {symbol.least}. Pad or resize the input."
                    )
                if symbol and found.setdefault(symbol, extent) != extent:
                    raise Int8CudaError(
                        f"{problem}, but an earlier input has {found[symbol]} where it has {extent}. "
                        "Give them the same size."
                    )
        return found

    def check_dtype(self, name: str, dtype: str) -> None:
        """Ids and masks come in any integer type, and floats in any width."""
        wanted = self.inputs[name].dtype
        loose = {"int64": "iub", "int32": "iub", "bool": "iub", "float32": "f", "float16": "f"}
        kind = {"bfloat16": "f"}.get(dtype) or np.dtype(dtype).kind
        if dtype != wanted and kind not in loose.get(wanted, ""):
            raise Int8CudaError(
                f"input {name!r} is {dtype}, but the model takes {wanted}. Convert it."
            )

    def host_array(self, name: str, value: ArrayLike) -> np.ndarray:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise Int8CudaError(f"input {name!r} is ragged. Pad its rows to one length.") from error
        if (given := array.dtype) != self.inputs[name].dtype:  # a type's name takes microseconds
            self.check_dtype(name, given.name if given.kind in "iubf" else given.str)
        if (rows := self.table_rows.get(name)) and array.size:
            # These take a fifth of the time of min() and max(), for a few values.
            for index in (int(array.item(array.argmin())), int(array.item(array.argmax()))):
                if not -rows <= index < rows:
                    raise index_error(index, rows, f"input {name!r}")
        converted = np.asarray(array, self.inputs[name].dtype, order="C")
        if (
            converted.dtype != array.dtype
            and array.dtype.kind != "f"
            and (converted != array).any()
        ):
            raise Int8CudaError(f"input {name!r} has values that do not fit {converted.dtype}.")
        return converted

    def host_arrays(self, given: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        self.check_names(given)
        arrays = {name: self.host_array(name, given[name]) for name in self.inputs}
        self.sizes({name: array.shape for name, array in arrays.items()})
        return arrays

    def sample(self, seed: int = 0) -> dict[str, np.ndarray]:
        """Plausible inputs of the largest shapes: random tokens or pixels, and masks of ones."""
        rng, drawn = np.random.default_rng(seed), {}
        for name, spec in self.inputs.items():
            shape = spec.largest_shape
            array: np.ndarray
            if name in self.table_rows:
                array = rng.integers(0, self.table_rows[name], shape)
            elif spec.dtype in ("int8", "uint8"):
                array = rng.integers(0, 256, shape)
            else:
                array = rng.standard_normal(shape) if "float" in spec.dtype else np.ones(shape)
            drawn[name] = np.asarray(array).astype(spec.dtype)
        return drawn
