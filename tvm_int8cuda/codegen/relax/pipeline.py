"""The pipeline "int8cuda", top to bottom."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax.backend import gpu_generic
from tvm.relax.backend.cuda import pipeline as stock

from ...runtime.signature import Signature
from ...strategy.choice import Choice
from ...strategy.selection import Strategy
from ...support.errors import Int8CudaError
from ...support.files import PathLike
from ...support.names import NAME
from ...support.tracing import NO_DUMP, Dump
from ...toolchain.build import Unit
from ...toolchain.tvm_source import cuda_source_with_host
from ...vulkan.device import NO_DOT_NOTE
from ...vulkan.module import may_have_dot
from ..faults import can_fault
from ..model_source import executor_units
from ..targets import backends_of, gpu_of
from . import codegen
from .commands import Commands
from .lift_scratch import lift_scratch
from .link_externally import link_externally
from .overwrite_residuals import overwrite_residuals
from .partition import partition
from .provenance import fuse_ops_keeping_names
from .schedules import apply_schedules
from .watch_faults import watch_faults
from .workarounds import fold_constants, rewrite_cuda_graph

T = relax.transform
_OURS = {
    "FoldConstant": fold_constants,
    "FuseOps": fuse_ops_keeping_names,
    "ApplyDefaultSchedule": apply_schedules,
}


@relax.expr_functor.mutator
class _CallKernels(relax.PyExprMutator):
    """What RunCodegen does to calls. It would also build at once, and apart from everything else."""

    def __init__(self, module: Any, names: Any) -> None:
        super().__init__(module)
        self.names = names

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if not (isinstance(call.op, relax.GlobalVar) and call.op.name_hint in self.names):
            return call
        return relax.call_dps_packed(
            call.op.name_hint, list(call.args), list(getattr(call.ty, "fields", [call.ty]))
        )


def schedule(module: Any, target: Any) -> tuple[Any, dict[str, Choice]]:
    """A partitioned module with one call for each launch, and the choices behind those that are ours."""
    ours = {n: f for n, f in module.functions_items() if f.attrs.get("Codegen") == NAME}
    choices = codegen.choices_of(list(ours.values()))
    for choice in choices.values():
        if choice.gpu != gpu_of(target):
            raise Int8CudaError(
                f"the module was partitioned for {choice.gpu.name}, and the target is "
                f"{gpu_of(target).name}. Pass the target to partition_for_int8cuda."
            )
    caller = _CallKernels(module, choices)
    rest = {
        name: caller.visit_expr(function) if isinstance(function, relax.Function) else function
        for name, function in module.functions_items()
        if name not in ours
    }
    passes = [
        T.DecomposeOpsForInference(),
        *stock.library_dispatch_passes(target),
        *(_OURS.get(each.info.name, each) for each in stock.legalize_passes(target)),
        lift_scratch,
        T.RewriteDataflowReshape(),
        T.DeadCodeElimination(),
    ]
    with target:
        return tvm.transform.Sequential(passes)(
            tvm.IRModule(rest, module.attrs, module.global_infos)
        ), choices


def _capturing_symbols(function: Any) -> Any:
    """Lets a function with bounded symbolic sizes plan its memory once, and run under CUDA graphs."""
    bounded = list(function.attrs.get("tir_var_upper_bound", {}))
    if not bounded:
        return function
    return function.with_attr(
        {
            "relax.rewrite_cuda_graph.capture_symbolic_vars": bounded,
            # Outputs take their largest size, or the pool would keep a buffer for every shape.
            "relax.memory_plan_dynamic_func_output": True,
        }
    )


def with_allocations(module: Any, target: Any, choices: Mapping[str, Choice]) -> Any:
    """Each result is allocated by a call of its own, and then passed to its kernel."""
    module = module.clone()
    for name, function in module.functions_items():
        module[name] = (
            _capturing_symbols(function) if isinstance(function, relax.Function) else function
        )
    passes = [T.ToNonDataflow(), T.RemovePurityChecking(), T.CallTIRRewrite()]
    with target:
        module = tvm.transform.Sequential(passes)(module)
        return overwrite_residuals(module, choices)


def build(
    module: Any,
    choices: dict[str, Choice],
    target: Any,
    dump: Dump = NO_DUMP,
    signature: Signature | None = None,
    narrows: bool = False,
) -> tuple[Any, Iterable[np.ndarray]]:
    """Compiles all the CUDA of a scheduled module, and leaves TVM only the VM's bytecode to make.

    With a `signature`, the module also gets our executor, whose weights are the second result.
    """
    arch = gpu_of(target).arch
    kernels = {
        n.name_hint: f for n, f in module.functions_items() if isinstance(f, tvm.tirx.PrimFunc)
    }
    kernels = {name: f for name, f in kernels.items() if not f.attrs.get("tirx.is_host_func")}
    names = {name: f"int8cuda_tvm_{name}" for name in kernels}
    module = with_allocations(module, target, choices)
    commands = Commands(module["main"], choices, names, signature) if signature else None
    units = codegen.kernel_units(choices, arch, commands.source() if commands else "")
    units += codegen.support_units(arch)
    if signature:
        units += executor_units(arch)
    if kernels:
        named = {
            names[name]: f.with_attr("global_symbol", names[name]) for name, f in kernels.items()
        }
        units.append(Unit(cuda_source_with_host(tvm.IRModule(named), target), arch, ("tvm_ffi",)))
    external = codegen.external_modules(units, [*choices, *names.values()], dump)

    with target, tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        module = rewrite_cuda_graph(T.StaticPlanBlockMemory()(module))
        module = link_externally(module, names)
        if can_fault((choice.problem for choice in choices.values()), narrows):
            module = watch_faults(module, narrows)
        module = tvm.transform.Sequential(stock.finalize_passes(target)[2:])(module)
    module = module.with_attr("external_mods", [*module.attrs.get("external_mods", []), *external])
    return module, commands.weights() if commands else []


def build_for_vulkan(module: Any, target: Any) -> Any:
    """The kernels stay TIR, which TVM builds when it links the module."""
    with target:
        finalize = tvm.transform.Sequential(gpu_generic.finalize_passes(target)[1:])
        return finalize(T.StaticPlanBlockMemory()(with_allocations(module, target, {})))


def pipeline(
    backends: str | Sequence[str] | None = None,
    records: PathLike | None = None,
    float: str = "fp16",
) -> Any:
    @tvm.transform.module_pass(opt_level=0, name=NAME)
    def run(module: Any, context: Any) -> Any:
        target = tvm.target.Target.current(allow_none=True)
        if target is None or "gpu" not in target.keys:
            raise Int8CudaError(
                "the pipeline int8cuda needs a GPU target. Pass tvm_int8cuda.target()."
            )
        module = partition(
            module, Strategy(gpu_of(target), backends or backends_of(target), records), float
        )
        if gpu_of(target).is_vulkan:
            if not may_have_dot(target):
                warnings.warn(f"int8cuda: the target {NO_DOT_NOTE}", stacklevel=1)
            return build_for_vulkan(schedule(module, target)[0], target)
        return build(*schedule(module, target), target, narrows=float == "fp16")[0]

    return run
