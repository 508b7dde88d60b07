"""`TextModel`, whose methods are those of sentence-transformers. docs/text.md describes them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..hub.extras import require
from ..hub.folders import write_folder
from ..hub.repository import Repository
from ..serving.session import _read_device
from ..support.errors import Int8CudaError, unknown_name
from ..support.files import PathLike
from ..support.gpu import require_device
from ..support.tracing import log
from .inputs import as_list, as_pairs, as_texts, check_count
from .pipeline import Pipeline, Results
from .prepare import prepared
from .saved import Parts, Settings
from .scores import ACTIVATIONS, normalized, similarities, softmax
from .tokens import LEAST_TOKENS


def _with_limit(parts: Parts, length: int | None) -> Parts:
    check_count("max_seq_length", length, LEAST_TOKENS)
    if length is None:
        return parts
    if length > (positions := parts.settings.positions or length):
        raise Int8CudaError(f"max_seq_length is {length}. This model takes at most {positions}.")
    settings = dataclasses.replace(parts.settings, max_seq_length=int(length))
    return dataclasses.replace(parts, settings=settings)


class TextModel:
    """An embedding model or a cross-encoder in int8, by its name on the hub or its folder."""

    def __init__(
        self,
        model_name_or_path: PathLike,
        device: str | int | None = "cuda",
        *,
        revision: str | None = None,
        samples: Iterable[str] | Iterable[tuple[str, str]] | None = None,
        min_cosine: float | None = None,
        max_seq_length: int | None = None,
        truncate_dim: int | None = None,
        records: PathLike | None = None,
        **others: Any,
    ) -> None:
        _check_others(others, trust_remote_code=False)
        self._device = "cuda" if device is None else str(device)
        self._on_cpu, self._index = _read_device(self._device)
        if not self._on_cpu:
            require_device('For the slow NumPy reference, pass device="cpu".', self._index or 0)
        check_count("truncate_dim", truncate_dim)
        check_count("max_seq_length", max_seq_length, LEAST_TOKENS)
        samples = None if samples is None else as_list(samples, "samples")
        parts = prepared(Repository(model_name_or_path, revision), samples, min_cosine=min_cosine)
        self.prompts = dict(parts.settings.prompts)
        self.default_prompt_name = parts.settings.default_prompt_name
        self.truncate_dim = truncate_dim or parts.settings.truncate_dim
        self._options = {"records": records}
        self._pipeline = Pipeline(_with_limit(parts, max_seq_length), self._device, self._options)

    def __getstate__(self) -> dict[str, Any]:
        """The copy runs on its own process's current GPU."""
        return vars(self) | {"_device": "cpu" if self._on_cpu else "cuda", "_index": None}

    @property
    def _settings(self) -> Settings:
        return self._pipeline.parts.settings

    @property
    def is_cross_encoder(self) -> bool:
        return self._settings.activation is not None

    @property
    def accuracy(self) -> dict[str, Any]:
        """What the quantizer did and measured. Its `summary` says that in words."""
        return dict(self._settings.accuracy)

    @property
    def max_seq_length(self) -> int:
        """In tokens. Longer texts are cut."""
        return self._settings.max_seq_length

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        parts = _with_limit(self._pipeline.parts, length)
        self._pipeline = Pipeline(parts, self._device, self._options)

    def get_embedding_dimension(self) -> int:
        """For a cross-encoder, how many scores a pair gets."""
        return min(self._settings.dimension, self.truncate_dim or self._settings.dimension)

    get_sentence_embedding_dimension = get_embedding_dimension

    def warm_up(self) -> None:
        """Does now what would slow the first calls down."""
        self._pipeline.warm_up()

    def save(self, path: PathLike) -> None:
        """Writes a folder that opens with no PyTorch and no network."""
        settings = dataclasses.replace(
            self._settings,
            prompts=self.prompts,
            default_prompt_name=self.default_prompt_name,
            truncate_dim=self.truncate_dim,
        )
        write_folder(path, dataclasses.replace(self._pipeline.parts, settings=settings).files())

    def embed(
        self,
        texts: Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Results:
        """The vectors, with how many tokens each text has and whether it was cut. It logs nothing."""
        if self.is_cross_encoder:
            raise Int8CudaError(f"{self._settings.name} is a cross-encoder. Use predict or rank.")
        check_count("truncate_dim", truncate_dim)
        check_count("batch_size", batch_size)
        size = min(truncate_dim or self.get_embedding_dimension(), self._settings.dimension)

        def finish(vectors: np.ndarray) -> np.ndarray:
            return normalized(vectors[:, :size]) if normalize_embeddings else vectors[:, :size]

        prompt = self._prompt(prompt, prompt_name)
        return self._pipeline(
            as_texts(texts), prompt, finish, size, batch_size, bool(show_progress_bar)
        )

    def score(
        self,
        pairs: Iterable[Sequence[str]],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        raw_scores: bool = False,
    ) -> Results:
        """As `embed`, with a row of scores for each pair. Raw ones have had no activation."""
        if (activation := self._settings.activation) is None:
            raise Int8CudaError(f"{self._settings.name} is an embedding model. Use encode.")
        check_count("batch_size", batch_size)
        finish, size = (
            ACTIVATIONS["Identity" if raw_scores else activation],
            self._settings.dimension,
        )
        prompt = self._prompt(prompt, prompt_name)
        return self._pipeline(
            as_pairs(pairs), prompt, finish, size, batch_size, bool(show_progress_bar)
        )

    def encode(
        self,
        sentences: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        **others: Any,
    ) -> Any:
        """A vector for each text, or one vector for one string."""
        _check_others(others, precision="float32", output_value="sentence_embedding")
        results = self.embed(
            [sentences] if isinstance(sentences, str) else sentences,
            prompt_name,
            prompt,
            batch_size,
            show_progress_bar,
            normalize_embeddings=normalize_embeddings,
            truncate_dim=truncate_dim,
        )
        self._report_cuts(results, "texts")
        vectors = self._converted(results.values, convert_to_numpy, convert_to_tensor)
        return vectors[0] if isinstance(sentences, str) else vectors

    def encode_query(self, sentences: str | Iterable[str], **options: Any) -> Any:
        return self.encode(sentences, **self._with_prompt(options, "query"))

    def encode_document(self, sentences: str | Iterable[str], **options: Any) -> Any:
        return self.encode(sentences, **self._with_prompt(options, "document", "passage", "corpus"))

    def similarity(self, first: Any, second: Any) -> Any:
        """Of each vector with each, by the model's own measure. Tensors give a tensor."""
        is_tensor = hasattr(first, "cpu")
        both = (np.atleast_2d(x.cpu() if hasattr(x, "cpu") else x) for x in (first, second))
        found = similarities(self._settings.similarity, *both)
        return first.new_tensor(found) if is_tensor else found

    def predict(
        self,
        sentences: Iterable[Any],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        activation_fn: Callable[[Any], Any] | None = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        **others: Any,
    ) -> Any:
        """A score for each pair, or a row of them if the model has several labels."""
        _check_others(others)
        pairs = as_list(sentences, "pairs")
        is_one = bool(pairs) and isinstance(pairs[0], str)
        given = ([pairs] if is_one else pairs, prompt_name, prompt, batch_size, show_progress_bar)
        results = self.score(*given, raw_scores=activation_fn is not None)
        self._report_cuts(results, "pairs")
        scores = results.values
        if activation_fn is not None:
            torch = require("torch", "activation_fn", "hub")
            scores = np.asarray(activation_fn(torch.from_numpy(scores)))
        if scores.shape[1:] == (1,):
            scores = scores[:, 0]
        elif apply_softmax and scores.ndim > 1:
            scores = softmax(scores)
        converted = self._converted(scores, convert_to_numpy, convert_to_tensor)
        return converted[0] if is_one else converted

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Each document's `corpus_id` and `score`, the best first."""
        if self.is_cross_encoder and self._settings.dimension != 1:
            raise Int8CudaError(f"{self._settings.name} gives a pair several scores. Use predict.")
        check_count("top_k", top_k, least=0)
        texts = as_texts(documents)
        options |= {"convert_to_numpy": True, "convert_to_tensor": False}
        scores = self.predict([(query, text) for text in texts], **options)
        return [
            {
                "corpus_id": i,
                "score": float(scores[i]),
                **({"text": texts[i]} if return_documents else {}),
            }
            for i in np.argsort(-scores, kind="stable")[:top_k].tolist()
        ]

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if not isinstance(prompt, str):
                raise Int8CudaError(f"the prompt is a {type(prompt).__name__}. Give a string.")
            return prompt
        prompts = {"query": "", "document": ""} | self.prompts
        if name is not None and name not in prompts:
            raise unknown_name(str(name), prompts, "prompt")
        return prompts.get(name or self.default_prompt_name or "", "")

    def _with_prompt(self, options: dict[str, Any], *names: str) -> dict[str, Any]:
        name = next((name for name in names if name in self.prompts), names[0])
        return options | {"prompt_name": options.get("prompt_name") or name}

    def _report_cuts(self, results: Results, what: str) -> None:
        if count := np.count_nonzero(results.cut):
            total, most = len(results.cut), self.max_seq_length
            log.warning("%d of %d %s were cut to the limit of %d tokens", count, total, what, most)

    def _converted(self, values: np.ndarray, to_numpy: bool, to_tensor: bool) -> Any:
        if to_numpy and not to_tensor:
            return values
        torch = require("torch", "giving tensors", "hub")
        tensor = torch.from_numpy(values)
        if not self._on_cpu and torch.cuda.is_available():
            tensor = tensor.cuda(self._index)
        return tensor if to_tensor else list(tensor)


def _check_others(given: dict[str, Any], **only: Any) -> None:
    """Arguments of sentence-transformers that may only have their defaults."""
    for name, value in given.items():
        if value is not None and value != only.get(name):
            raise Int8CudaError(f"TextModel does not take {name}={value!r}. Leave it out.")
