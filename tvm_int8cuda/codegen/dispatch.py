"""C++ that takes a choice's arguments in a front end's order, and calls the right launcher."""

from collections.abc import Callable, Mapping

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


def _launch(
    choice: Choice, pointers: Mapping[str, str], size: Callable[[dims.Dim], str]
) -> list[str]:
    """A block that starts the variant for the call's sizes, and returns if that fails."""
    problem, launchers = choice.problem, [kernel.name for kernel in choice.kernels]
    given = (*operand_slots(choice), *problem.outputs)
    tensors = (pointers[slot] if slot in given else "nullptr" for slot in problem.slots)
    pairs = zip(choice.variants[:-1], launchers, strict=False)
    picked = "".join(f"{size(choice.size)} <= {v.up_to} ? {name} : " for v, name in pairs)
    workspace = pointers.get("workspace", "nullptr")
    return [
        "  {",
        f"    void* const tensors[] = {{{', '.join(tensors)}}};",
        f"    const int64_t sizes[] = {{{', '.join(map(size, problem.sizes.values()))}}};",
        f"    if (Status failure = ({picked}{launchers[-1]})(tensors, sizes, {workspace}, stream))",
        "      return failure;",
        "  }",
    ]


def dispatcher(choice: Choice) -> str:
    """Defines `Status NAME(void* const* arguments, const int64_t* symbols, void* stream)`."""
    problem = choice.problem
    order = [*operand_slots(choice), *results(choice)]
    pointers = {slot: f"arguments[{i}]" for i, slot in enumerate(order)}

    def size(dim: dims.Dim) -> str:
        return dims.spell(dim, lambda s: f"symbols[{problem.symbols.index(s)}]", QUOTIENT)

    # A backend takes a problem only if it has no result while an operand is empty.
    elements = dims.product(next(iter(problem.outputs.values())).shape)
    if_empty = (
        [f"  if ({size(elements)} == 0) return nullptr;"] if dims.may_be_zero(elements) else []
    )

    if_split = []
    if split := problem.split:
        (first, second), passed = choice.parts, pointers["workspace"]
        pointers["workspace"] = f"static_cast<char*>({passed}) + {choice.passed_bytes}"
        renamed = {slot: pointers[name] for slot, name in split.renamed.items() if name in pointers}
        condition = " || ".join(f"{size(x)} > {size(y)}" for x, y in split.when)
        if_split = [
            f"  if ({condition}) {{",
            *_launch(first, pointers | {"out": passed}, size),
            *_launch(second, pointers | renamed | dict.fromkeys(split.slots, passed), size),
            "  return nullptr;",
            "  }",
        ]

    launchers = dict.fromkeys(kernel.name for kernel in choice.all_kernels)
    lines = [
        *(f'extern "C" Launcher {name};' for name in launchers),
        f"static Status {name_of(choice)}(void* const* arguments, const int64_t* symbols, void* stream) {{",
        *(
            f'  if (symbols[{i}] > {s.limit}) return "a size is over its limit of {s.limit}";\n'
            f"  if (symbols[{i}] < 1) return nullptr;"
            for i, s in enumerate(problem.symbols)
        ),
        *if_empty,
        *if_split,
        *_launch(choice, pointers, size),
        "  return nullptr;",
        "}",
    ]
    return "\n".join(lines) + "\n"
