"""What a model's folder says of it, in each layout that sentence-transformers has written."""

from dataclasses import dataclass
from typing import Any

from ..hub.repository import Repository
from ..support.errors import Int8CudaError
from ..support.tracing import log

_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLDER_POOLINGS = {  # in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


@dataclass(frozen=True)
class Module:
    kind: str
    part: str  # its subfolder
    config: dict[str, Any]


@dataclass(frozen=True)
class Description:
    transformer: Module
    head: list[Module]
    network: dict[str, Any]  # the transformer's config.json
    overall: dict[str, Any]  # config_sentence_transformers.json
    is_cross_encoder: bool

    @property
    def output(self) -> str:
        """The transformer's."""
        return _OUTPUTS[self.transformer.config.get("transformer_task", "feature-extraction")]

    def arguments(self, newer: str, older: str) -> dict[str, Any]:
        """Those that the model asks transformers to be given."""
        config = self.transformer.config
        return dict(config.get(older, config.get(newer)) or {})

    @property
    def activation(self) -> str:
        """Of a cross-encoder's scores. Only PyTorch's own count, as any other is the model's code."""
        named = (
            self.overall.get("activation_fn"),
            (self.network.get("sentence_transformers") or {}).get("activation_fn"),
            self.network.get("sbert_ce_default_activation_function"),
        )
        found = (x.rpartition(".")[2] for x in named if x and x.startswith("torch."))
        return next(found, "Sigmoid" if self._labels == 1 else "Identity")

    @property
    def _labels(self) -> int:
        dense = [module.config["out_features"] for module in self.head if module.kind == "Dense"]
        labels = len(self.network.get("id2label") or ()) or self.network.get("num_labels", 2)
        return dense[-1] if dense else labels


def lacking(repository: Repository, what: str) -> Int8CudaError:
    return Int8CudaError(
        f"{repository.name} uses {what}, which TextModel lacks. Run it in sentence-transformers."
    )


def pooling_modes(config: dict[str, Any]) -> list[str]:
    older = [mode for key, mode in _OLDER_POOLINGS.items() if config.get(key)]
    modes = config.get("pooling_mode") or older or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _module(repository: Repository, entry: dict[str, Any]) -> Module:
    package, _, kind = entry["type"].rpartition(".")
    if package.partition(".")[0] != "sentence_transformers" or kind not in _MODULES:
        raise lacking(repository, f"the module {entry['type']}")
    files = [f"sentence_{x}_config.json" for x in _FAMILIES] if kind == "Transformer" else []
    found = (repository.settings(entry["path"], file) for file in files or ["config.json"])
    return Module(kind, entry["path"], next(filter(None, found), {}))


def _check_transformer(repository: Repository, config: dict[str, Any]) -> None:
    if (task := config.get("transformer_task", "feature-extraction")) not in _OUTPUTS:
        raise lacking(repository, f"the task {task!r}")
    plain = {"method": "forward", "method_output_name": _OUTPUTS[task]}
    modalities = config.get("modality_config") or {"text": plain}
    if "message" in modalities:
        raise lacking(repository, "a chat template")
    if modalities.get("text") != plain:
        raise lacking(repository, f"the modality_config {modalities}")
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if config.get(key):
            raise lacking(repository, f"the setting {key}")


def _default(repository: Repository, network: dict[str, Any]) -> Description:
    architectures = network.get("architectures") or [""]
    tokenizer = repository.settings("tokenizer_config.json")
    if tokenizer.get("chat_template") or repository.path("chat_template.jinja").exists():
        raise lacking(repository, "a chat template")
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        transformer = Module("Transformer", "", {"transformer_task": "sequence-classification"})
        return Description(transformer, [], network, {}, True)
    is_causal = architectures[0].endswith("ForCausalLM") and network.get("is_causal", True)
    mode = "lasttoken" if is_causal else "mean"
    log.warning("%s does not say how to pool, so it gets %s pooling", repository.name, mode)
    pooling = Module("Pooling", "", {"pooling_mode": mode})
    return Description(Module("Transformer", "", {}), [pooling], network, {}, False)


def describe(repository: Repository) -> Description:
    try:
        modules = [_module(repository, entry) for entry in repository.settings("modules.json")]
    except (KeyError, TypeError, AttributeError) as error:
        raise Int8CudaError(
            f"the modules.json of {repository.name} is damaged. Download or save the model again."
        ) from error
    if not (network := repository.settings(modules[0].part if modules else "", "config.json")):
        raise Int8CudaError(
            f"{repository.name} has no config.json. Give a model of sentence-transformers or "
            "transformers, or a folder that TextModel saved."
        )
    if not modules:
        return _default(repository, network)
    overall = repository.settings("config_sentence_transformers.json")
    kind = overall.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise lacking(repository, f"the model type {kind}")
    first, *head = (module for module in modules if module.kind != "Dropout")
    _check_transformer(repository, first.config)
    description = Description(first, head, network, overall, kind == "CrossEncoder")
    # One transformer, one pooling if it gives a vector for each token, and then layers on vectors.
    start = ["Transformer"] + ["Pooling"] * (description.output != "logits")
    kinds = [module.kind for module in (first, *head)]
    if kinds[: len(start)] != start or {"Transformer", "Pooling"} & set(kinds[len(start) :]):
        raise lacking(repository, f"the modules {', '.join(kinds)} in that order")
    return description
