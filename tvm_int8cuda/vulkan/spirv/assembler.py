"""Writes one shader's declarations and instructions. It knows nothing of TVM.

Values are SPIR-V's ids, and types are NumPy's names. Integer types have no sign: instructions do.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from . import codes
from .codes import BuiltIn, Capability, Decoration, Storage

U32 = "uint32"
SCALAR_BYTES = 8  # for each push constant: Scalar in ../runtime/shaders.h
Instruction = tuple[str, tuple[int, ...]]

# Whether the bytes of each operand are signed.
_DOTS = {"SDot": (True, True), "UDot": (False, False), "SUDot": (True, False)}


@functools.cache
def bits(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


def _text(string: str) -> list[int]:
    raw = string.encode()
    return np.frombuffer(raw.ljust(len(raw) // 4 * 4 + 4, b"\0"), "<u4").tolist()


class Assembler:
    def __init__(self) -> None:
        self.threads = [1, 1, 1]
        self._last_id, self._capabilities = 0, {Capability.SHADER}
        self._glsl, self._main, self._entry = self.new_id(), self.new_id(), self.new_id()
        self._known: dict[tuple[object, ...], int] = {}
        self._inputs: dict[BuiltIn, int] = {}
        self._decorations: list[Instruction] = []
        self._declarations: list[Instruction] = []
        self._locals: list[Instruction] = []
        self._body: list[Instruction] = []

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    # Declarations

    def _declare(self, op: str, *operands: int, of_type: int = 0) -> int:
        made = self.new_id()
        self._declarations.append((op, (of_type, made, *operands)[not of_type :]))
        return made

    def _shared(self, op: str, *operands: int, of_type: int = 0) -> int:
        if (key := (op, of_type, *operands)) not in self._known:
            self._known[key] = self._declare(op, *operands, of_type=of_type)
        return self._known[key]

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations.append(("Decorate", (target, decoration, *operands)))

    def type(self, dtype: str) -> int:
        if dtype == "bool":
            return self._shared("TypeBool")
        if (width := bits(dtype)) != 32:
            self._capabilities.add(Capability[dtype.removeprefix("u").upper()])
        if dtype.startswith("float"):
            return self._shared("TypeFloat", width)
        return self._shared("TypeInt", width, 0)

    def const(self, value: float, dtype: str = U32) -> int:
        if dtype == "bool":
            return self._shared(f"Constant{bool(value)}", of_type=self.type(dtype))
        with np.errstate(over="ignore"):
            raw = np.array(value).astype(dtype).tobytes().ljust(4, b"\0")
        words = np.frombuffer(raw, "<u4").tolist()
        return self._shared("Constant", *words, of_type=self.type(dtype))

    def _variable(self, storage: Storage, of_type: int) -> int:
        pointer = self._shared("TypePointer", storage, of_type)
        if storage != Storage.FUNCTION:
            return self._declare("Variable", storage, of_type=pointer)
        self._locals.append(("Variable", (pointer, made := self.new_id(), storage)))
        return made

    def _block(self, storage: Storage, members: Sequence[int]) -> int:
        struct = self._declare("TypeStruct", *members)
        self.decorate(struct, Decoration.BLOCK)
        for i in range(len(members)):
            offset = struct, i, Decoration.OFFSET, SCALAR_BYTES * i
            self._decorations.append(("MemberDecorate", offset))
        return self._variable(storage, struct)

    def local(self, dtype: str) -> int:
        return self._variable(Storage.FUNCTION, self.type(dtype))

    def array(self, storage: Storage, dtype: str, length: int) -> int:
        of_type = self._shared("TypeArray", self.type(dtype), self.const(length))
        return self._variable(storage, of_type)

    def buffer(self, binding: int, dtype: str) -> int:
        """One binding may be seen both as bytes and as words."""
        if (key := ("buffer", binding, self.type(dtype))) not in self._known:
            if bits(dtype) < 32:
                self._capabilities.add(Capability[f"BUFFER_{bits(dtype)}_BIT"])
            elements = self._declare("TypeRuntimeArray", self.type(dtype))
            self.decorate(elements, Decoration.ARRAY_STRIDE, bits(dtype) // 8)
            self._known[key] = made = self._block(Storage.BUFFER, [elements])
            self.decorate(made, Decoration.DESCRIPTOR_SET, 0)
            self.decorate(made, Decoration.BINDING, binding)
        return self._known[key]

    def push_constants(self, dtypes: Sequence[str]) -> list[int]:
        """Their values."""
        if not dtypes:
            return []
        block = self._block(Storage.PUSH_CONSTANT, list(map(self.type, dtypes)))
        return [
            self.op("Load", each, self.pointer(Storage.PUSH_CONSTANT, each, block, self.const(i)))
            for i, each in enumerate(dtypes)
        ]

    def built_in(self, which: BuiltIn, axis: int) -> int:
        if which not in self._inputs:
            vector = self._shared("TypeVector", self.type(U32), 3)
            self._inputs[which] = self._variable(Storage.INPUT, vector)
            self.decorate(self._inputs[which], Decoration.BUILT_IN, which)
        at = self.pointer(Storage.INPUT, U32, self._inputs[which], self.const(axis))
        return self.op("Load", U32, at)

    # Instructions

    def emit(self, op: str, *operands: int) -> None:
        self._body.append((op, operands))

    def op(self, op: str, dtype: str, *operands: int) -> int:
        """An instruction with a result, of SPIR-V itself or of GLSL.std.450."""
        if op in codes.GLSL:
            op, operands = "ExtInst", (self._glsl, codes.GLSL[op], *operands)
        self.emit(op, self.type(dtype), made := self.new_id(), *operands)
        return made

    def pointer(self, storage: Storage, dtype: str, *path: int) -> int:
        of_type = self._shared("TypePointer", storage, self.type(dtype))
        self.emit("AccessChain", of_type, made := self.new_id(), *path)
        return made

    def cast(self, x: int, old: str, new: str) -> int:
        if self.type(old) == self.type(new):
            return x
        if old == "bool":
            return self.op("Select", new, x, self.const(1, new), self.const(0, new))
        if new == "bool":
            differs = "FUnordNotEqual" if old[0] == "f" else "INotEqual"
            return self.op(differs, new, x, self.const(0, old))
        source, target = ({"i": "S", "u": "U", "f": "F"}[dtype[0]] for dtype in (old, new))
        if (source == "F") != (target == "F"):
            return self.op(f"Convert{source}To{target}", new, x)
        return self.op(f"{source}Convert", new, x)

    def barrier(self) -> None:
        scope = self.const(codes.WORKGROUP_SCOPE)
        self.emit("ControlBarrier", scope, scope, self.const(codes.ACQUIRE_RELEASE_WORKGROUP))

    def branch(self, condition: int, *arms: Callable[[], None]) -> None:
        """The second arm, if there is one, is for a false condition."""
        labels, merge = [self.new_id() for _ in arms], self.new_id()
        self.emit("SelectionMerge", merge, 0)
        self.emit("BranchConditional", condition, *[*labels, merge][:2])
        for label, arm in zip(labels, arms, strict=True):
            self.emit("Label", label)
            arm()
            self.emit("Branch", merge)
        self.emit("Label", merge)

    def _fall_into(self, label: int) -> None:
        self.emit("Branch", label)
        self.emit("Label", label)

    @contextlib.contextmanager
    def loop(self, condition: Callable[[], int]) -> Iterator[None]:
        header, test, body, again, merge = (self.new_id() for _ in range(5))
        self._fall_into(header)
        self.emit("LoopMerge", merge, again, 0)
        self._fall_into(test)
        self.emit("BranchConditional", condition(), body, merge)
        self.emit("Label", body)
        yield
        self._fall_into(again)
        self.emit("Branch", header)
        self.emit("Label", merge)

    # The whole shader

    @property
    def has_dots(self) -> bool:
        return any(op in _DOTS for op, _ in self._body)

    def expand_dots(self) -> None:
        """Puts plain multiplications in place of each dot product, for a device that has none."""
        body, self._body = self._body, []
        offsets, eight = [self.const(8 * i) for i in range(4)], self.const(8)
        for op, operands in body:
            if op not in _DOTS:
                self.emit(op, *operands)
                continue
            of_type, result, *words, _ = operands
            products = []
            for offset in offsets:
                pair = (
                    self.op(f"BitField{'S' if is_signed else 'U'}Extract", U32, word, offset, eight)
                    for word, is_signed in zip(words, _DOTS[op], strict=True)
                )
                products.append(self.op("IMul", U32, *pair))
            total = functools.reduce(functools.partial(self.op, "IAdd", U32), products)
            self.emit("CopyObject", of_type, result, total)

    def assemble(self, name: str) -> bytes:
        void = self._shared("TypeVoid")
        signature = self._shared("TypeFunction", void)
        dots = {Capability.DOT, Capability.DOT_OF_PACKED_BYTES} if self.has_dots else set()
        needs = sorted(self._capabilities | dots)
        instructions: list[tuple[str, Sequence[int]]] = [
            *(("Capability", [each]) for each in needs),
            *(("Extension", _text(text)) for of, text in codes.EXTENSIONS.items() if of in needs),
            ("ExtInstImport", [self._glsl, *_text("GLSL.std.450")]),
            ("MemoryModel", [codes.LOGICAL, codes.GLSL450]),
            ("EntryPoint", [codes.GL_COMPUTE, self._main, *_text(name), *self._inputs.values()]),
            ("ExecutionMode", [self._main, codes.LOCAL_SIZE, *self.threads]),
            *self._decorations,
            *self._declarations,
            ("Function", [void, self._main, 0, signature]),
            ("Label", [self._entry]),
            *self._locals,
            *self._body,
            ("Return", []),
            ("FunctionEnd", []),
        ]
        words = [codes.MAGIC, codes.VERSION, 0, self._last_id + 1, 0]
        for op, operands in instructions:
            words += (len(operands) + 1) << 16 | codes.OPCODES[op], *operands
        return np.array(words, "<u4").tobytes()
