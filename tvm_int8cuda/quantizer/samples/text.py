"""Turning texts into a model's inputs."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...problems import Arrays
from ...support.errors import Int8CudaError
from ...support.files import PathLike
from .layout import Layout
from .lines import MOST_CHARACTERS

MOST_TOKENS = 2048  # for a model with no limit of its own
_ROLES = {"mask": "mask", "pad": "mask", "type": "types", "segment": "types", "pos": "positions"}


class Tokenizer:
    """Its limits are set in its JSON, which every version of the library reads alike."""

    def __init__(self, path: PathLike) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise Int8CudaError("text needs tokenizers. Run: pip install tokenizers") from error
        self._library, self.cut_at = tokenizers, functools.cache(self._cut_at)
        try:
            self._settings = json.loads(Path(path).read_text("utf-8-sig"))
            self.whole = self.cut_at(None)
        except OSError as error:
            raise Int8CudaError(f"cannot read {path}: {error.strerror}. Check the path.") from error
        except Exception as error:  # it raises nothing narrower
            raise Int8CudaError(
                f"{path} is not a tokenizer.json: {error}. Give the one that came with the model."
            ) from error
        self.limit = (self._settings.get("truncation") or {}).get("max_length", MOST_TOKENS)
        self.pad_id = (self._settings.get("padding") or {}).get("pad_id", 0)

    def _cut_at(self, length: int | None) -> Any:
        rule = {"direction": "Right", "max_length": length, "strategy": "LongestFirst", "stride": 0}
        settings = self._settings | {"padding": None, "truncation": rule if length else None}
        tokenizer = self._library.Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0

    def encode(self, texts: Sequence[str], length: int | None = None) -> Any:
        try:
            return self.cut_at(length).encode_batch([tuple(texts) if texts[1:] else texts[0]])[0]
        except Exception as error:
            raise Int8CudaError(
                f"the tokenizer fails on a text: {error}. Give the one that came with the model."
            ) from error


def _role(name: str) -> str:
    return next((role for word, role in _ROLES.items() if word in name.lower()), "ids")


class TextFeeder:
    def __init__(self, layout: Layout, types: Mapping[str, str], tokenizer: PathLike) -> None:
        self._layout, self._types, self._tokenizer = layout, types, Tokenizer(tokenizer)
        self._roles = {name: _role(name) for name in types}
        ids = [name for name, role in self._roles.items() if role == "ids"]
        ranks = {len(shape) for shape in layout.shapes.values() if shape is not None}
        if len(ids) != 1 or ranks - {2} or "int" not in types[ids[0]]:
            raise Int8CudaError(
                f"text cannot fill this model's inputs: {', '.join(types)}. Use --samples."
            )
        self._ids, self._padding, self._is_turned = ids[0], 0, dict.fromkeys(types, False)
        self._rows, self._length = self._find_axes()
        self._longest_run, self.limit, self.cut = 0, self._length, 0

    def _feed(self, ids: np.ndarray, types: np.ndarray, real: np.ndarray) -> Arrays:
        """From matrices with a row for each text."""
        positions = np.indices(ids.shape)[1]
        by_role = {
            "ids": ids,
            "types": types,
            "mask": real != self._padding,
            "positions": positions,
        }
        arrays = {
            name: by_role[role].astype(self._types[name]) for name, role in self._roles.items()
        }
        return {name: x.T.copy() if self._is_turned[name] else x for name, x in arrays.items()}

    def _trial(self, *shape: int) -> Arrays:
        vocabulary = self._tokenizer.whole.get_vocab_size()
        ids = np.random.default_rng(0).integers(min(2, vocabulary - 1), min(vocabulary, 16), shape)
        return self._feed(ids, 0 * ids, np.ones(shape, bool))

    def _find_axes(self) -> tuple[int, int | None]:
        """Also finds the mask's polarity. Gives the rows of a feed, and their length if fixed."""
        layout = self._layout
        sizes = [layout.declared(self._ids, axis) for axis in (0, 1)]
        for name in self._types:
            own = [layout.declared(name, axis) for axis in (0, 1)]
            self._is_turned[name] = own != sizes and own == sizes[::-1]
        shape = [size if isinstance(size, int) else 5 + axis for axis, size in enumerate(sizes)]
        if mask := layout.mask_of(self._trial(*shape)):
            self._padding = mask.padding
        batch = None if 1 in shape else layout.batch_of(self._trial(*shape))
        if shape[1] == 1 or (batch and batch.inputs.get(self._ids) == 1):
            self._is_turned = {name: not each for name, each in self._is_turned.items()}
            sizes.reverse()
        rows, length = (size if isinstance(size, int) else None for size in sizes)
        return rows or 1, length

    def _takes(self, length: int) -> bool:
        if length > self._longest_run and self._layout.outputs(self._trial(self._rows, length)):
            self._longest_run = length
        return length <= self._longest_run

    def _limit_for(self, length: int) -> int | None:
        """The model's own limit, which is looked for only once a text may be past it."""
        usual = min(self._tokenizer.limit, MOST_TOKENS)
        if self.limit is None and not (length <= usual and self._takes(length)):
            if self._takes(MOST_TOKENS):
                self.limit = usual
            else:
                start = max(self._longest_run, 5) + 1
                lengths = range(MOST_TOKENS)
                self.limit = (
                    bisect.bisect(lengths, False, start, key=lambda n: not self._takes(n)) - 1
                )
        return self.limit

    def _encode(self, texts: Sequence[str]) -> Any:
        tokens = self._tokenizer.encode(texts)
        limit = self._limit_for(len(tokens))
        is_long = limit is not None and len(tokens) > limit
        self.cut += is_long or max(map(len, texts)) >= MOST_CHARACTERS
        return self._tokenizer.encode(texts, limit) if is_long else tokens

    def feeds(self, texts: Iterable[Sequence[str]]) -> Iterator[Arrays]:
        encoded = filter(len, map(self._encode, texts))
        while batch := list(itertools.islice(encoded, self._rows)):
            shape = self._rows, self._length or max(map(len, batch))
            ids, types = np.full(shape, self._tokenizer.pad_id), np.zeros(shape, int)
            real = np.zeros(shape, bool)
            for row, tokens in zip(range(self._rows), itertools.cycle(batch)):
                place = row, slice(len(tokens))
                ids[place], types[place], real[place] = tokens.ids, tokens.type_ids, True
            yield self._feed(ids, types, real)
