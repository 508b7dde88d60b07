"""TIR's expressions, loads and stores. A vector is a list of scalars, or four bytes in one Word."""

import math
from dataclasses import dataclass
from typing import Any

import tvm

from . import codes, functions
from .assembler import U32, Assembler
from .codes import Storage

# For signed, unsigned, float and bool operands.
_BINARY = {
    "Add": ("IAdd", "IAdd", "FAdd", "LogicalOr"),
    "Sub": ("ISub", "ISub", "FSub"),
    "Mul": ("IMul", "IMul", "FMul", "LogicalAnd"),
    "Div": ("SDiv", "UDiv", "FDiv"),
    "Mod": ("SRem", "UMod", "FRem"),
    "Min": ("SMin", "UMin", "NMin", "LogicalAnd"),
    "Max": ("SMax", "UMax", "NMax", "LogicalOr"),
    "EQ": ("IEqual", "IEqual", "FOrdEqual", "LogicalEqual"),
    "NE": ("INotEqual", "INotEqual", "FUnordNotEqual", "LogicalNotEqual"),
    "LT": ("SLessThan", "ULessThan", "FOrdLessThan"),
    "LE": ("SLessThanEqual", "ULessThanEqual", "FOrdLessThanEqual"),
    "GT": ("SGreaterThan", "UGreaterThan", "FOrdGreaterThan"),
    "GE": ("SGreaterThanEqual", "UGreaterThanEqual", "FOrdGreaterThanEqual"),
    "And": ("LogicalAnd",) * 4,
    "Or": ("LogicalOr",) * 4,
    "LShift": ("ShiftLeftLogical",) * 2,
    "RShift": ("ShiftRightArithmetic", "ShiftRightLogical"),
    "BitwiseAnd": ("BitwiseAnd",) * 3 + ("LogicalAnd",),
    "BitwiseOr": ("BitwiseOr",) * 3 + ("LogicalOr",),
    "BitwiseXor": ("BitwiseXor",) * 3 + ("LogicalNotEqual",),
}


class Word(int):
    """The id of a uint32 that holds four bytes."""


Value = list[int] | Word


@dataclass(frozen=True)
class Memory:
    storage: Storage
    place: int  # a buffer's binding, or else a variable
    dtype: str = ""  # of a variable's elements
    holds_words: bool = True  # whether four bytes can be read at once


def split(ty: Any) -> tuple[str, int]:
    """A type's scalar, and its lanes."""
    scalar, _, lanes = str(getattr(ty, "dtype", ty)).partition("x")
    return scalar, int(lanes or 1)


def _is_word(dtype: str, lanes: int) -> bool:
    return lanes == 4 and dtype.endswith("int8")


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


