"""Runs a partitioned Relax module on the CPU: TVM compiles its own operators with LLVM, and each
composite function runs its reference. So all that is emitted for a GPU is checked without one.
"""

import numpy as np
import tvm
from tvm import relax

from tvm_int8cuda.relax.emit import REFERENCE
from tvm_int8cuda.strategy import Choice


@tvm.register_global_func(REFERENCE, override=True)
def _reference(choice, *arguments):
    choice = Choice.loads(str(choice))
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


def run_on_llvm(module, *arrays):
    module = module.clone()
    for name, function in module.functions_items():
        if "Codegen" in function.attrs:
            module[name] = function.without_attr("Codegen").without_attr("global_symbol")
    module = relax.transform.LambdaLift()(module)
    result = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](
        *map(tvm.runtime.tensor, arrays)
    )
    return [result.numpy()] if hasattr(result, "numpy") else [each.numpy() for each in result]
