"""What the body of one of our composite functions calls: its problem's NumPy reference.

So a partitioned module also runs where our code generator is not used, on a CPU for example.
"""

from typing import Any

import numpy as np

from ...strategy.choice import Choice


def run_reference(stored_choice: str, *arguments: Any) -> None:
    """Takes the symbols' values if there are any, then tensors in the order of dispatch.py."""
    choice = Choice.loads(str(stored_choice))
    problem = choice.problem
    if problem.symbols:
        problem = problem.at(dict(zip(problem.symbols, map(int, arguments[0]), strict=True)))
        arguments = arguments[1:]
    specs = problem.inputs.items()
    operands = {n: x.numpy().reshape(s.shape) for (n, s), x in zip(specs, arguments, strict=False)}
    results = problem.evaluate(operands)
    first = len(arguments) - len(problem.outputs) - bool(choice.workspace)
    for name, tensor in zip(problem.outputs, arguments[first:], strict=False):
        tensor.copyfrom(np.ascontiguousarray(results[name]).reshape(tensor.shape))
