"""Compiling a plan with whichever TVM is in use."""

import tempfile
from pathlib import Path
from typing import Any

from . import __version__
from .errors import Int8CudaError
from .generation import import_tvm, is_relay_generation
from .plan import Plan
from .runtime.container import append_description
from .runtime.model import Model


def _compiler(plan: Plan) -> Any:
    import_tvm()
    if is_relay_generation():
        from .relay.compiler import Compiler as RelayCompiler

        return RelayCompiler(plan)
    from .relax.compiler import Compiler

    return Compiler(plan)


def report_on(plan: Plan) -> dict[str, Any]:
    return _compiler(plan).report()


def compile_plan(plan: Plan, device: int = 0) -> Model:
    compiler = _compiler(plan)
    description = {
        "made_by": __version__,
        "tvm": import_tvm().__version__,
        "runtime": compiler.runtime,
        "signature": plan.signature.to_json(),
        "report": compiler.report(),
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "model.so")
            compiler.export(library)
            append_description(library, description)
            return Model(library, device)
    except OSError as error:
        raise Int8CudaError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR."
        ) from error
