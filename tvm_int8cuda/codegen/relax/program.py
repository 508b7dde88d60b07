"""Writes a function whose memory is planned as C++ steps, which run with no VM.

The VM takes longer over a launch than a small kernel does, and has one workspace. The file keeps
both: see runtime/program.cuh.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from ...strategy.choice import Choice
from ...toolchain.build import PACKAGE, Unit
from .. import dispatch

ALIGNMENT = 512
WEIGHTS = "int8cuda_weights"  # the Relax function that gives the constants, in the program's order
_SIZES = {
    "Add": "({} + {})", "Sub": "({} - {})", "Mul": "({} * {})",
    "Div": "({} / {})", "Mod": "({} % {})",
    "FloorDiv": "floor_divide({}, {})", "FloorMod": "floor_modulo({}, {})",
    "Min": "std::min<int64_t>({}, {})", "Max": "std::max<int64_t>({}, {})",
}  # fmt: skip
_BACKENDS = PACKAGE / "backends"
_OWN_LAUNCH = re.compile(r"<<<|\bcu(da)?(Launch(Cooperative)?Kernel\w*|Mem(set|cpy)\w*)\(")


@dataclass(eq=False)
class _Memory:
    bytes: int
    address: str = ""  # in C++; that of workspace is set last
    outer: bool = False


@dataclass(eq=False)
class _Buffer:
    """What a tensor and its reshapes share."""

    memory: _Memory
    offset: int = 0

    def __str__(self) -> str:
        return self.memory.address + (f" + {self.offset}" if self.offset else "")


@dataclass
class _Step:
    """C++, in which each {} stands for one of the buffers."""

    text: str
    buffers: list[_Buffer] = field(default_factory=list)
    opaque: bool = False

    @property
    def kind(self) -> str:
        """A StepKind."""
        outer = any(buffer.memory.outer for buffer in self.buffers)
        return ("x" if outer else "c") if self.opaque else ("o" if outer else "r")


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _is_opaque(choice: Choice) -> bool:
    """Whether it may enqueue anything behind the back of launch.cuh."""
    units = [kernel.unit(choice.gpu) for kernel in choice.kernels]
    texts = [unit.source for unit in units]
    texts += [
        text for unit in units for path, text in unit.headers.items() if _BACKENDS in path.parents
    ]
    return any(unit.libraries for unit in units) or any(map(_OWN_LAUNCH.search, texts))


def runner_unit(arch: int) -> Unit:
    return Unit('#include "runtime/runner.cuh"\n', arch, ("tvm_ffi",), host_only=True)


class Program:
    """`external` gives the exported name of each of the module's TIR functions."""

    def __init__(
        self, function: Any, choices: Mapping[str, Choice], external: Mapping[str, str]
    ) -> None:
        self._choices, self._external = choices, external
        self._opaque = {name for name, choice in choices.items() if _is_opaque(choice)}
        self._steps: list[_Step] = []
        self._values: dict[Any, Any] = {}
        self._weights: dict[Any, tuple[int, _Buffer]] = {}
        self._weight_bytes = 0
        self._tensor_bytes: list[int] = []
        self._analyzer = tvm.sym.Analyzer()
        # In the order of their numbers, as the signature has them.
        limits = dict(function.attrs.get("tir_var_upper_bound", {}))
        self._symbols = sorted(map(str, limits), key=lambda name: int(name[1:]))
        free = {d for x in function.params for d in x.ty.shape if isinstance(d, tvm.ir.Var)}
        for symbol in free:
            self._analyzer.update(symbol, tvm.sym.ConstIntBound(1, int(limits[symbol.name])))

        for param in function.params:
            self._values[param] = _Buffer(self._callers_memory(param.ty))
        self._inputs = len(function.params)
        for block in function.body.blocks:
            for binding in block.bindings:
                self._values[binding.var] = self._evaluate(binding.value)
        self._place_outputs(function.body.body)
        self._workspace_bytes = 0
        for memory in (buffer.memory for step in self._steps for buffer in step.buffers):
            if not memory.address:
                memory.address = f"f.workspace + {self._workspace_bytes}"
                self._workspace_bytes += _aligned(memory.bytes)

    def _size(self, size: Any) -> str:
        if isinstance(size, tvm.tirx.IntImm):
            return f"{size.value}L"
        if isinstance(size, tvm.ir.Var):
            return f"f.symbols[{self._symbols.index(size.name)}]"
        if (kind := type(size).__name__) == "Cast":
            return self._size(size.value)
        return _SIZES[kind].format(self._size(size.a), self._size(size.b))

    def _sizes(self, sizes: Any) -> str:
        return "{{" + ", ".join(map(self._size, sizes)) + "}}"

    def _largest(self, shape: Any, each: int) -> int:
        for size in shape:
            each *= max(self._analyzer.const_int_bound(size).max_value, 0)
        return each

    def _largest_bytes(self, ty: Any) -> int:
        return self._largest(ty.shape, tvm.DataType(str(ty.dtype)).itemsize)

    def _callers_memory(self, ty: Any) -> _Memory:
        self._tensor_bytes.append(self._largest_bytes(ty))
        return _Memory(0, f"f.tensors[{len(self._tensor_bytes) - 1}]", outer=True)

    def _weight(self, constant: Any) -> _Buffer:
        if constant not in self._weights:
            memory = _Memory(0, f"f.weights + {self._weight_bytes}")
            self._weights[constant] = self._weight_bytes, _Buffer(memory)
            self._weight_bytes += _aligned(self._largest_bytes(constant.ty))
        return self._weights[constant][1]

    def _evaluate(self, value: Any) -> Any:
        """A buffer, a piece of memory or a list of those; or None for a call, which is noted."""
        if isinstance(value, tvm.ir.Var):
            return self._values[value]
        if isinstance(value, tvm.ir.GenericConst):
            return self._weight(value)
        if isinstance(value, relax.Tuple):
            return list(map(self._evaluate, value.fields))
        if isinstance(value, relax.TupleGetItem):
            return self._evaluate(value.tuple_value)[value.index]
        if isinstance(value.op, relax.GlobalVar):
            return self._call_tvm(self._external[value.op.name_hint], value.args)
        if isinstance(value.op, relax.ExternFunc):
            return self._call_ours(str(value.op.global_symbol), list(value.args))
        builtins: dict[str, Callable[..., Any]] = {
            "relax.memory.alloc_storage": lambda size, *_: _Memory(self._largest(size, 1)),
            "relax.memory.alloc_tensor": lambda storage, offset, *_: _Buffer(
                self._values[storage], int(offset)
            ),
            "relax.builtin.alloc_tensor": lambda *_: _Buffer(
                _Memory(self._largest_bytes(value.ty))
            ),
            "relax.reshape": lambda tensor, _: self._evaluate(tensor),
        }
        return builtins[value.op.name](*value.args)

    def _call_ours(self, name: str, arguments: list[Any]) -> None:
        symbols = arguments.pop(0) if isinstance(arguments[0], relax.ShapeExpr) else []
        text = (
            f"call_ours({dispatch.name_of(self._choices[name])}, f, {self._sizes(symbols)}, "
            "{{" + ", ".join(["{}"] * len(arguments)) + "}})"
        )
        self._steps.append(_Step(text, [*map(self._evaluate, arguments)], name in self._opaque))

    def _call_tvm(self, name: str, arguments: Any) -> None:
        parts, buffers = [], []
        for each in arguments:
            if isinstance(each.ty, relax.TensorType):
                kind = tvm.DataType(str(each.ty.dtype))
                dtype = "{{" + f"{int(kind.type_code)}, {kind.bits}, 1" + "}}"
                parts.append("{{{}, " + f"{dtype}, {self._sizes(each.ty.shape)}" + "}}")
                buffers.append(self._evaluate(each))
            else:
                parts.append(self._size(each))
        text = f"call_tvm(__tvm_ffi_{name}, f, " + "{{" + ", ".join(parts) + "}})"
        self._steps.append(_Step(text, buffers))

    def _place_outputs(self, result: Any) -> None:
        """Kernels write them straight into the caller's memory. One that is given twice is copied."""
        buffers, types = self._evaluate(result), getattr(result.ty, "fields", [result.ty])
        for buffer, ty in zip(
            buffers if isinstance(buffers, list) else [buffers], types, strict=True
        ):
            memory = self._callers_memory(ty)
            if not buffer.memory.address:
                buffer.memory, buffer.offset = memory, 0
                continue
            size = " * ".join(
                [f"{tvm.DataType(str(ty.dtype)).itemsize}", *map(self._size, ty.shape)]
            )
            text = f"to_status(cudaMemcpyAsync({{}}, {{}}, {size}, cudaMemcpyDefault, f.stream))"
            self._steps.append(_Step(text, [_Buffer(memory), buffer], opaque=True))

    def weights_function(self) -> Any:
        builder = relax.BlockBuilder()
        with builder.function(WEIGHTS, []):
            builder.emit_func_output(builder.emit(relax.Tuple(list(self._weights))))
        return builder.get()[WEIGHTS]

    def source(self) -> str:
        """To follow the dispatchers in their unit."""

        def table(name: str, numbers: list[int]) -> str:
            return f"static const size_t {name}[] = {{{', '.join(map(str, [*numbers, 0]))}}};"

        kinds = "".join(step.kind for step in self._steps)
        counts = len(self._symbols), self._inputs, len(self._tensor_bytes) - self._inputs
        numbers = ", ".join(map(str, (*counts, self._weight_bytes, self._workspace_bytes)))
        lines = [
            '#include "runtime/program.cuh"',
            *(
                f'extern "C" int8cuda::PackedFunction __tvm_ffi_{n};'
                for n in self._external.values()
            ),
            "namespace int8cuda {",
            "static Status run_step(int step, const Frame& f) {",
            "  switch (step) {",
            *(
                f"    case {i}: return {step.text.format(*step.buffers)};"
                for i, step in enumerate(self._steps)
            ),
            "  }",
            '  return "there is no such step";',
            "}",
            table("weight_offsets", [offset for offset, _ in self._weights.values()]),
            table("largest_bytes", self._tensor_bytes),
            f'const Program kProgram = {{{numbers}, weight_offsets, largest_bytes, "{kinds}", run_step}};',
            "}",
        ]
        return "\n".join(lines) + "\n"
