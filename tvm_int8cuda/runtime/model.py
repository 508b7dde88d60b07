"""A compiled model, as Python sees it."""

import shutil
import tempfile
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..support.errors import Int8CudaError
from ..support.files import PathLike, atomic_path
from ..support.gpu import Gpu, require_device
from ..support.tvm_version import is_relay_generation
from ..toolchain.libraries import load_library
from ..toolchain.tvm_loader import import_tvm
from .container import read_description
from .report import Report
from .session import Session
from .signature import Signature

_STARTING = threading.Lock()


class Model:
    """Call it with its inputs by name. `compile` and `load` make one."""

    def __init__(self, path: PathLike, device: int = 0) -> None:
        self._description = read_description(path)
        self._signature = Signature.from_json(self._description["signature"])
        # Held open, so that the model stays whole if the file is replaced or removed.
        self._file = Path(path).open("rb")  # noqa: SIM115
        self._device = device
        self._session: Session | None = None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """NumPy arrays in give NumPy arrays out; tensors on the GPU give tensors on the GPU."""
        return (self._session or self._start()).call({**inputs, **named} if inputs else named)

    def save(self, path: PathLike) -> None:
        with atomic_path(path) as temporary:
            shutil.copyfile(self._contents, temporary)

    def inspect(self) -> Report:
        """What runs where, and why."""
        return self._description["report"]

    @property
    def _contents(self) -> str:
        return f"/proc/self/fd/{self._file.fileno()}"

    def _start(self) -> Session:
        with _STARTING:
            self._session = self._session or self._open()
        return self._session

    def _open(self) -> Session:
        built = Gpu.named(self.inspect()["arch"])
        device = require_device("Without one, run the ONNX file with --device cpu.", self._device)
        if not device.gpu.runs_code_for(built):
            raise Int8CudaError(
                f"the model was compiled for {built.name}, and this GPU is {device.name} "
                f"({device.gpu.name}). Compile it with --arch {device.gpu.name}."
            )
        if self._description["runtime"] != ("relay" if is_relay_generation() else "relax"):
            raise Int8CudaError(
                f"the model was compiled with TVM {self._description['tvm']}, which is of the other "
                "generation. Run it with that TVM, or compile it again."
            )
        for name in self.inspect()["libraries"]:
            load_library(name)
        import_tvm(compiler=False)
        if is_relay_generation():
            from .relay_session import RelaySession as Opened
        else:
            from .relax_session import RelaxSession as Opened  # type: ignore[assignment]
        with tempfile.TemporaryDirectory() as folder:
            # A new name each time, or the loader would hand back a file that it saw under the old.
            link = Path(folder, f"{uuid.uuid4().hex}.so")
            link.symlink_to(self._contents)
            return Opened(link, self._signature, self._device)


def load(path: PathLike, device: int = 0) -> Model:
    """Opens a compiled file. Its weights go to the GPU with this index at the first call."""
    return Model(path, device)
