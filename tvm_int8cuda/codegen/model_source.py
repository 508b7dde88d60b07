"""Writes a model as C++ commands over planned memory: the Model of runtime/executor/commands.cuh.

TVM's executors take longer over a launch than a small kernel does, and have one workspace. So a
compiled file holds the model for them and, in this form, for our executor.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from ..problems import Spec
from ..runtime.signature import Signature
from ..support import dims
from ..toolchain.build import Unit
from .arena import Arena
from .dispatch import QUOTIENT
from .faults import fault_check_unit, has_nan, spoiling_pattern

ALIGNMENT = 512
_LAST_MEMBERS = ("names", "infos", "input_symbols", "symbol_rules", "output_sizes")


@dataclass(eq=False)
class Memory:
    bytes: int
    address: str = ""  # in C++; empty until it gets a place in the workspace
    outer: bool = False  # it is one of the caller's tensors


@dataclass(eq=False)
class Buffer:
    """What a tensor and its reshapes share."""

    memory: Memory
    offset: int = 0

    def __str__(self) -> str:
        return self.memory.address + (f" + {self.offset}" if self.offset else "")


@dataclass
class _Command:
    name: str  # as the report has it
    text: str  # C++, with one @ for each buffer
    buffers: Sequence[Buffer]
    recordable: bool

    @property
    def kind(self) -> str:
        """A CommandKind."""
        outer = any(buffer.memory.outer for buffer in self.buffers)
        return ("o" if outer else "r") if self.recordable else ("x" if outer else "c")

    def __str__(self) -> str:
        pieces = zip(self.text.split("@"), [*self.buffers, ""], strict=True)
        return "".join(f"{before}{buffer}" for before, buffer in pieces)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _bytes_of(tensor: Any) -> int:
    return Spec(tuple(tensor.shape), str(tensor.dtype)).largest_bytes


def braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def tensor_argument(dtype: Any, shape: Iterable[object]) -> str:
    """For call_tvm, with an @ for the address."""
    kind = tvm.DataType(str(dtype))
    return braced(["@", braced([int(kind.type_code), kind.bits, 1]), braced(shape)])


def executor_units(arch: int) -> list[Unit]:
    executor = Unit('#include "runtime/executor/exports.cuh"\n', arch, host_only=True)
    return [executor, fault_check_unit(arch)]


class ModelSource:
    def __init__(self, signature: Signature, can_fault: bool) -> None:
        self._signature, self._can_fault = signature, can_fault
        self._specs = [*signature.inputs.values(), *signature.outputs.values()]
        self._symbols = signature.symbols
        tensors = [Memory(0, f"f.tensors[{i}]", outer=True) for i in range(len(self._specs))]
        self.inputs, self._outputs = (
            tensors[: len(signature.inputs)],
            tensors[len(signature.inputs) :],
        )
        self._commands: list[_Command] = []
        self._weights: list[Any] = []
        self._weight_offsets = [0]  # the last is where the next would start

    def weight(self, tensor: Any) -> Memory:
        """The next of those that the executor is opened with. `tensor` is one of TVM's."""
        offset = self._weight_offsets[-1]
        self._weights.append(tensor)
        self._weight_offsets.append(offset + _aligned(_bytes_of(tensor)))
        return Memory(0, f"f.weights + {offset}")

    def weights(self) -> Iterator[np.ndarray]:
        """One by one, as a copy of them all would add to the peak of a compile's memory."""
        return (tensor.numpy() for tensor in self._weights)

    def add(self, name: str, text: str, buffers: Sequence[Buffer], recordable: bool) -> None:
        self._commands.append(_Command(name, text, buffers, recordable))

    def finish(self, results: Sequence[Buffer]) -> None:
        """Kernels write outputs in place. One that is also an input, a weight or another is copied."""
        specs, spoiled = self._signature.outputs.values(), []
        for result, memory, spec in zip(results, self._outputs, specs, strict=True):
            size = self._spelled(dims.product(spec.shape) * np.dtype(spec.dtype).itemsize)
            spoiled.append(braced(["@", size, f"{spoiling_pattern(spec.dtype)}u"]))
            if result.memory.address:
                text = f"to_status(cudaMemcpyAsync(@, @, {size}, cudaMemcpyDefault, f.stream))"
                self.add("copy", text, [Buffer(memory), result], recordable=False)
            else:
                result.memory, result.offset = memory, 0
        if self._can_fault:
            text = f"check_faults(f, {int(self._signature.narrows)}, {braced(spoiled)})"
            self.add("check_faults", text, [*map(Buffer, self._outputs)], recordable=True)

    def _spelled(self, dim: dims.Dim) -> str:
        return dims.spell(dim, lambda s: f"f.symbols[{self._symbols.index(s)}]", QUOTIENT) or "0"

    def _signature_tables(self) -> list[str]:
        """What a caller can ask of the inputs and outputs, and what their shapes must be."""
        names, lines, infos = [*self._signature.inputs, *self._signature.outputs], [], []
        for i, (name, spec) in enumerate(zip(names, self._specs, strict=True)):
            shape = [dim if isinstance(dim, int) else -1 for dim in spec.shape]
            lines.append(
                f"static const int64_t shape{i}[] = {braced([*shape, *spec.largest_shape, 0])};"
            )
            escaped = "".join(f"\\{byte:03o}" for byte in name.encode())
            facts = f'"{escaped}"', f'"{spec.dtype}"', np.dtype(spec.dtype).itemsize, len(shape)
            infos.append(braced([*facts, f"shape{i}", f"shape{i} + {len(shape)}"]))
        axes = (dims.symbols([dim]) for x in self._signature.inputs.values() for dim in x.shape)
        symbols = [self._symbols.index(found[0]) if found else -1 for found in axes]
        rules = [braced([symbol.least, symbol.multiple]) for symbol in self._symbols]
        sizes = [self._spelled(dim) for x in self._signature.outputs.values() for dim in x.shape]
        return [
            *lines,
            f"static const Int8CudaInfo infos[] = {braced(infos)};",
            f"static const int input_symbols[] = {braced([*symbols, 0])};",
            f"static const SymbolRule symbol_rules[] = {braced([*rules, '{}'])};",
            "static void output_sizes(const Frame& f, int64_t* sizes) {",
            *(f"  sizes[{i}] = {size};" for i, size in enumerate(sizes)),
            "}",
        ]

    def _place_in_workspace(self) -> int:
        """Gives the workspace's size."""
        uses = [(i, x.memory) for i, each in enumerate(self._commands) for x in each.buffers]
        last_use, arena = {memory: i for i, memory in uses}, Arena()
        for now, memory in uses:
            if not memory.address:
                offset = arena.take(_aligned(memory.bytes), now, last_use[memory])
                memory.address = f"f.workspace + {offset}"
        return arena.size

    def text(self) -> str:
        """To follow the declarations of all that the commands call."""
        workspace_bytes = self._place_in_workspace()
        *weight_offsets, weight_bytes = self._weight_offsets
        tables = {
            "weight_offsets": weight_offsets,
            "weight_sizes": [*map(_bytes_of, self._weights)],
            "largest_bytes": [spec.largest_bytes for spec in self._specs],
        }
        kinds = "".join(command.kind for command in self._commands)
        names = [f'"{command.name}"' for command in self._commands]
        commands = braced([len(self._symbols), len(self._specs), f'"{kinds}"', "run_command"])
        has_nans = all(has_nan(spec.dtype) for spec in self._signature.outputs.values())
        must_wait = int(self._can_fault and not has_nans)
        numbers = (
            len(self.inputs),
            len(self._weights),
            must_wait,
            weight_bytes,
            workspace_bytes,
        )
        lines = [
            "namespace int8cuda {",
            "static Status run_command(const CommandList&, int command, const Frame& f) {",
            "  switch (command) {",
            *(f"    case {i}: return {command};" for i, command in enumerate(self._commands)),
            "  }",
            '  return "there is no such command";',
            "}",
            # C++ has no empty arrays, so each ends with a zero.
            *(f"static const size_t {name}[] = {braced([*x, 0])};" for name, x in tables.items()),
            f"static const char* const names[] = {braced([*names, 0])};",
            *self._signature_tables(),
            f"const Model kModel = {braced([commands, *numbers, *tables, *_LAST_MEMBERS])};",
            "}",
        ]
        return "\n".join(lines) + "\n"
