"""Sends int8 models to our session, in libraries that make onnxruntime's sessions themselves.

Its classes are changed in place, so it does not matter whether a library has imported them already.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from ..driver.onnx_runtime import import_onnxruntime
from ..importer.loading import is_quantized, load_structure
from ..support.errors import Int8CudaError
from ..support.gpu import devices, require_device
from ..support.tracing import log
from .session import InferenceSession, _read_device, _read_options

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_patches: list[dict[str, Any]] = []  # our session's keywords; the last are in force


def _wants_gpu(providers: Sequence[Any] | None) -> bool:
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    return not {_CUDA, "TensorrtExecutionProvider"}.isdisjoint(names) and bool(devices())


class PatchedSession(InferenceSession):
    """A client keeps its tensors where its provider says, so this reports the one that it asked for."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **options)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._has_gpu_tensors = _wants_gpu(providers)

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        gpu = {_CUDA: {"device_id": str(self._index or 0)}} if self._has_gpu_tensors else {}
        return gpu | {_CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        super().set_providers(providers, provider_options)
        self._has_gpu_tensors = _wants_gpu(providers)


def _why_theirs(cls: type, model: Any, options: Any) -> str | None:
    if not cls.__module__.startswith("onnxruntime."):
        return f"it is opened by the subclass {cls.__name__}"
    if getattr(options, "optimized_model_filepath", None):
        return "onnxruntime is asked to write an optimized copy"
    try:
        return None if is_quantized(load_structure(model, oldest_opset=1)) else "it is not int8"
    except Int8CudaError as error:
        return f"we cannot read it: {error}"


def _new_session(
    cls: type, path_or_bytes: Any = None, sess_options: Any = None, *given: Any, **named: Any
) -> Any:
    """Python does not call onnxruntime's __init__ on an object of another class."""
    if not _patches or path_or_bytes is None or cls.__module__.startswith("tvm_int8cuda."):
        return object.__new__(cls)
    name = "a model in memory" if isinstance(path_or_bytes, bytes) else path_or_bytes
    if reason := _why_theirs(cls, path_or_bytes, sess_options):
        log.warning("onnxruntime runs %s, as %s", name, reason)
        return object.__new__(cls)
    log.warning("tvm-int8cuda runs %s, on %s", name, _patches[-1]["device"])
    return PatchedSession(path_or_bytes, sess_options, *given, **named | _patches[-1])


def _new_binding(cls: type, session: Any = None) -> Any:
    return session.io_binding() if isinstance(session, InferenceSession) else object.__new__(cls)


@functools.cache
def _install() -> None:
    """For good, as Python cannot take a class's __new__ back. With no patch open, it does nothing."""
    onnxruntime = import_onnxruntime()
    their_providers = onnxruntime.get_available_providers

    def available_providers() -> list[str]:
        """CUDA comes last, so a client that takes the first gives a float model one that works."""
        theirs = their_providers()
        return [*theirs, _CUDA] if _patches and _CUDA not in theirs else theirs

    classes = onnxruntime.capi.onnxruntime_inference_collection
    classes.InferenceSession.__new__ = staticmethod(_new_session)
    classes.IOBinding.__new__ = staticmethod(_new_binding)
    vars(onnxruntime)["get_available_providers"] = available_providers


def patch_onnxruntime(device: str | int = "cuda", **options: Any) -> contextlib.ExitStack:
    """From now on we run the int8 models that onnxruntime is given. `options` are `compile`'s.

    Closing the result, or leaving its `with` block, ends that for new sessions.
    """
    on_cpu, index = _read_device(device)
    if not on_cpu:
        require_device('For the slow NumPy reference, pass device="cpu".', index or 0)
    _read_options({name: x for name, x in options.items() if name != "arch"})
    _install()
    _patches.append(keywords := {"device": device, **options})
    undo = contextlib.ExitStack()
    undo.callback(_patches.remove, keywords)
    return undo
