"""A stand-in for `onnxruntime.InferenceSession`. docs/serving.md says where the two differ."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import onnx

from ..codegen.plan import Options, Plan
from ..codegen.signature import metadata_of
from ..importer.loading import load_onnx, parse_onnx
from ..runtime.container import holds_code
from ..runtime.model import Model, model_of_bytes
from ..support.errors import Int8CudaError, unknown_name
from ..support.files import PathLike
from . import declared
from .binding import IOBinding
from .builds import Builds
from .declared import ModelMetadata, NodeArg
from .values import Value, is_ort_value

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ONNXRUNTIME_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
Feed = Mapping[str, Any]


def _index_in(providers: Any, provider_options: Any) -> int | None:
    """The GPU that a provider's `device_id` names."""
    given = [each[1] for each in providers or () if not isinstance(each, str)]
    for options in (*given, *(provider_options or ())):
        if isinstance(options, Mapping) and "device_id" in options:
            return int(options["device_id"])
    return None


def _read_device(device: str | int) -> tuple[bool, int | None]:
    """Whether it is the CPU, and the GPU's index if it has one."""
    if not (match := re.fullmatch(r"(cpu)|cuda|(?:cuda:)?(\d+)", str(device).strip().lower())):
        raise Int8CudaError(f"device is {device!r}. Give 'cuda', 'cuda:1' or 'cpu'.")
    return bool(match[1]), int(match[2]) if match[2] else None


def _read_options(keywords: dict[str, Any]) -> Options:
    known = [option.name for option in fields(Options)]
    for name in keywords.keys() - {*known, *_ONNXRUNTIME_KEYWORDS}:
        raise Int8CudaError(
            f"there is no option {name!r}. Use device, arch, trust_code, {', '.join(known)}."
        )
    return Options(**{name: keywords[name] for name in known if keywords.get(name) is not None})


class InferenceSession:
    """Runs an int8 ONNX model, or a compiled file. The keywords are those of `compile`."""

    def __init__(
        self,
        path_or_bytes: PathLike | bytes | onnx.ModelProto,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: str | int = "cuda",
        arch: str | None = None,
        trust_code: bool = False,
        **options: Any,
    ) -> None:
        self._on_cpu, index = _read_device(device)
        self._index = _index_in(providers, provider_options) if index is None else index
        self._sess_options, source, chosen = sess_options, path_or_bytes, _read_options(options)
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if not (isinstance(source, bytes | str | onnx.ModelProto) or hasattr(source, "__fspath__")):
            raise Int8CudaError(f"the model is a {type(source).__name__}. Give a path or bytes.")
        in_memory = isinstance(source, bytes | onnx.ModelProto)
        self._model_path = None if in_memory else str(source)  # Optimum reads it
        self._runs: Model | Builds
        if isinstance(source, bytes) and source.startswith(b"\x7fELF"):
            if not trust_code:
                raise Int8CudaError(
                    "these bytes are native code, not an ONNX model. If they are a compiled model "
                    "that you trust, pass trust_code=True."
                )
            self._open_compiled(model_of_bytes(source, self._index), arch, chosen)
        elif self._model_path and holds_code(self._model_path, trust_code):
            self._open_compiled(Model(self._model_path, self._index), arch, chosen)
        else:
            model = parse_onnx(source, "the model") if isinstance(source, bytes) else source
            self._open_onnx(load_onnx(model), arch, chosen)

    def _open_compiled(self, model: Model, arch: str | None, options: Options) -> None:
        if self._on_cpu:
            raise Int8CudaError(
                'a compiled file runs only on a GPU. For "cpu", give the ONNX file.'
            )
        if arch or options != Options():
            raise Int8CudaError(
                "the model is compiled already, so no compile option can apply. Give the ONNX file."
            )
        self._runs, self._metadata = model, ModelMetadata(**model._signature.metadata)
        self._inputs, self._outputs = map(declared.of_compiled, (model.inputs, model.outputs))

    def _open_onnx(self, model: onnx.ModelProto, arch: str | None, options: Options) -> None:
        self._runs = builds = Builds(model, options, arch, self._on_cpu, self._index)
        self._metadata = ModelMetadata(**metadata_of(model))
        self._inputs, self._outputs = declared.of_onnx(builds.model)
        builds.compile_if_all_is_known()

    def __getstate__(self) -> dict[str, Any]:
        """The copy starts on its own process's GPU. onnxruntime's options cannot be pickled."""
        return vars(self) | {"_index": None, "_sess_options": None}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None
    ) -> list[Any]:
        names = self._checked(output_names)
        outputs = self._call(input_feed)
        if any(map(is_ort_value, input_feed.values())):
            return [Value.of(outputs[name]).numpy() for name in names]
        return [outputs[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Feed,
        run_options: Any = None,
    ) -> list[Value]:
        names = self._checked(output_names)
        outputs = self._call(input_dict_ort_values)
        return [Value.of(outputs[name]) for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[np.ndarray], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        if not callable(callback):
            raise Int8CudaError(f"the callback is a {type(callback).__name__}. Give a function.")

        def work() -> None:
            try:
                results, message = self.run(output_names, input_feed), ""
            except Exception as error:  # the caller may be waiting for the callback
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding([each.name for each in self._outputs])

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise Int8CudaError("the binding is another library's. Make it with this io_binding().")
        iobinding._deliver(self._call(iobinding._inputs, iobinding._buffers()))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None, as weights are compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        """Clients read the provider to learn where their tensors belong."""
        return [_CPU if self._on_cpu else _CUDA]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}} if self._on_cpu else {_CUDA: {"device_id": str(self._index or 0)}}

    def get_session_options(self) -> Any:
        return self._sess_options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if _index_in(providers, provider_options) not in (None, self._index or 0):
            raise Int8CudaError("a session cannot move to another GPU. Make a new one there.")

    def disable_fallback(self) -> None:
        """There is none to disable."""

    def enable_fallback(self) -> None:
        """Accepted, but only `device="cpu"` runs on the CPU."""

    def _checked(self, output_names: Sequence[str] | None) -> Sequence[str]:
        known = [each.name for each in self._outputs]
        if isinstance(output_names, str):
            raise Int8CudaError(f"output_names must be a list. Write [{output_names!r}].")
        is_list = isinstance(output_names, Sequence)
        if output_names is not None and not (
            is_list and all(isinstance(x, str) for x in output_names)
        ):
            raise Int8CudaError(f"output_names is {output_names!r}. Give a list of names, or None.")
        for name in set(output_names or ()).difference(known):
            raise unknown_name(name, known, "output")
        return output_names or known

    def _call(self, feed: Feed, buffers: dict[str, Value] | None = None) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise Int8CudaError(f"the inputs are a {type(feed).__name__}. Give a dict, by name.")
        inputs = {name: self._tensor(x) if is_ort_value(x) else x for name, x in feed.items()}
        runs: Model | Builds | Plan = self._runs
        if isinstance(runs, Builds):
            runs, inputs = runs.for_call(inputs)
        if isinstance(runs, Plan):
            return runs.run_reference(inputs)
        if buffers:
            return runs._call_into(inputs, {name: x.tensor() for name, x in buffers.items()})
        return runs(inputs)

    def _tensor(self, value: Any) -> Any:
        return Value.of(value).numpy() if self._on_cpu else Value.of(value).tensor()
