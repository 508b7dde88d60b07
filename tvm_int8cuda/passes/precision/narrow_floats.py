"""Stores in fp16 the float tensors that pass only from our kernels to our kernels, if they suit it."""

from dataclasses import replace

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, substitute
from ...problems import Attention, Norm, Problem, Product, Program, QuantizeRows, SampleGrid
from ...problems.kinds.quantize import FlatProblem
from ...strategy.selection import Strategy
from .tolerances import surely_fits_half

_WORTH_NARROWING = 2**18  # bytes that a generated kernel reads or writes


def _narrowed_program(program: Program, slot: str) -> Program | None:
    specs = program.inputs | program.outputs
    if slot == "scalars" or specs[slot].largest_bytes < _WORTH_NARROWING or not program.is_smooth:
        return None
    operands = tuple(
        replace(x, dtype="float16") if slot == f"x{i}" else x
        for i, x in enumerate(program.operands)
    )
    results = tuple(
        replace(x, dtype="float16", watched=True) if slot == f"out{i}" else x
        for i, x in enumerate(program.results)
    )
    return replace(program, operands=operands, results=results)


def _narrowed(problem: Problem, slot: str) -> Problem | None:
    """The problem with that operand or output in fp16, if it can be."""
    if isinstance(problem, Product) and slot in ("out", "residual"):
        return problem.with_epilogue(**{f"{slot}_dtype": "float16"})
    if isinstance(problem, Norm | Attention) and slot == "out":
        return replace(problem, out_dtype="float16")
    if isinstance(problem, Norm) and slot == "sum":
        return replace(problem, sum_dtype="float16")
    if isinstance(problem, Norm) and slot.startswith("data"):
        terms = list(problem.terms)
        terms[int(slot[4:])] = replace(terms[int(slot[4:])], dtype="float16")
        return replace(problem, terms=tuple(terms))
    if isinstance(problem, Program):
        return _narrowed_program(problem, slot)
    if isinstance(problem, FlatProblem | QuantizeRows | SampleGrid) and slot == "x":
        return replace(problem, dtype="float16")
    return None


def _is_cast_to_half(node: Node) -> bool:
    return node.op == "cast" and node.dtype == "float16"


def _only_rounds(program: Program, source: Node) -> bool:
    """Whether all that it does is to store `source` in fp16."""
    (load, *steps), (result, *more) = program.lines, program.results
    is_whole = load.op == "load" and load.at == result.at and load.guard is None and not more
    is_cast = all(line.op == "round_to_half" for line in steps) and result.dtype == "float16"
    return is_whole and is_cast and result.size == source.size


def _changes(graph: Graph, tensor: Node) -> dict[Node, Problem] | None:
    """Each kernel that touches the tensor, with its new problem; None if one of them cannot."""
    touches = [(tensor.inputs[0], tensor.attrs["name"])] if tensor.op == "output" else []
    for reader in graph.readers(tensor):
        if _is_cast_to_half(reader):
            continue
        if reader.op != "kernel":
            return None
        operands = KernelCall.of(reader).operands
        touches += [(reader, name) for name, x in operands.items() if base(x) is tensor]
    changes: dict[Node, Problem] = {}
    for kernel, slot in touches:
        if not (problem := _narrowed(changes.get(kernel, kernel.attrs["problem"]), slot)):
            return None
        changes[kernel] = problem
    return changes


def narrow_floats(graph: Graph, strategy: Strategy) -> None:
    for tensor in graph.find("output", "const"):
        changes = _changes(graph, tensor) if tensor.dtype == "float32" else None
        if not changes or not all(map(strategy.takes, changes.values())):
            continue
        generated = [k for k, problem in changes.items() if isinstance(problem, Program)]
        # Past the live rows of a packed tensor lies garbage, which would pass for an overflow.
        if generated and (tensor.is_constant or (graph.packing and tensor.inputs[0] in generated)):
            continue
        if not surely_fits_half(tensor):
            continue
        if tensor.is_constant:
            tensor.attrs["value"] = ops.const(tensor.value, "float16").value
        for kernel, problem in changes.items():
            kernel.attrs["problem"] = problem
        views = [tensor]
        for view in views:
            view.dtype = "float16"
            views += [user for user in graph.users(view) if user.op == "reshape"]
        for cast in filter(_is_cast_to_half, graph.readers(tensor)):
            graph.replace(cast, cast.inputs[0])
        for kernel in generated:
            if kernel is not tensor.inputs[0] and _only_rounds(kernel.attrs["problem"], tensor):
                substitute(graph, graph.users(kernel)[0], tensor)
