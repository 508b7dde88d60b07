"""A compiled model, as Python sees it."""

import ctypes
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..support.arguments import checked
from ..support.errors import Int8CudaError
from ..support.files import PathLike, atomic_path
from ..support.gpu import Gpu, devices, require_device
from ..support.shape_text import Shapes
from ..support.tvm_version import is_relay_generation
from ..toolchain.libraries import load_library
from ..toolchain.tvm_loader import import_tvm
from .builds import Build, best_build, builds_of
from .container import FORMAT, private_copy, read_description
from .context import current_device, on_gpu
from .failures import explained
from .report import Report
from .signature import Signature
from .tensor_info import TensorInfo, describe
from .warm_up import warm_up_calls

if TYPE_CHECKING:  # it imports TVM, which loading and inspecting a file do not need
    from .session import Session
    from .vulkan_session import VulkanSession

WORKSPACES = 4
_STARTING = threading.Lock()


class Model:
    """Call it with its inputs by name. `compile` and `load` make one."""

    def __init__(
        self, path: PathLike, device: int | None = 0, *, workspaces: int = WORKSPACES
    ) -> None:
        if not isinstance(workspaces, int) or workspaces < 1:
            raise Int8CudaError(f"workspaces is {workspaces!r}. Give a whole number of 1 or more.")
        self._file = private_copy(path)  # so that the model stays whole if the file is written over
        self._description = read_description(self._contents, name=path)
        self._signature = Signature.from_json(self._description["signature"])
        self._device, self._workspaces = device, workspaces
        self._session: Session | VulkanSession | None = None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the file's bytes. The copy runs on its process's current GPU."""
        return model_of_bytes, (Path(self._contents).read_bytes(), None, self._workspaces)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """NumPy arrays in give NumPy arrays out; tensors on the GPU give tensors on the GPU."""
        return (self._session or self._start()).call({**inputs, **named} if inputs else named)

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return describe(self._signature, self._signature.inputs)

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        return describe(self._signature, self._signature.outputs)

    def warm_up(self, shapes: Shapes | Sequence[Shapes] = None) -> None:
        """Does now what would slow the first calls down: at these shapes, or at sizes of all kinds."""
        for inputs in warm_up_calls(self._signature, shapes):
            self(inputs)

    def save(self, path: PathLike) -> None:
        with atomic_path(path) as temporary:
            shutil.copyfile(self._contents, temporary)

    def inspect(self) -> Report:
        """What runs where, and why. A file's further architectures are under "other_arches"."""
        return self._description["report"]

    @property
    def _reports(self) -> list[Report]:
        return [self.inspect(), *self.inspect().get("other_arches", ())]

    @property
    def _gpu(self) -> Gpu:
        """What its first build is for."""
        return Gpu.named(self.inspect()["arch"])

    @property
    def _contents(self) -> str:
        return f"/proc/self/fd/{self._file.fileno()}"

    def _call_into(self, inputs: dict[str, Any], buffers: dict[str, Any]) -> dict[str, Any]:
        """An output is its buffer if it could be written there, and else a new tensor."""
        return self._start().call_into(inputs, buffers)

    def _start(self) -> "Session | VulkanSession":
        with _STARTING:
            self._session = self._session or self._open()
        return self._session

    def _build_for_gpu(self) -> tuple[Build, Report]:
        if self._gpu.is_vulkan:
            return builds_of(self._description)[0], self.inspect()
        if self._device is None:
            self._device = current_device() if devices() else 0
        device = require_device("Without one, run the ONNX file with --device cpu.", self._device)
        builds = builds_of(self._description)
        return (best := best_build(builds, device)), self._reports[builds.index(best)]

    def _open(self) -> "Session | VulkanSession":
        build, report = self._build_for_gpu()
        if self._description["runtime"] != ("relay" if is_relay_generation() else "relax"):
            raise Int8CudaError(
                f"the model was compiled with TVM {self._description['tvm']}, which is of the other "
                "generation. Run it with that TVM, or compile it again."
            )
        for name in report["libraries"]:
            load_library(name)
        import_tvm(compiler=False)
        if self._gpu.is_vulkan:
            from .vulkan_session import VulkanSession

            return VulkanSession(self._file, self._signature, self._device or 0)
        with explained(), on_gpu(device := self._device or 0):
            session = self._session_of(build, device)
        # Otherwise glibc keeps much of the host memory that loading the weights took.
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
        return session

    def _session_of(self, build: Build, device: int) -> "Session":
        from .executor.loading import named, open_executor
        from .session import Session

        if self._description["format"] < FORMAT:
            from .stored import open_stored

            with named(self._file.fileno()) as library:
                executor = open_stored(library, self._signature, device, self._workspaces)
        else:
            executor = open_executor(self._file, build, self._signature, device, self._workspaces)
        return Session(executor, self._signature, device)


def model_of_bytes(contents: bytes, device: int | None, workspaces: int = WORKSPACES) -> Model:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(contents)
        file.flush()
        return Model(file.name, device, workspaces=workspaces)


@checked
def load(path: PathLike, device: int | None = 0, *, workspaces: int = WORKSPACES) -> Model:
    """Opens a compiled file. Its weights go to the GPU with this index at the first call.

    With None for an index, it is the GPU that is current then. Up to `workspaces` calls run at once.
    """
    return Model(path, device, workspaces=workspaces)
