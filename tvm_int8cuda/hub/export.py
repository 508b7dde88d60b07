"""Exporting PyTorch's models to ONNX."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..importer.loading import load_onnx
from ..problems import Arrays
from ..support.errors import Int8CudaError
from .extras import require
from .repository import Repository, first_line

OPSET = 17
_MOST_DIFFERENCE = 0.01  # of an output's largest value


@contextlib.contextmanager
def failing_as(job: str, cure: str) -> Iterator[None]:
    """PyTorch and transformers raise errors of every type."""
    try:
        yield
    except (Int8CudaError, MemoryError):
        raise
    except Exception as error:
        raise Int8CudaError(f"cannot {job}: {first_line(error)}. {cure}") from error


def load_pretrained(repository: Repository, part: str, loader: str, **settings: Any) -> Any:
    """A float32 model of transformers. `loader` names its class."""
    torch, transformers = (
        require(x, "exporting a model", "hub") for x in ("torch", "transformers")
    )
    folder = repository.fetch_weights(part)
    declared = repository.settings(part, "config.json")
    if declared.get("auto_map") and declared.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Int8CudaError(
            f"{repository.name} needs code from its repository, which is never run. Export it "
            "yourself, as onnx/model.onnx in its folder."
        )
    with failing_as(f"load {repository.name}", "Check that transformers loads it."):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.update({"use_cache": False, **settings})
        model, loading = getattr(transformers, loader).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    unread = ("pooler.", "masked_spec_embed")  # a bare encoder's, which its output does not use
    if any(key.startswith("pooler.") for key in loading["missing_keys"]):
        model.pooler = None
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith(unread)):
        raise Int8CudaError(
            f"{repository.name} has no weights for {', '.join(missing[:3])}, so they would be "
            "random. Give a model that was saved whole."
        )
    return model.eval()


def export(
    module: Any,
    call: Callable[[dict[str, Any]], Mapping[str, Any]],
    feeds: Sequence[Arrays],
    free: Mapping[str, Mapping[int, str]],
) -> onnx.ModelProto:
    """`call` runs the module on tensors by name, and names its outputs.

    The first feed is traced. The last checks the result, as a trace may hold for one shape only.
    """
    torch = require("torch", "exporting a model", "hub")
    names = list(feeds[0])
    first, last = ({n: torch.tensor(feed[n]) for n in names} for feed in (feeds[0], feeds[-1]))

    def forward(_: Any, *inputs: Any) -> tuple[Any, ...]:
        return tuple(call(dict(zip(names, inputs, strict=True))).values())

    wrapper = type("Exported", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = module
    cure = "Export it to ONNX yourself, and give that."
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's doubts are settled by the check
        with failing_as("run the model in PyTorch", "Check that the inputs suit it."):
            traced, expected = ({n: x.numpy() for n, x in call(y).items()} for y in (first, last))
        with failing_as("export the model", cure):
            torch.onnx.export(
                wrapper.eval(),
                tuple(first.values()),
                path := str(Path(folder, "model.onnx")),
                input_names=names,
                output_names=list(expected),
                dynamic_axes={name: dict(axes) for name, axes in free.items()},
                opset_version=OPSET,
                dynamo=False,
            )
        with failing_as("run the exported model", cure):
            _check(path, feeds[-1], expected)
        model = load_onnx(path)
    sizes = {
        (feeds[0][name].shape[axis], feeds[-1][name].shape[axis]): size
        for name, axes in free.items()
        for axis, size in axes.items()
    }
    for value in model.graph.output:
        _declare(value, traced[value.name].shape, expected[value.name].shape, sizes)
    return model


def _declare(
    value: onnx.ValueInfoProto,
    first: tuple[int, ...],
    last: tuple[int, ...],
    free: dict[tuple[int, int], str],
) -> None:
    """The exporter makes up names for an output's sizes, and clients allocate by them."""
    if any(a == b for a, b in free):
        return  # the two runs do not tell the sizes apart
    for dim, pair in zip(
        value.type.tensor_type.shape.dim, zip(first, last, strict=True), strict=False
    ):
        if pair in free:
            dim.dim_param = free[pair]
        elif pair[0] == pair[1]:
            dim.dim_value = pair[0]


def _check(path: str, feed: Arrays, expected: Arrays) -> None:
    runtime = require("onnxruntime", "exporting a model", "hub")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    found = session.run(list(expected), {x.name: feed[x.name] for x in session.get_inputs()})
    for (name, want), have in zip(expected.items(), found, strict=True):
        most = _MOST_DIFFERENCE * np.abs(want, dtype="float64").max()
        if have.shape != want.shape or not np.allclose(have, want, 0, most):
            raise ValueError(f"its {name!r} is not PyTorch's, as it branches on shapes or values")
