"""One ONNX model, compiled for whatever shapes its calls turn out to have."""

import contextlib
import functools
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from ..codegen.plan import Options, Plan, make_plan, require_quantized
from ..driver.compile import compile_plan
from ..importer.outputs import keep_only
from ..importer.shapes import declared_dimensions, sizes_by_dimension
from ..runtime.context import current_device
from ..runtime.model import Model
from ..runtime.signature import Extents, Signature
from ..support.child import in_child
from ..support.errors import Int8CudaError, unknown_name
from ..support.gpu import Gpu, choose_gpu, devices, require_device, would_start_cuda
from ..support.shape_text import Shapes, parse_shapes
from ..support.tracing import log
from ..toolchain.build import ToolError
from .declared import free_inputs
from .limits import Limits, Sizes, candidates
from .store import Store

MOST_BUILDS = 4  # that stay loaded, each with its own weights


@dataclass(frozen=True)
class _Build:
    limits: Limits
    gpu: Gpu
    signature: Signature
    runs: Model | Plan  # a plan runs on the CPU


class Builds:
    def __init__(
        self,
        model: onnx.ModelProto,
        options: Options,
        arch: str | None,
        on_cpu: bool,
        device: int | None,
    ) -> None:
        cut = keep_only(model, options.only_outputs)
        require_quantized(cut.model)
        self.model, self._device = cut.model, device
        self._options = replace(options, shapes=None, max_shapes=None, only_outputs=None)
        self._inputs = {value.name: value for value in free_inputs(cut.model)}
        self._unused = {value.name for value in cut.unused_inputs}
        self._given = Limits(
            *(self._by_dimension(cut.applicable(s)) for s in (options.shapes, options.max_shapes))
        )
        self._arch, self._on_cpu = arch and Gpu.named(arch).name, on_cpu
        self._held: list[_Build] = []  # the newest first
        self._start()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._holding = functools.lru_cache(4096)(self._find)

    def __getstate__(self) -> dict[str, Any]:
        """Plans for the CPU are left out, as making them again is quicker than sending them."""
        state = {n: x for n, x in vars(self).items() if n not in ("_lock", "_holding", "_gpu")}
        return state | {"_held": [] if self._on_cpu else self._held, "_device": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def compile_if_all_is_known(self) -> None:
        known = self._given.most | self._given.fixed
        free = [d for x in self._inputs.values() for d in declared_dimensions(x, None)]
        if not all(isinstance(d, int) or d in known for d in free):
            return
        most = {name: size for name, size in known.items() if name not in self._given.fixed}
        limits = Limits(self._given.fixed, most)
        if not would_start_cuda():
            if self._arch or devices():
                self._held = [self._build(limits, {})]
        elif not self._on_cpu:
            self._build_in_child(limits)

    def _build_in_child(self, limits: Limits) -> None:
        """CUDA does not survive a fork, and a server may fork its workers after making a session."""
        found = () if self._arch else in_child(devices)
        if not self._arch and (self._device or 0) >= len(found):
            return  # the first call says what is missing
        gpu = Gpu.named(self._arch) if self._arch else found[self._device or 0].gpu

        def compiled() -> Model:
            log.warning("compiling the model for %s, for %s", gpu.name, limits)
            options = replace(self._options, shapes=limits.fixed, max_shapes=limits.most)
            return in_child(functools.partial(_compile, *_pieces(self.model), gpu, options))

        path = Store(self.model, self._options, self._given, gpu).file(limits, compiled)
        model = Model(path, self._device)
        self._held = [_Build(limits, gpu, model._signature, model)]

    def for_call(self, inputs: Mapping[str, Any]) -> tuple[Model | Plan, dict[str, Any]]:
        """What runs these inputs, and those of them that it takes."""
        for name in inputs.keys() - self._inputs.keys() - self._unused:
            raise unknown_name(name, self._inputs)
        if missing := [name for name in self._inputs if name not in inputs]:
            raise Int8CudaError(f"no value was given for {', '.join(missing)}. Pass every input.")
        used = {name: inputs[name] for name in self._inputs}
        shapes = tuple(_shape_of(*each) for each in used.items())
        if not (build := self._holding(shapes)):
            with self._lock:
                build = self._find(shapes) or self._grow(dict(zip(used, shapes, strict=True)))
                self._holding = functools.lru_cache(4096)(self._find)
        return build.runs, used

    def _by_dimension(self, shapes: Shapes) -> Sizes:
        given = parse_shapes(shapes)
        declared = {
            name: declared_dimensions(value, len(given[name]) if name in given else None)
            for name, value in self._inputs.items()
        }
        return sizes_by_dimension(given, declared)

    @functools.cached_property
    def _gpu(self) -> Gpu:
        if self._on_cpu or self._arch:
            return choose_gpu(self._arch, or_default=True)
        index = (current_device() if devices() else 0) if self._device is None else self._device
        return require_device('For the slow NumPy reference, pass device="cpu".', index).gpu

    def _find(self, shapes: tuple[Extents, ...]) -> _Build | None:
        for build in self._held:
            if self._gpu.runs_code_for(build.gpu):
                with contextlib.suppress(Int8CudaError):
                    build.signature.sizes(dict(zip(self._inputs, shapes, strict=True)))
                    return build
        return None

    def _grow(self, shapes: dict[str, Extents]) -> _Build:
        sizes = self._by_dimension(shapes)
        for name, size in self._given.fixed.items():
            if sizes.get(name, size) != size:
                raise Int8CudaError(
                    f"{name!r} is {sizes[name]}, but shapes= fixes it at {size}. Leave that out."
                )
        *roomy, tightest = self._worth_trying(
            sizes, max(map(math.prod, shapes.values()), default=1)
        )
        for limits in roomy:
            try:
                return self._hold(self._build(limits, shapes))
            except ToolError:
                raise
            except Int8CudaError as error:
                log.info("the model cannot take %s: %s", limits, error)
        return self._hold(self._build(tightest, shapes))

    def _hold(self, build: _Build) -> _Build:
        kept = [each for each in self._held if not build.limits.includes(each.limits)]
        self._held = [build, *kept][:MOST_BUILDS]
        return build

    def _worth_trying(self, sizes: Sizes, elements: int) -> list[Limits]:
        stored = [] if self._on_cpu else self._store().known_limits()
        latest = self._held[0].limits if self._held else Limits({}, {})
        batches = {str(d) for x in self._inputs.values() for d in declared_dimensions(x, 1)[:1]}
        lengths = {size for tensor in self.model.graph.initializer for size in tensor.dims}
        found = [each for each in stored if each.covers(sizes)][:1]
        for each in candidates(sizes, elements, batches, lengths, self._given, latest):
            if each not in found:
                found.append(each)
        return found

    def _store(self) -> Store:
        return Store(self.model, self._options, self._given, self._gpu)

    def _build(self, limits: Limits, shapes: dict[str, Extents]) -> _Build:
        """A model may take fewer shapes than its limits allow, but it must take `shapes`, if any."""

        def checked(signature: Signature) -> Signature:
            if shapes:
                signature.sizes(shapes)
            return signature

        def plan(doing: str) -> Plan:
            options = replace(self._options, shapes=limits.fixed, max_shapes=limits.most)
            made = make_plan(self.model, self._gpu, options)
            checked(made.signature)
            log.warning("%s, for %s", doing, limits)
            return made

        if self._on_cpu:
            made = plan("preparing the NumPy reference")
            return _Build(limits, self._gpu, made.signature, made)
        path = self._store().file(
            limits, lambda: compile_plan(plan(f"compiling the model for {self._gpu.name}"))
        )
        model = Model(path, self._device)
        return _Build(limits, self._gpu, checked(model._signature), model)


def _pieces(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """Without its weights, and those, as a whole model may be too large to pickle."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    bare.graph.ClearField("initializer")
    return bare, list(model.graph.initializer)


def _compile(
    model: onnx.ModelProto, weights: list[onnx.TensorProto], gpu: Gpu, options: Options
) -> Model:
    model.graph.initializer.extend(weights)
    return compile_plan(make_plan(model, gpu, options))


def _shape_of(name: str, value: Any) -> Extents:
    try:
        shape = tuple(value.shape if hasattr(value, "shape") else np.shape(value))
    except ValueError as error:
        raise Int8CudaError(f"input {name!r} is ragged. Pad its rows to one length.") from error
    if 0 in shape:
        raise Int8CudaError(f"input {name!r} is empty, with the shape {shape}. Skip this call.")
    return shape
