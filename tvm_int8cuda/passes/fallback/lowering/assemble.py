"""Numbers the values of a lowered region, and joins the axes that nothing tells apart."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ....graph import ops
from ....graph.ir import Node
from ....graph.kernels import KernelCall
from ....problems import Affine, Line, Operand, Program, Result
from ....support.dims import Dim
from .lower import Lowering
from .values import Index, Value, Variable


class _Assembler:
    def __init__(self, lowering: Lowering) -> None:
        self.axes = [*(lowering.grid.outer or [Variable(1)]), *lowering.grid.reduced]
        self.lines: dict[Line, int] = {}
        self.operands: dict[object, int] = {}
        self.scalars: dict[object, int] = {}
        self._numbers: dict[Value, int] = {}

    def address(self, index: Index) -> tuple[Affine, tuple[int, ...]]:
        index = index.current(resolved=True)
        own = dict(index.terms)
        computed = {v.meaning: stride for v, stride in index.terms if isinstance(v.meaning, Value)}
        strides = (*(own.get(axis, 0) for axis in self.axes), *computed.values())
        return Affine(index.offset, strides), tuple(map(self.number, computed))

    def number(self, value: Value) -> int:
        if value not in self._numbers:
            at, args = self.address(value.at) if value.at else (None, ())
            args += tuple(map(self.number, value.args))
            source = value.source
            sources = self.operands if value.op == "load" else self.scalars
            number = sources.setdefault(source, len(sources)) if source else value.number
            guard = self.number(value.guard) if value.guard else None
            line = Line(value.op, value.dtype, args, at, number, guard)
            self._numbers[value] = self.lines.setdefault(line, len(self.lines))
        return self._numbers[value]


def _without(program: Program, axis: int, shape: Sequence[Dim]) -> Program:
    def shorter(at: Affine) -> Affine:
        return Affine(at.offset, ops.resized(at.strides, axis))

    return replace(
        program,
        shape=tuple(shape),
        reduced=program.reduced - (axis >= len(program.shape) - program.reduced),
        lines=tuple(replace(x, at=shorter(x.at)) if x.at else x for x in program.lines),
        results=tuple(replace(x, at=shorter(x.at)) for x in program.results),
    )


def _join_axes(program: Program) -> Program:
    for axis in reversed(range(len(program.shape) - 1)):
        high, low = program.shape[axis : axis + 2]
        if axis + 1 != len(program.shape) - program.reduced and all(
            at.strides[axis] == at.strides[axis + 1] * low for _, at in program.addresses()
        ):
            shape = (*program.shape[:axis], high * low, *program.shape[axis + 2 :])
            program = _without(program, axis, shape)
    return program


def assemble(
    lowering: Lowering, stored: Sequence[tuple[Node, Index, Value]], watched: Collection[Node]
) -> KernelCall:
    assembler, results = _Assembler(lowering), []
    for node, index, value in stored:
        rounds = value.op == "round_to_half" and node.dtype == "float16"
        line = assembler.number(value.args[0] if rounds else value)
        at, _ = assembler.address(index)
        results.append(Result(line, at, node.size, node.dtype, rounds and node in watched))
    nodes = [node for node in assembler.operands if isinstance(node, Node)]
    scalars = [source[1] for source in assembler.scalars if isinstance(source, tuple)]
    program = Program(
        tuple(axis.extent for axis in assembler.axes),
        len(lowering.grid.reduced),
        tuple(Operand(node.size, node.dtype) for node in nodes),
        tuple(assembler.lines),
        tuple(results),
    )
    operands = {f"x{i}": node for i, node in enumerate(nodes)}
    operands["scalars"] = ops.const(scalars or [0], "float32")
    return KernelCall(_join_axes(program), operands, name=stored[0][0].name)
