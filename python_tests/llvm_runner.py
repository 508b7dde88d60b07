"""Runs a partitioned Relax module on the CPU: TVM compiles its own operators with LLVM, and each
composite function runs its reference. So all that is emitted for a GPU is checked without one.
"""

import tvm
from tvm import relax


def built_for_llvm(module):
    module = module.clone()
    for name, function in module.functions_items():
        if "Codegen" in function.attrs:
            module[name] = function.without_attr("Codegen").without_attr("global_symbol")
    module = relax.transform.LambdaLift()(module)
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]

    def run(*arrays):
        result = main(*map(tvm.runtime.tensor, arrays))
        return [result.numpy()] if hasattr(result, "numpy") else [each.numpy() for each in result]

    return run


def run_on_llvm(module, *arrays):
    return built_for_llvm(module)(*arrays)
