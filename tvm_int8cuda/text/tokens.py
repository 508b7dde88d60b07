"""From texts to the arrays that the model takes."""

import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..hub.extras import require
from ..problems import Arrays
from ..support.errors import Int8CudaError

Item = str | tuple[str, str]  # a text, or a pair for a cross-encoder
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_CHARACTERS_PER_TOKEN = 10  # more than nearly any text has
_LONGEST_WORD = 256


@dataclass(frozen=True)
class Tokens:
    encodings: list[Any]
    lengths: np.ndarray
    cut: np.ndarray  # whether each was too long


class Tokenizer:
    """It never changes, so threads may share it."""

    def __init__(
        self, definition: str, most: int, pad_id: int, cuts_left: bool, has_types: bool
    ) -> None:
        library = require("tokenizers", "TextModel", "quantize")
        self._tokenizer = library.Tokenizer.from_str(definition)
        least = self._tokenizer.num_special_tokens_to_add(True) + 2
        if most < least:
            raise Int8CudaError(f"max_seq_length is {most}. Give at least {least}.")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(most, direction="left" if cuts_left else "right")
        self.most, self._pad_id, self._cuts_left, self._has_types = (
            most,
            pad_id,
            cuts_left,
            has_types,
        )
        self._types_one_text = has_types and any(self._tokenizer.encode("a").type_ids)
        self._enough = max(most * _CHARACTERS_PER_TOKEN, 2 * _LONGEST_WORD)

    def _shortened(self, text: str, length: int) -> str:
        """It is cut between words, so its tokens are among the whole text's."""
        if len(text) <= length:
            return text
        if self._cuts_left:
            space = text.find(" ", -length, _LONGEST_WORD - length)
            return text[space if space >= 0 else -length :]
        space = text.rfind(" ", length - _LONGEST_WORD, length)
        return text[: space if space >= 0 else length]

    def _encoded(self, texts: list[str], length: int) -> tuple[list[str], list[Any]]:
        """Reads only as much of a long text as it needs, which bounds time and memory."""
        if max(map(len, texts)) <= length:
            return texts, self._tokenizer.encode_batch_fast(texts)
        parts = [self._shortened(text, length) for text in texts]
        found = self._tokenizer.encode_batch_fast(parts)
        for i, text in enumerate(texts):
            if len(text) > length and not found[i].overflowing:
                (parts[i],), (found[i],) = self._encoded([text], 4 * length)
        return parts, found

    def _of_pairs(self, pairs: list[Any]) -> list[Any]:
        if long := list({text for pair in pairs for text in pair if len(text) > self._enough}):
            parts = dict(zip(long, self._encoded(long, self._enough)[0], strict=True))
            pairs = [(parts.get(a, a), parts.get(b, b)) for a, b in pairs]
        return self._tokenizer.encode_batch_fast(pairs)

    def __call__(self, items: list[Any], prompt: str = "") -> Tokens:
        """The items are all texts, or all pairs."""
        try:
            if isinstance(items[0], str):
                texts = [prompt + text for text in items] if prompt else items
                found = self._encoded(texts, self._enough)[1]
            else:
                found = self._of_pairs([(prompt + first, second) for first, second in items])
        except (TypeError, UnicodeError) as error:
            raise Int8CudaError(
                "a text is not valid Unicode, as it holds a lone surrogate. Remove that, or "
                'decode its file with errors="replace".'
            ) from error
        lengths = np.fromiter(map(len, found), np.int64, len(found))
        cut = lengths == self.most
        for i in cut.nonzero()[0].tolist():
            cut[i] = bool(found[i].overflowing)
        return Tokens(found, lengths, cut)

    def prompt_length(self, prompt: str) -> int:
        """Its tokens and the special ones before it, which some poolings leave out."""
        ids = self._tokenizer.encode(prompt).ids if prompt else []
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)

    def arrays(
        self, encodings: Sequence[Any], lengths: np.ndarray, width: int, types: Mapping[str, Any]
    ) -> Arrays:
        """Padded on the right. `types` has the NumPy type of each input that the model takes."""
        real = np.arange(width) < lengths[:, None]
        made = {name: np.zeros(real.shape, types[name]) for name in INPUTS if name in types}
        if self._pad_id:
            made["input_ids"].fill(self._pad_id)
        made["attention_mask"][:] = real
        # An array fills from the lists several times as fast as NumPy does.
        flat = array.array("I")
        for encoding in encodings:
            flat.fromlist(encoding.ids)
        made["input_ids"][real] = flat
        is_pair = encodings[0].n_sequences > 1
        if "token_type_ids" in made and (self._types_one_text or (is_pair and self._has_types)):
            flat = array.array("I")
            for encoding in encodings:
                flat.fromlist(encoding.type_ids)
            made["token_type_ids"][real] = flat
        if "position_ids" in made:
            made["position_ids"][:] = np.arange(width)
        return made
