"""A text model's tokenizer and float transformer, from its repository."""

import importlib.util
import json
from typing import Any

import numpy as np
import onnx

from ..hub.export import export, failing_as, load_pretrained
from ..hub.extras import require
from ..hub.repository import Repository
from ..importer.loading import is_quantized, load_onnx
from ..importer.outputs import keep_only
from ..serving.declared import free_inputs
from ..support.errors import Int8CudaError
from ..support.tracing import log
from .description import Description
from .saved import Settings
from .tokens import INPUTS, Tokenizer

_UNLIMITED = 8192  # tokens, for a model that states no limit
_CHECKED_LENGTH = 160  # past the windows of local attention
# These count positions from after the padding's id, so two rows of their table are never read.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet")
_ENCODERS_OF = ("t5", "mt5", "umt5")  # of which only the encoder embeds


def _read_tokenizer(repository: Repository, description: Description) -> tuple[Any, dict[str, Any]]:
    """Its definition and its settings. transformers applies them to it, and builds it from older files."""
    folder = repository.path(description.transformer.part)
    given = description.arguments("processor_kwargs", "tokenizer_args")
    stated = repository.settings(description.transformer.part, "tokenizer_config.json") | given
    file, cure = folder / "tokenizer.json", "Save the tokenizer with the model."
    if file.exists() and (stated.get("auto_map") or not importlib.util.find_spec("transformers")):
        definition = repository.settings(description.transformer.part, file.name)
        pad = stated.get("pad_token")
        ids = {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
        pad_id = ids.get(pad["content"] if isinstance(pad, dict) else pad)
        return definition, stated | {"pad_token_id": pad_id}
    transformers = require("transformers", "reading this model's tokenizer", "hub")
    with failing_as(f"read the tokenizer of {repository.name}", cure):
        loaded = transformers.AutoTokenizer.from_pretrained(
            folder, **given | {"trust_remote_code": False}
        )
        tokenizer = loaded.backend_tokenizer
    if tokenizer.get_vocab_size() <= len(loaded.all_special_ids):  # transformers made it up
        raise Int8CudaError(f"{repository.name} has no tokenizer. {cure}")
    names = ("model_max_length", "pad_token_id", "truncation_side", "model_input_names")
    return json.loads(tokenizer.to_str()), {name: getattr(loaded, name) for name in names}


def _positions(network: dict[str, Any]) -> int | None:
    rows = network.get("max_position_embeddings") or network.get("n_positions")
    if not rows or rows < 0 or network.get("model_type") in _ENCODERS_OF:
        return None
    return rows - 2 * (network.get("model_type") in _OFFSET_POSITIONS)


def read_settings(repository: Repository, description: Description) -> tuple[str, Settings]:
    """The tokenizer's definition, and how to use it."""
    definition, stated = _read_tokenizer(repository, description)
    config, overall = description.transformer.config, description.overall
    if config.get("do_lower_case"):
        steps = filter(None, [{"type": "Lowercase"}, definition.get("normalizer")])
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
    positions = _positions(description.network)
    limit = (
        description.arguments("processor_kwargs", "tokenizer_args").get("model_max_length")
        or config.get("max_seq_length")
        or stated.get("model_max_length")
    )
    limits = [int(x) for x in (limit, positions) if x and x < 2**31]
    default_types = ["token_type_ids"] * (description.network.get("type_vocab_size", 0) > 1)
    definition |= {"padding": None, "truncation": None}
    return json.dumps(definition), Settings(
        name=repository.name,
        max_seq_length=min(limits, default=_UNLIMITED),
        positions=positions,
        pad_id=stated.get("pad_token_id") or 0,
        cuts_left=stated.get("truncation_side") == "left",
        has_types="token_type_ids" in stated.get("model_input_names", default_types),
        activation=description.activation if description.is_cross_encoder else None,
        prompts={name: text or "" for name, text in (overall.get("prompts") or {}).items()},
        default_prompt_name=overall.get("default_prompt_name"),
        truncate_dim=overall.get("truncate_dim"),
        similarity=overall.get("similarity_fn_name") or "cosine",
    )


def _why_unusable(model: onnx.ModelProto, outputs: list[str]) -> str | None:
    inputs = {x.name: x.type.tensor_type.shape.dim for x in free_inputs(model)}
    if is_quantized(model):
        return "it is quantized already"
    if not outputs:
        return "it does not give the transformer's own output"
    if not {"input_ids", "attention_mask"} <= inputs.keys() <= set(INPUTS):
        return f"its inputs are {', '.join(inputs)}"
    if any(len(dims) != 2 or any(d.dim_value > 0 for d in dims) for dims in inputs.values()):
        return "its shapes are fixed"
    if any(x.version < 11 for x in model.opset_import if x.domain in ("", "ai.onnx")):
        return "its opset is below 11"
    return None


def _published(repository: Repository, description: Description) -> onnx.ModelProto | None:
    """The model's own float ONNX file, if it has one that serves."""
    names = (
        ("logits",) if description.output == "logits" else ("last_hidden_state", "token_embeddings")
    )
    for part in (f"{description.transformer.part or '.'}/{x}" for x in ("onnx", ".")):
        if (file := repository.path(part, "model.onnx")) not in repository.fetch(
            part, "model.onnx*"
        ):
            continue
        model = load_onnx(file)
        outputs = [x.name for x in model.graph.output if x.name in names]
        if reason := _why_unusable(model, outputs):
            log.warning("not using %s, as %s", file, reason)
            continue
        log.warning("reading the ONNX file of %s", repository.name)
        model = keep_only(model, outputs[:1]).model
        del model.graph.value_info[:]  # they use the dimensions' old names
        for value in free_inputs(model):
            batch, length = value.type.tensor_type.shape.dim
            batch.dim_param, length.dim_param = "batch", "seq"
        return model
    return None


def _exported(
    repository: Repository, description: Description, tokenizer: Tokenizer, has_types: bool
) -> onnx.ModelProto:
    log.warning("exporting %s with PyTorch", repository.name)
    loader = "AutoModel"
    if description.output == "logits":
        loader = "AutoModelForSequenceClassification"
    elif description.network.get("model_type") in _ENCODERS_OF:
        loader = "AutoModelForTextEncoding"
    settings = description.arguments("config_kwargs", "config_args")
    module = load_pretrained(repository, description.transformer.part, loader, **settings)
    types = dict.fromkeys(INPUTS[: 2 + has_types], np.int64)
    feeds = []
    for words in ([6, 2], [_CHECKED_LENGTH, 20, 1]):
        texts = [" ".join(["a"] * count) for count in words]
        tokens = tokenizer([("the", x) for x in texts] if description.is_cross_encoder else texts)
        feeds.append(tokenizer.arrays(tokens, types))

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        return {description.output: module(**inputs, return_dict=True)[description.output]}

    return export(module, call, feeds, {name: {0: "batch", 1: "seq"} for name in types})


def float_network(
    repository: Repository, description: Description, tokenizer: Tokenizer, has_types: bool
) -> onnx.ModelProto:
    """Its inputs are `batch` by `seq`, and its one output is the transformer's."""
    published = _published(repository, description)
    return published or _exported(repository, description, tokenizer, has_types)
