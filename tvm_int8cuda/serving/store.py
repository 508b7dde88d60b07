"""A session's compiled files in the kernel cache, so that a restart compiles nothing."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path

import onnx

from ..codegen.plan import Options
from ..runtime.model import Model
from ..support.gpu import Gpu
from ..support.tracing import log
from ..support.tvm_version import package_folder
from ..toolchain.build import PACKAGE
from ..toolchain.cache import cache_folder, cached, digest
from ..toolchain.locate import cxx_version, find_toolkit
from .limits import Limits


@functools.cache
def _compiler(gpu: Gpu) -> str:
    """Any change to the package or to its tools may change what it builds."""
    files = sorted(
        p for p in PACKAGE.rglob("*.*") if p.suffix in (".py", ".cuh", ".h", ".ll", ".jsonl")
    )
    # A TVM that was built by hand has no version that can be read without importing it.
    tvm = package_folder("tvm", "apache-tvm")
    libraries = sorted([*tvm.glob("libtvm*"), *tvm.glob("lib/libtvm*"), tvm / "__init__.py"])
    builds = [(path.name, path.stat().st_size, int(path.stat().st_mtime)) for path in libraries]
    tools = builds, find_toolkit(gpu.arch).version, cxx_version()
    return digest(repr(tools), *(path.read_bytes() for path in files))


def _contents(model: onnx.ModelProto) -> list[str]:
    """Piece by piece, as a whole model may be too large to serialize."""
    found = []
    for message in (model, model.graph):
        for field, value in message.ListFields():
            if field.name != "graph":
                parts = (
                    [value] if isinstance(value, str | int) or hasattr(value, "Clear") else value
                )
                found += [field.name, *(digest(_bytes(part)) for part in parts)]
    return found


def _bytes(part: object) -> bytes:
    return part.SerializeToString() if hasattr(part, "SerializeToString") else str(part).encode()


class Store:
    def __init__(self, model: onnx.ModelProto, options: Options, given: Limits, gpu: Gpu) -> None:
        records = b""
        with contextlib.suppress(OSError):  # the compiler says what is wrong with the path
            records = Path(options.records).read_bytes() if options.records else b""
        settings = repr((dataclasses.replace(options, records=None), given, gpu))
        self._key = digest(_compiler(gpu), settings, records, *_contents(model))

    def known_limits(self) -> list[Limits]:
        """Those that this model was compiled for, the roomiest first."""
        found = []
        for path in cache_folder().glob(f"{self._key}-*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):  # pruned or damaged
                found.append(Limits(**json.loads(path.read_text())))
        return sorted(found, key=lambda limits: -limits.volume)

    def file(self, limits: Limits, compiled: Callable[[], Model]) -> Path:
        text = json.dumps(dataclasses.asdict(limits), sort_keys=True)
        name = f"{self._key}-{digest(text)}"
        path = cached(f"{name}.so", lambda built: compiled().save(built))

        def write(built: Path) -> None:
            built.write_text(text)

        cached(f"{name}.json", write)
        log.info("the model for %s is %s", limits, path)
        return path
