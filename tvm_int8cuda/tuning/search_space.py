"""The tensorcore schedule as a search space for MetaSchedule."""

import tarfile
import tempfile
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

from ..backends.tir import TensorCore, wmma
from ..backends.tir.configs import padded
from ..codegen.targets import make_target
from ..problems import Gemm
from ..support.errors import Int8CudaError
from ..support.gpu import Gpu
from ..toolchain.build import Unit, compile_units, link_object
from ..toolchain.tvm_source import WMMA_LOWERING, cuda_source_with_host


def _build(module: Any, target: Any, params: Any) -> Any:
    """Runs in MetaSchedule's builder processes."""
    function = module["main"].with_attr("global_symbol", "int8cuda_gemm")
    with tvm.transform.PassContext(config=WMMA_LOWERING):
        source = cuda_source_with_host(
            tvm.IRModule({"int8cuda_gemm": function}), target, is_entry=True
        )
    unit = Unit(source, Gpu.named(str(target.attrs["arch"])).arch, ("tvm_ffi",))
    return link_object(compile_units([unit]))


def _export(linked: Any) -> str:
    """As an archive of objects, which is what MetaSchedule's runners load."""
    path = f"{tempfile.mkdtemp()}/gemm.tar"  # the tuner removes the folder
    with tarfile.open(path, "w:gz") as archive:
        archive.add(linked, "gemm.o")
    return path


def search_space(m: int, n: int, k: int, batch: int, gpu: Gpu) -> dict[str, Any]:
    problem, backend = Gemm(m, n, k, batch), TensorCore()
    if reason := backend.refusal(problem, gpu):
        raise Int8CudaError(f"the tensorcore backend does not take {problem}: {reason}.")
    # All schedules start from one computation, so they must pad alike.
    every: list[Any] = backend.configs(problem, gpu, problem)
    least = min(padded(problem, config.tile) for config in every)
    configs = [config for config in every if padded(problem, config.tile) == least]

    def schedules(start: Any) -> list[Any]:
        branches = [start.copy() for _ in configs]
        for branch, config in zip(branches, configs, strict=True):
            wmma.apply(branch, problem, config)
        return branches

    return {
        "mod": wmma.unscheduled(problem, configs[0]).with_attr("global_symbol", "main"),
        "target": make_target(gpu),
        "space": ms.space_generator.ScheduleFn(
            schedules, sch_rules=[], postprocs=[], mutator_probs={}
        ),
        "strategy": "replay-trace",
        "cost_model": "random",
        "builder": ms.builder.LocalBuilder(timeout_sec=120, f_build=_build, f_export=_export),
    }
