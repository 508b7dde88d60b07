"""TIR's statements, and a whole kernel."""

import functools
from typing import Any

import tvm

from .assembler import U32, Assembler
from .codes import BuiltIn, Storage
from .expressions import Expressions, Memory, split


def is_buffer(param: Any) -> bool:
    return isinstance(param.ty, tvm.ir.PointerType)


class _Statements(Expressions):
    def write(self, s: Any) -> None:
        match kind := type(s).__name__:
            case "SeqStmt":
                for each in s.seq:
                    self.write(each)
            case "Bind":
                self.values[s.var] = self.value(s.value)
                if split(s.var.ty) in (("int32", 1), ("int64", 1)):  # to prove alignments with
                    self.analyzer.bind(s.var, s.value, allow_override=True)
            case "DeclBuffer":
                source = s.data.args[0] if isinstance(s.data, tvm.ir.Call) else s.data
                self.memories[s.buffer] = self.memories[source]
            case "AllocBuffer":
                self.allocate(s.buffer)
            case "BufferStore":
                self.store(s.buffer, s.indices[0], s.value)
            case "AttrStmt":
                if s.attr_key == "thread_extent":
                    self._bind_thread(s.node, s.value)
                self.write(s.body)
            case "IfThenElse":
                arms = (arm for arm in (s.then_case, s.else_case) if arm is not None)
                writers = (functools.partial(self.write, arm) for arm in arms)
                self.asm.branch(self.scalars(s.condition)[0], *writers)
            case "For":
                self._count(s)
            case "While":
                with self.asm.loop(lambda: self.scalars(s.condition)[0]):
                    self.write(s.body)
            case "Evaluate":
                if getattr(getattr(s.value, "op", None), "name", "").endswith("tvm_storage_sync"):
                    self.asm.barrier()
                else:
                    self.value(s.value)
            case _:
                raise NotImplementedError(f"the statement {kind}")

    def _bind_thread(self, thread: Any, extent: Any) -> None:
        level, _, letter = str(thread.thread_tag).partition(".")
        axis, which = "xyz".index(letter), BuiltIn.WORKGROUP_ID
        if level == "threadIdx":
            self.asm.threads[axis], which = int(extent), BuiltIn.LOCAL_INVOCATION_ID
        index = self.asm.built_in(which, axis)
        self.values[thread.var] = [self.asm.cast(index, U32, split(thread.var.ty)[0])]

    def _count(self, loop: Any) -> None:
        asm, dtype = self.asm, split(loop.loop_var.ty)[0]
        first, extent, step = (
            asm.const(1, dtype) if e is None else self.scalars(e, dtype)[0]
            for e in (loop.min, loop.extent, loop.step)
        )
        counter, end = asm.local(dtype), asm.op("IAdd", dtype, first, extent)
        asm.emit("Store", counter, first)
        with asm.loop(lambda: asm.op("SLessThan", "bool", asm.op("Load", dtype, counter), end)):
            self.values[loop.loop_var] = [now := asm.op("Load", dtype, counter)]
            self.write(loop.body)
            asm.emit("Store", counter, asm.op("IAdd", dtype, now, step))


def translate(kernel: Any) -> Assembler:
    """Raises NotImplementedError, with the name of what it has no translation for."""
    writer = _Statements(asm := Assembler())
    for binding, param in enumerate(filter(is_buffer, kernel.params)):
        writer.memories[param] = Memory(Storage.BUFFER, binding)
    scalars = [param for param in kernel.params if not is_buffer(param)]
    values = asm.push_constants([split(param.ty)[0] for param in scalars])
    writer.values.update((param, [x]) for param, x in zip(scalars, values, strict=True))
    writer.write(kernel.body)
    return asm
