"""From texts to the arrays that the model takes."""

import array
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..hub.extras import require
from ..problems import Arrays
from ..support.errors import Int8CudaError

INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
LEAST_TOKENS = 8
_CHARACTERS_PER_TOKEN = 10  # more than nearly any text has
_LONGEST_WORD = 256


@dataclass(frozen=True)
class Tokens:
    encodings: list[Any]
    lengths: np.ndarray
    cut: np.ndarray  # whether each was too long
    are_pairs: bool


class _Library:
    """A tokenizer that cuts at `most` tokens, in any version of the library."""

    def __init__(self, definition: str, most: int, cuts_left: bool) -> None:
        library = require("tokenizers", "TextModel", "quantize")

        def cutting_at(length: int) -> Any:
            side = "Left" if cuts_left else "Right"
            rule = {
                "direction": side,
                "max_length": length,
                "strategy": "LongestFirst",
                "stride": 0,
            }
            settings = json.loads(definition) | {"padding": None, "truncation": rule}
            try:
                made = library.Tokenizer.from_str(json.dumps(settings))
                return made.compile() if hasattr(made, "compile") else made  # since 1.0
            except Exception as error:  # it raises nothing narrower
                raise Int8CudaError(
                    f"tokenizers {library.__version__} cannot read the model's tokenizer: {error}. "
                    "Install the version that wrote it."
                ) from error

        own = cutting_at(most)
        self.encode = getattr(own, "encode_batch_fast", own.encode_batch)
        self.special = {i for i, x in own.get_added_tokens_decoder().items() if x.special}
        # Since 1.0 an encoding does not say that it was cut, so only a longer limit tells.
        self._most, self._longer = most, None
        if not hasattr(library.Encoding, "overflowing"):
            self._longer = cutting_at(most + 1)

    def __call__(self, items: list[Any]) -> Tokens:
        found = self.encode(items)
        lengths = np.fromiter(map(len, found), np.int64, len(found))
        cut = lengths == self._most
        if full := cut.nonzero()[0].tolist():
            if self._longer is None:
                cut[full] = [bool(found[i].overflowing) for i in full]
            else:
                again = self._longer.encode_batch([items[i] for i in full])
                cut[full] = [len(each) > self._most for each in again]
        return Tokens(found, lengths, cut, not isinstance(items[0], str))


class Tokenizer:
    """It never changes, so threads may share it."""

    def __init__(
        self, definition: str, most: int, pad_id: int, cuts_left: bool, has_types: bool
    ) -> None:
        self._made_of = definition, most, pad_id, cuts_left, has_types
        self._library = _Library(definition, most, cuts_left)
        self._pad_id, self._cuts_left, self._has_types = pad_id, cuts_left, has_types
        self._types_one_text = has_types and any(self._library.encode(["a"])[0].type_ids)
        self._enough = max(most * _CHARACTERS_PER_TOKEN, 2 * _LONGEST_WORD)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, self._made_of

    def _shortened(self, text: str, length: int) -> str:
        """It is cut between words, so its tokens are among the whole text's."""
        if len(text) <= length:
            return text
        if self._cuts_left:
            space = text.find(" ", -length, _LONGEST_WORD - length)
            return text[space if space >= 0 else -length :]
        space = text.rfind(" ", length - _LONGEST_WORD, length)
        return text[: space if space >= 0 else length]

    def _of_texts(self, texts: list[str], length: int) -> tuple[list[str], Tokens]:
        """Reads only as much of a long text as it needs, which bounds time and memory."""
        if max(map(len, texts)) <= length:
            return texts, self._library(texts)
        parts = [self._shortened(text, length) for text in texts]
        tokens = self._library(parts)
        for i, text in enumerate(texts):
            if len(text) > length and not tokens.cut[i]:
                (parts[i],), more = self._of_texts([text], 4 * length)
                tokens.encodings[i] = more.encodings[0]
                tokens.lengths[i], tokens.cut[i] = more.lengths[0], more.cut[0]
        return parts, tokens

    def _of_pairs(self, pairs: list[tuple[str, str]]) -> Tokens:
        if long := list({text for pair in pairs for text in pair if len(text) > self._enough}):
            parts = dict(zip(long, self._of_texts(long, self._enough)[0], strict=True))
            pairs = [(parts.get(a, a), parts.get(b, b)) for a, b in pairs]
        return self._library(pairs)

    def __call__(self, items: list[Any], prompt: str = "") -> Tokens:
        """The items are all texts, or all pairs."""
        try:
            if not isinstance(items[0], str):
                return self._of_pairs([(prompt + first, second) for first, second in items])
            texts = [prompt + text for text in items] if prompt else items
            return self._of_texts(texts, self._enough)[1]
        except (TypeError, UnicodeError) as error:
            raise Int8CudaError(
                "a text is not valid Unicode, as it holds a lone surrogate. Remove that, or "
                'decode its file with errors="replace".'
            ) from error

    def prompt_length(self, prompt: str) -> int:
        """Its tokens and the special ones before it, which some poolings leave out."""
        ids = self([prompt]).encodings[0].ids if prompt else []
        return len(ids) - bool(ids and ids[-1] in self._library.special)

    def arrays(
        self,
        tokens: Tokens,
        types: Mapping[str, Any],
        rows: np.ndarray | None = None,
        width: int | None = None,
    ) -> Arrays:
        """Padded on the right. `types` has the NumPy type of each input that the model takes."""
        encodings, lengths = tokens.encodings, tokens.lengths
        if rows is not None:
            encodings, lengths = [encodings[row] for row in rows.tolist()], lengths[rows]
        shape = len(encodings), width or int(lengths.max())
        real: Any = (0, slice(len(encodings[0])))  # quicker than a mask, for one text
        if len(encodings) > 1:
            real = np.arange(shape[1]) < lengths[:, None]
        made = {name: np.zeros(shape, types[name]) for name in INPUTS if name in types}
        if self._pad_id:
            made["input_ids"].fill(self._pad_id)
        made["attention_mask"][real] = 1
        made["input_ids"][real] = _joined(encodings, "ids")
        has_types = self._has_types if tokens.are_pairs else self._types_one_text
        if has_types and "token_type_ids" in made:
            made["token_type_ids"][real] = _joined(encodings, "type_ids")
        if "position_ids" in made:
            made["position_ids"][:] = np.arange(shape[1])
        return made


def _joined(encodings: list[Any], field: str) -> np.ndarray:
    """An array fills from lists faster than NumPy does, and this holds the GIL."""
    flat = array.array("I")
    for encoding in encodings:
        flat.fromlist(getattr(encoding, field))
    return np.frombuffer(flat, np.uintc)
