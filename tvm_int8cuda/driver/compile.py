"""Compiling a plan with whichever TVM is in use."""

import tempfile
from pathlib import Path
from types import ModuleType
from typing import Protocol

from ..codegen.plan import Plan
from ..codegen.registration import register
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

    @property
    def shared_bytes(self) -> int: ...

    def report(self) -> Report: ...

    def export(self, library: Path) -> None: ...


def registered_tvm() -> ModuleType:
    with phase("import TVM"):
        tvm = import_tvm()
        register()
    return tvm


def _compiler(plan: Plan) -> _Compiler:
    registered_tvm()
    if is_relay_generation():
        from ..codegen.relay.compiler import Compiler as RelayCompiler

        return RelayCompiler(plan)
    from ..codegen.relax.compiler import Compiler

    return Compiler(plan)


def report_on(plan: Plan) -> Report:
    return _compiler(plan).report()


def compile_plan(plan: Plan, device: int = 0) -> Model:
    require_cuda_compiler()
    compiler = _compiler(plan)
    description = {
        "made_by": __version__,
        "tvm": import_tvm().__version__,
        "runtime": compiler.runtime,
        "signature": plan.signature.to_json(),
        "report": compiler.report(),
        "shared_bytes": compiler.shared_bytes,
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "model.so")
            with phase("build"):
                compiler.export(library)
            append_description(library, description)
            return Model(library, device)
    except OSError as error:
        raise Int8CudaError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR."
        ) from error
