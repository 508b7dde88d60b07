"""From a model's name to its quantized parts, which are kept in the cache."""

import dataclasses
import importlib.resources
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..driver.onnx_runtime import explained, onnxruntime_session
from ..hub.media import is_media_model
from ..hub.repository import Repository
from ..problems import Arrays
from ..serving.declared import free_inputs
from ..support.errors import Int8CudaError
from ..support.tracing import log
from ..toolchain.cache import cached, digest
from .description import describe, lacking
from .head import PROMPT_LENGTH, add_head
from .inputs import as_pairs, as_texts
from .network import float_network, read_settings
from .saved import SETTINGS_FILE, Parts, Settings, read_parts
from .scores import ACTIVATIONS
from .tokens import Tokenizer

_LONGEST_SAMPLE = 512  # tokens


def input_types(model: onnx.ModelProto) -> dict[str, np.dtype]:
    to_dtype = onnx.helper.tensor_dtype_to_np_dtype
    return {x.name: to_dtype(x.type.tensor_type.elem_type) for x in free_inputs(model)}


def shipped_samples(as_pairs: bool) -> list[Any]:
    """Questions and passages. A cross-encoder gets each question with its answer, and with another."""
    file = importlib.resources.files(__package__) / "samples.jsonl"
    questions, passages = zip(*map(json.loads, file.read_bytes().splitlines()), strict=True)
    if as_pairs:
        others = passages[1:] + passages[:1]
        return [*zip(questions, passages, strict=True), *zip(questions, others, strict=True)]
    return [*passages, *questions, " ".join(passages[:6]), " ".join(passages[-8:]), ""]


def _feeds(
    model: onnx.ModelProto, tokenizer: Tokenizer, settings: Settings, items: list[Any]
) -> list[Arrays]:
    """The model's prompts take turns, so that calibration sees each."""
    types, feeds = input_types(model), []
    prompts = list(dict.fromkeys(["", *settings.prompts.values()]))
    for number, item in enumerate(items):
        tokens = tokenizer([item], prompt := prompts[number % len(prompts)])
        if tokens.lengths[0]:
            feeds.append(tokenizer.arrays(tokens, types))
            if PROMPT_LENGTH in types:
                feeds[-1][PROMPT_LENGTH] = np.array([[tokenizer.prompt_length(prompt)]])
    return feeds


def _made(repository: Repository, samples: Sequence[Any] | None, options: dict[str, Any]) -> Parts:
    from ..quantizer import quantize_model

    description = describe(repository)
    is_cross_encoder = description.is_cross_encoder
    if is_cross_encoder and description.activation not in ACTIVATIONS:
        raise lacking(repository, f"the activation {description.activation}")
    items = shipped_samples(is_cross_encoder) if samples is None else samples
    if not items or isinstance(items[0], str) == is_cross_encoder:
        wanted = "pairs of a query and a document" if is_cross_encoder else "texts"
        raise Int8CudaError(
            f"the samples for {repository.name} must be {wanted}. Give a few dozen."
        )
    items = as_pairs(items) if is_cross_encoder else as_texts(items)
    definition, settings = read_settings(repository, description)
    longest = min(settings.max_seq_length, _LONGEST_SAMPLE)
    tokenizer = dataclasses.replace(settings, max_seq_length=longest).tokenizer(definition)
    model = float_network(repository, description, tokenizer, settings.has_types)
    add_head(model, repository, description)
    log.warning("quantizing it, with %d sample texts", len(items))
    feeds = _feeds(model, tokenizer, settings, items)
    int8, report = quantize_model(model, feeds, **options)
    with explained("the quantized model"):
        dimension = onnxruntime_session(int8).run(None, feeds[0])[0].shape[1]
    accuracy = {**report, "summary": int8.doc_string}
    return Parts(
        int8, definition, dataclasses.replace(settings, dimension=dimension, accuracy=accuracy)
    )


def _own_version() -> str:
    """Any change to these layers may change the parts."""
    package = Path(__file__).parents[1]
    files = sorted(
        x for layer in ("hub", "quantizer", "text") for x in package.glob(f"{layer}/**/*.*")
    )
    return digest(*(x.read_bytes() for x in files if x.suffix in (".py", ".jsonl")))


def prepared(
    repository: Repository, samples: list[Any] | None, logs_accuracy: bool = True, **options: Any
) -> Parts:
    """`options` are the quantizer's."""
    options = {name: value for name, value in options.items() if value is not None}
    if repository.path(SETTINGS_FILE).exists():
        if samples is not None or options:
            raise Int8CudaError(
                f"{repository.name} is quantized already, so {next(iter(options), 'samples')} "
                "cannot apply. Give the float model."
            )
        repository.fetch("", "model.onnx")
        return read_parts(repository.folder)

    if is_media_model(repository):
        raise Int8CudaError(
            f"{repository.name} is a model of pictures or sound. Run: `tvm-int8cuda quantize`"
        )

    def build(path: Path) -> None:
        parts = _made(repository, samples, options)
        if logs_accuracy:
            log.warning("%s", parts.settings.accuracy["summary"])
        with zipfile.ZipFile(path, "w") as archive:
            for name, contents in parts.files().items():
                archive.writestr(name, contents)

    key = digest(_own_version(), repository.version, ascii((samples, sorted(options.items()))))
    with zipfile.ZipFile(cached(f"{key}.zip", build)) as archive:
        return read_parts(zipfile.Path(archive))
