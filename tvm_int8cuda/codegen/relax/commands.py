"""A Relax function whose allocations are explicit, as commands for our executor."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...runtime.signature import Signature
from ...strategy.choice import Choice
from .. import dispatch
from ..faults import can_fault
from ..model_source import Buffer, Memory, ModelSource, braced, tensor_argument

_SIZES = {
    "Add": "({} + {})", "Sub": "({} - {})", "Mul": "({} * {})",
    "Div": "({} / {})", "Mod": "({} % {})",
    "FloorDiv": "floor_divide({}, {})", "FloorMod": "floor_modulo({}, {})",
    "Min": "std::min<int64_t>({}, {})", "Max": "std::max<int64_t>({}, {})",
}  # fmt: skip


class Commands:
    """`external` gives the exported name of each of the module's TIR functions."""

    def __init__(
        self,
        function: Any,
        choices: Mapping[str, Choice],
        external: Mapping[str, str],
        signature: Signature,
    ) -> None:
        self._choices, self._external = choices, external
        problems = (choice.problem for choice in choices.values())
        self._model = ModelSource(signature, can_fault(problems, signature.narrows))
        self._values: dict[Any, Any] = {}
        self._weights: dict[Any, Buffer] = {}
        self._analyzer = tvm.sym.Analyzer()
        # In the order of their numbers, as the signature has them.
        limits = dict(function.attrs.get("tir_var_upper_bound", {}))
        self._symbols = sorted(map(str, limits), key=lambda name: int(name[1:]))
        free = {d for x in function.params for d in x.ty.shape if isinstance(d, tvm.ir.Var)}
        for symbol in free:
            self._analyzer.update(symbol, tvm.sym.ConstIntBound(1, int(limits[symbol.name])))

        self._values.update(zip(function.params, map(Buffer, self._model.inputs), strict=True))
        for block in function.body.blocks:
            for binding in block.bindings:
                self._values[binding.var] = self._evaluate(binding.value)
        results = self._evaluate(function.body.body)
        self._model.finish(results if isinstance(results, list) else [results])

    def _size(self, size: Any) -> str:
        if isinstance(size, tvm.tirx.IntImm):
            return f"{size.value}L"
        if isinstance(size, tvm.ir.Var):
            return f"f.symbols[{self._symbols.index(size.name)}]"
        if (kind := type(size).__name__) == "Cast":
            return self._size(size.value)
        return _SIZES[kind].format(self._size(size.a), self._size(size.b))

    def _largest_bytes(self, ty: Any) -> int:
        sizes = (max(self._analyzer.const_int_bound(size).max_value, 0) for size in ty.shape)
        return math.prod(sizes) * tvm.DataType(str(ty.dtype)).itemsize

    def _weight(self, constant: Any) -> Buffer:
        if constant not in self._weights:
            self._weights[constant] = Buffer(self._model.weight(constant.value))
        return self._weights[constant]

    def _evaluate(self, value: Any) -> Any:
        """A Buffer, or a list of them. A call becomes a command, and gives None."""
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
        if value.op.name == "relax.reshape":
            return self._evaluate(value.args[0])
        assert value.op.name == "relax.builtin.alloc_tensor", value.op.name
        return Buffer(Memory(self._largest_bytes(value.ty)))

    def _call_ours(self, name: str, arguments: list[Any]) -> None:
        symbols = arguments.pop(0) if isinstance(arguments[0], relax.ShapeExpr) else []
        choice, tensors = self._choices[name], braced("@" for _ in arguments)
        sizes = braced(map(self._size, symbols))
        text = f"call_ours({dispatch.name_of(choice)}, {tensors}, {sizes}, f.stream)"
        recordable = all(kernel.recordable for kernel in choice.all_kernels)
        self._model.add(name, text, [*map(self._evaluate, arguments)], recordable)

    def _call_tvm(self, name: str, arguments: Any) -> None:
        parts, buffers = [], []
        for each in arguments:
            if isinstance(each.ty, relax.TensorType):
                parts.append(tensor_argument(each.ty.dtype, map(self._size, each.ty.shape)))
                buffers.append(self._evaluate(each))
            else:
                parts.append(self._size(each))
        text = f"call_tvm(__tvm_ffi_{name}, f, {braced(parts)})"
        self._model.add(name, text, buffers, recordable=True)

    def weights(self) -> Iterator[np.ndarray]:
        return self._model.weights()

    def source(self) -> str:
        """To follow the dispatchers in their unit."""
        declarations = "".join(
            f'extern "C" int8cuda::PackedFunction __tvm_ffi_{name};\n'
            for name in self._external.values()
        )
        model = self._model.text()
        return f'#include "codegen/relax/call_tvm.cuh"\n{declarations}{model}'
