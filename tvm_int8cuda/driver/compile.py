"""Compiling a plan with whichever TVM is in use."""

import contextlib
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Protocol

import numpy as np

from ..codegen.plan import Plan
from ..codegen.registration import register
from ..runtime.builds import Build, BuildWriter
from ..runtime.container import append_description
from ..runtime.model import Model
from ..runtime.report import Report
from ..support.errors import Int8CudaError
from ..support.names import __version__
from ..support.tracing import phase
from ..support.tvm_version import is_relay_generation
from ..toolchain.tvm_loader import import_tvm, require_cuda_compiler


class _Compiler(Protocol):
    runtime: str
    needs_relay: bool

    @property
    def shared_bytes(self) -> int: ...

    def report(self) -> Report: ...

    def export(self, library: Path) -> Iterable[np.ndarray]:
        """Gives the weights of our executor."""


def registered_tvm() -> ModuleType:
    with phase("import TVM"):
        tvm = import_tvm()
        register()
    return tvm


def _compiler(plan: Plan) -> _Compiler:
    registered_tvm()
    if is_relay_generation():
        if plan.strategy.gpu.is_vulkan:
            raise Int8CudaError(
                "--arch vulkan needs TVM 0.27. Under 0.19, give relay.build a Vulkan target: "
                "docs/vulkan.md says how."
            )
        from ..codegen.relay.compiler import Compiler as RelayCompiler

        return RelayCompiler(plan)
    from ..codegen.relax.compiler import Compiler

    return Compiler(plan)


def _joined(reports: list[Report]) -> Report:
    first, *others = reports
    return {**first, "other_arches": others} if others else first


def report_on(*plans: Plan) -> Report:
    return _joined([_compiler(plan).report() for plan in plans])


def _write(plans: Sequence[Plan], path: Path) -> None:
    reports: list[Report] = []
    with contextlib.ExitStack() as stack:
        for plan in plans:
            compiler, library = _compiler(plan), path.with_name("next.so") if reports else path
            reports.append(compiler.report())
            with phase(f"build for {plan.strategy.gpu.name}"):
                weights = compiler.export(library)
            if library is path:
                writer = BuildWriter(file := stack.enter_context(path.open("r+b")))
            build = Build(plan.strategy.gpu.arch, compiler.shared_bytes, int(compiler.needs_relay))
            writer.add(build, library, weights)
        description = {
            "made_by": __version__,
            "tvm": import_tvm().__version__,
            "runtime": compiler.runtime,
            "signature": plans[0].signature.to_json(),
            "report": _joined(reports),
        }
        append_description(file, writer.builds, description)


def compile_plan(*plans: Plan, device: int = 0) -> Model:
    """Several plans are those of one model for different GPUs, and give one file."""
    require_cuda_compiler()
    try:
        with tempfile.TemporaryDirectory() as folder:
            _write(plans, path := Path(folder, "model.so"))
            return Model(path, device)
    except OSError as error:
        raise Int8CudaError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR."
        ) from error