class Expressions:
    def __init__(self, asm: Assembler) -> None:
        self.asm, self.analyzer = asm, tvm.sym.Analyzer()
        self.values: dict[Any, Value] = {}
        self.memories: dict[Any, Memory] = {}

    def _lanes(self, value: Value) -> list[int]:
        if not isinstance(value, Word):
            return value
        asm = self.asm
        shifted = (asm.op("ShiftRightLogical", U32, value, asm.const(8 * i)) for i in range(4))
        return [asm.cast(x, U32, "uint8") for x in shifted]

    def _word(self, value: Value) -> Word:
        if isinstance(value, Word):
            return value
        asm, packed = self.asm, self.asm.const(0)
        for i, byte in enumerate(value):
            placed = asm.op("ShiftLeftLogical", U32, asm.cast(byte, "uint8", U32), asm.const(8 * i))
            packed = asm.op("BitwiseOr", U32, packed, placed)
        return Word(packed)

    def scalars(self, e: Any, as_type: str | None = None) -> list[int]:
        found = self._lanes(self.value(e))
        return [self.asm.cast(x, split(e.ty)[0], as_type) for x in found] if as_type else found

    # Memory

    def allocate(self, buffer: Any) -> None:
        dtype, lanes = split(buffer.ty.dtype)
        words = _is_word(dtype, lanes)
        dtype, lanes = (U32, 1) if words else (_stored(dtype), lanes)
        is_shared = str(buffer.ty.storage_scope).startswith("shared")
        storage = Storage.WORKGROUP if is_shared else Storage.FUNCTION
        if not all(isinstance(extent, tvm.tirx.IntImm) for extent in buffer.ty.shape):
            raise NotImplementedError("a kernel's own array of a free size")
        array = self.asm.array(storage, dtype, lanes * math.prod(map(int, buffer.ty.shape)))
        self.memories[buffer] = Memory(storage, array, dtype, words)

    def _pointer(self, memory: Memory, dtype: str, at: int) -> int:
        asm = self.asm
        if memory.storage == Storage.BUFFER:
            block = asm.buffer(memory.place, dtype)
            return asm.pointer(memory.storage, dtype, block, asm.const(0), at)
        if asm.type(dtype) != asm.type(memory.dtype):
            raise NotImplementedError(f"an array of {memory.dtype} that is used as {dtype}")
        return asm.pointer(memory.storage, dtype, memory.place, at)

    def _starts_a_word(self, index: Any) -> bool:
        if type(index).__name__ != "Ramp" or getattr(index.stride, "value", 0) != 1:
            return False
        base = self.analyzer.modular_set(index.base)
        return base.coeff % 4 == base.base % 4 == 0

    def _pointers(self, buffer: Any, index: Any) -> Value:
        """One for each lane, or one to a Word."""
        asm, memory, (dtype, width) = self.asm, self.memories[buffer], split(buffer.ty.dtype)
        if memory.holds_words and _is_word(dtype, width * split(index.ty)[1]):
            if width == 4:
                return Word(self._pointer(memory, U32, *self.scalars(index, U32)))
            if self._starts_a_word(index):
                at = asm.op("ShiftRightLogical", U32, *self.scalars(index.base, U32), asm.const(2))
                return Word(self._pointer(memory, U32, at))
        places = self.scalars(index, U32)
        if width > 1:
            firsts = [asm.op("IMul", U32, at, asm.const(width)) for at in places]
            places = [asm.op("IAdd", U32, at, asm.const(i)) for at in firsts for i in range(width)]
        return [self._pointer(memory, _stored(dtype), at) for at in places]

    def _load(self, buffer: Any, index: Any, dtype: str) -> Value:
        asm, pointers, stored = self.asm, self._pointers(buffer, index), _stored(dtype)
        if isinstance(pointers, Word):
            return Word(asm.op("Load", U32, pointers))
        return [asm.cast(asm.op("Load", stored, each), stored, dtype) for each in pointers]

    def store(self, buffer: Any, index: Any, e: Any) -> None:
        if isinstance(pointers := self._pointers(buffer, index), Word):
            self.asm.emit("Store", pointers, self._word(self.value(e)))
            return
        values = self.scalars(e, _stored(split(buffer.ty.dtype)[0]))
        for pointer, x in zip(pointers, values, strict=True):
            self.asm.emit("Store", pointer, x)

    # Values

    def value(self, e: Any) -> Value:
        asm, kind = self.asm, type(e).__name__
        if kind == "Var":
            return self.values[e]
        dtype, lanes = split(e.ty)
        match kind:
            case "IntImm" | "FloatImm":
                return [asm.const(e.value, dtype)]
            case "TensorLoad":
                return self._load(e.source, e.indices[0], dtype)
            case "Call":
                return self._call(e.op.name.rpartition(".")[2], list(e.args), dtype, lanes)
            case "Cast":
                return self.scalars(e.value, dtype)
            case "Not" | "BitwiseNot":
                op = "LogicalNot" if dtype == "bool" else "Not"
                return [asm.op(op, dtype, x) for x in self.scalars(e.a)]
            case "Broadcast":
                return self.scalars(e.value) * lanes
            case "Ramp":
                ramp, stride = list(self.scalars(e.base)), self.scalars(e.stride, dtype)
                while len(ramp) < lanes:
                    ramp.append(asm.op("IAdd", dtype, ramp[-1], *stride))
                return ramp
            case "Shuffle":
                pool = [x for vector in e.vectors for x in self.scalars(vector)]
                return [pool[int(i)] for i in e.indices]
            case "Select":
                arms = map(self.scalars, (e.true_value, e.false_value))
                choices = zip(self.scalars(e.condition) * lanes, *arms, strict=False)
                return [asm.op("Select", dtype, *each) for each in choices]
            case "Let":
                self.values[e.var] = self.value(e.value)
                return self.value(e.body)
        if kind not in _BINARY:
            raise NotImplementedError(f"the expression {kind}")
        pairs = zip(self.scalars(e.a), self.scalars(e.b), strict=True)
        if (kind, dtype) == ("Div", functions.F32):
            return [functions.divide(asm, *pair) for pair in pairs]
        op = _BINARY[kind]["iufb".index(split(e.a.ty)[0][0])]
        return [asm.op(op, dtype, *pair) for pair in pairs]

    def _call(self, name: str, args: list[Any], dtype: str, lanes: int) -> Value:
        asm = self.asm
        if name == "call_pure_extern":  # TVM's default rules give C's names, such as expf
            name = args.pop(0).value
            name = name if name in functions.NAMES else name.removesuffix("f")
        if name == "likely":
            return self.value(args[0])
        if name == "__dp4a":
            return self._dot(*args)
        if name == "if_then_else":
            return self._either(args[0], args[1:], dtype, lanes)
        operands = list(zip(*map(self.scalars, args), strict=True))
        if name == "reinterpret" and lanes == len(operands):
            is_same = asm.type(dtype) == asm.type(split(args[0].ty)[0])
            return [x if is_same else asm.op("Bitcast", dtype, x) for (x,) in operands]
        if name == "isnan":
            return [asm.op("IsNan", dtype, x) for (x,) in operands]
        if name == "pow" and getattr(args[1], "value", None) == 2:
            return [asm.op("FMul", dtype, x, x) for x, _ in operands]
        if name not in functions.NAMES:
            raise NotImplementedError(f"the function {name}")
        return [functions.call(asm, name, dtype, *each) for each in operands]

    def _dot(self, a: Any, b: Any, total: Any) -> Value:
        # Of mixed operands, the signed one comes first.
        (first, x), (second, y) = sorted(
            (split(e.ty)[0], self._word(self.value(e))) for e in (a, b)
        )
        op = "SUDot" if first != second else "SDot" if first == "int8" else "UDot"
        dot = self.asm.op(op, U32, x, y, codes.PACKED_BYTES)
        return [self.asm.op("IAdd", U32, dot, *self.scalars(total))]

    def _either(self, condition: Any, arms: list[Any], dtype: str, lanes: int) -> Value:
        """Evaluates only one arm, as the other may read out of bounds."""
        asm, is_word = self.asm, _is_word(dtype, lanes)
        held = U32 if is_word else dtype
        slots = [asm.local(held) for _ in range(1 if is_word else lanes)]

        def keep(e: Any) -> None:
            found = [self._word(self.value(e))] if is_word else self.scalars(e)
            for slot, x in zip(slots, found, strict=True):
                asm.emit("Store", slot, x)

        (is_first,) = self.scalars(condition)
        asm.branch(is_first, lambda: keep(arms[0]), lambda: keep(arms[1]))
        results = [asm.op("Load", held, slot) for slot in slots]
        return Word(results[0]) if is_word else results
