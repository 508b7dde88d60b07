"""A user's `torch.nn.Module` and its samples, as a float ONNX model and its feeds."""

import copy
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from ..problems import Arrays
from ..support import npz
from ..support.errors import Int8CudaError
from ..support.tracing import log
from .export import export, failing_as


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "numpy"):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise Int8CudaError(f"a sample holds a {type(value).__name__}. Give tensors or arrays.")
    return array.astype("float32", copy=False) if array.dtype.kind == "f" else array


def _feed(sample: Any, names: list[str], is_open: bool) -> Arrays:
    """What follows the parameters of `forward`, such as a data loader's labels, is left out."""
    if isinstance(sample, Mapping):
        return {name: _array(x) for name, x in sample.items() if name != "labels"}
    given = sample if isinstance(sample, tuple | list) else [sample]
    names = [*names, *(f"input_{i}" for i in range(len(names), len(given)) if is_open)]
    return {name: _array(x) for name, x in zip(names, given, strict=False)}


def _named(outputs: Any, name: str = "output") -> dict[str, Any]:
    if hasattr(outputs, "numpy"):
        return {name: outputs}
    if isinstance(outputs, Mapping):
        parts = [(key if name == "output" else f"{name}_{key}", x) for key, x in outputs.items()]
    else:
        each = outputs if isinstance(outputs, tuple | list) else ()
        parts = [(f"{name}_{number}", x) for number, x in enumerate(each)]
    return {key: x for label, part in parts for key, x in _named(part, label).items()}


def _free_axes(feeds: list[Arrays]) -> dict[str, dict[int, str]]:
    """Those that differ among the samples. Axes that always have the same size share a name."""
    names: dict[tuple[int, ...], str] = {}
    free: dict[str, dict[int, str]] = {name: {} for name in feeds[0]}
    for name, first in feeds[0].items():
        for axis in range(1, first.ndim):
            sizes = tuple(feed[name].shape[axis] for feed in feeds)
            if len(set(sizes)) > 1:
                label = "seq" if first.ndim == 2 else f"{name}_{axis}"
                free[name][axis] = names.setdefault(
                    sizes, f"{name}_{axis}" if label in names.values() else label
                )
    return free


def _row_size(feed: Arrays) -> int:
    return sum(x[:1].size for x in feed.values() if x.ndim)


def _stretched(feed: Arrays, free: dict[str, dict[int, str]], batch: int) -> Arrays:
    return {
        name: x[np.arange(batch) % len(x)] if 0 in free[name] else x for name, x in feed.items()
    }


def export_module(module: Any, samples: Any) -> tuple[onnx.ModelProto, list[Arrays]]:
    """The first axis is free, and so are a text's length and any size that the samples differ in."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    is_open = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    if isinstance(samples, str | os.PathLike):
        samples = npz.read_arrays(samples, npz.array_names(samples))
    is_one = isinstance(samples, Mapping | tuple) or hasattr(samples, "shape")
    every = [samples] if is_one else samples if isinstance(samples, Iterable) else []
    feeds = [_feed(sample, names, is_open) for sample in every]
    if not (feeds and feeds[0]):
        raise Int8CudaError("a module needs samples. Give a list of typical inputs, as samples=.")
    if len({tuple(sorted((name, x.ndim) for name, x in feed.items())) for feed in feeds}) > 1:
        raise Int8CudaError("the samples differ in their inputs or ranks. Give each the same.")
    with failing_as("copy the module", "Export it to ONNX yourself, and give that."):
        module = copy.deepcopy(module).cpu().float().eval()
    positional = [name for name in feeds[0] if is_open and name not in names]

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        outputs = module(*inputs.values()) if positional else module(**inputs)
        if not (named := _named(outputs)):
            raise Int8CudaError("the module gives no tensor. Have its forward return one.")
        return named

    free = _free_axes(feeds)
    first, last = min(feeds, key=_row_size), max(feeds, key=_row_size)
    if "input_ids" in first and first["input_ids"].ndim == 2 and not free["input_ids"]:
        tokens = [name for name, x in first.items() if x.shape == first["input_ids"].shape]
        last = last | {name: last[name][:, : max(last[name].shape[1] - 1, 1)] for name in tokens}
        free |= {name: {1: "seq"} for name in tokens}
    batched = {
        name: axes | {0: "batch"} if first[name].ndim else axes for name, axes in free.items()
    }
    if all(len({len(x) for x in feed.values() if x.ndim}) == 1 for feed in feeds):
        try:
            trials = [_stretched(first, batched, 2), _stretched(last, batched, 3)]
            return export(module, call, trials, batched), feeds
        except Int8CudaError as error:
            log.warning("trying the samples' own first axis, as a free one fails: %s", error)
    return export(module, call, [first, last], free), feeds
