"""C++ that takes a choice's arguments in a front end's order, and calls the right launcher."""

import numpy as np

from ..graph import ops
from ..graph.ir import Node
from ..graph.kernels import KernelCall, base
from ..problems import Spec
from ..strategy.choice import Choice
from ..support import dims
from ..toolchain.cache import digest

QUOTIENT = "({0} > 0 ? ({0}) / {1} : 0)"


def name_of(choice: Choice) -> str:
    return f"int8cuda_{choice.problem.op}_{digest(choice.dumps())[:12]}"


def operand_slots(choice: Choice) -> list[str]:
    """The problem's inputs, then the packed weights if the kernel has any."""
    return [*choice.problem.inputs, *(["packed"] if choice.kernels[0].pack else [])]


def arguments(choice: Choice, kernel: Node) -> list[Node]:
    """One for each of `operand_slots`."""
    inputs = list(map(base, kernel.inputs))
    if not (pack := choice.kernels[0].pack):
        return inputs
    b = KernelCall.of(kernel).operands["b"].value.reshape(choice.problem.inputs["b"].largest_shape)
    return [*inputs, ops.const(np.ascontiguousarray(pack(b)))]


def results(choice: Choice) -> dict[str, Spec]:
    """The workspace is one more result, so that TVM plans its memory with the rest."""
    workspace = {"workspace": Spec((choice.workspace,), "uint8")} if choice.workspace else {}
    return choice.problem.outputs | workspace


def dispatcher(choice: Choice) -> str:
    """Defines `Status NAME(void* const* arguments, const int64_t* symbols, void* stream)`."""
    problem = choice.problem
    order = [*operand_slots(choice), *results(choice)]

    def argument(slot: str) -> str:
        return f"arguments[{order.index(slot)}]" if slot in order else "nullptr"

    def size(dim: dims.Dim) -> str:
        return dims.spell(dim, lambda s: f"symbols[{problem.symbols.index(s)}]", QUOTIENT)

    # A backend takes a problem only if it has no result while an operand is empty.
    elements = dims.product(next(iter(problem.outputs.values())).shape)
    if_empty = (
        [f"  if ({size(elements)} == 0) return nullptr;"] if dims.may_be_zero(elements) else []
    )

    launchers = [kernel.name for kernel in choice.kernels]
    pairs = zip(choice.variants[:-1], launchers, strict=False)
    picked = "".join(f"{size(choice.size)} <= {v.up_to} ? {name} : " for v, name in pairs)
    lines = [
        *(f'extern "C" Launcher {name};' for name in dict.fromkeys(launchers)),
        f"static Status {name_of(choice)}(void* const* arguments, const int64_t* symbols, void* stream) {{",
        *(
            f'  if (symbols[{i}] > {s.limit}) return "a size is over its limit of {s.limit}";\n'
            f"  if (symbols[{i}] < 1) return nullptr;"
            for i, s in enumerate(problem.symbols)
        ),
        *if_empty,
        f"  void* const tensors[] = {{{', '.join(map(argument, problem.slots))}}};",
        f"  const int64_t sizes[] = {{{', '.join(map(size, problem.sizes.values()))}}};",
        f"  return ({picked}{launchers[-1]})(tensors, sizes, {argument('workspace')}, stream);",
        "}",
    ]
    return "\n".join(lines) + "\n"
