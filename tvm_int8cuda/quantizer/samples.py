"""Samples in all the forms that users have them, as one stream of small, checked feeds."""

import codecs
import itertools
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..problems import Arrays, Spec
from ..runtime.signature import Signature
from ..support import npz
from ..support.errors import Int8CudaError
from ..support.files import PathLike

MOST_TOKENS = 256  # where neither the model nor the tokenizer sets a length


def _declared(value: onnx.ValueInfoProto) -> list[int | str] | None:
    tensor = value.type.tensor_type
    sizes = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim]
    return sizes if tensor.HasField("shape") else None


def _lines(path: PathLike) -> Iterator[str]:
    try:
        with Path(path).open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with Path(path).open(encoding="utf-16" if is_wide else "utf-8-sig") as text:
            yield from filter(None, map(str.strip, text))
    except OSError as error:
        raise Int8CudaError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise Int8CudaError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _tokenizer(path: PathLike) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise Int8CudaError("text needs tokenizers. Run: pip install tokenizers") from error
    try:
        return Tokenizer.from_str(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise Int8CudaError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # it raises nothing narrower
        raise Int8CudaError(
            f"{path} is not a tokenizer.json: {error}. Give the one that came with the model."
        ) from error


def _role(name: str) -> str:
    words = {
        "mask": "attention_mask",
        "type": "type_ids",
        "segment": "type_ids",
        "pos": "positions",
    }
    return next((role for word, role in words.items() if word in name.lower()), "ids")


class Feeder:
    """Turns samples into feeds. Each has one row, or as many as the model's fixed batch."""

    def __init__(self, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        self._shapes = {value.name: _declared(value) for value in inputs}
        to_dtype = onnx.helper.tensor_dtype_to_np_dtype
        self._types = Signature(
            {v.name: Spec((), to_dtype(v.type.tensor_type.elem_type).name) for v in inputs}, {}
        )
        firsts = [shape[0] if shape else "?" for shape in self._shapes.values()]
        self._batch = next((size for size in firsts if isinstance(size, int)), 1)
        self._has_batch = len({size for size in firsts if isinstance(size, int)}) < 2 and not any(
            "seq" in str(size).lower() for size in firsts
        )

    def read(
        self, samples: npz.Samples | None, text: PathLike | None, tokenizer: PathLike | None
    ) -> Iterator[Arrays] | None:
        if (text is None) != (tokenizer is None):
            raise Int8CudaError("--text and --tokenizer go together. Give both.")
        if text is not None and tokenizer is not None:
            if samples is not None:
                raise Int8CudaError("there are both arrays and text. Give only one of them.")
            return self._checked(self._batched(self._tokenized(text, _tokenizer(tokenizer))))
        if isinstance(samples, str | os.PathLike):
            return self._checked(self._from_file(samples))
        if samples is None:
            return None
        feeds = [samples] if isinstance(samples, Mapping) else samples
        return self._checked(itertools.chain.from_iterable(map(self._from_arrays, feeds)))

    def _check_names(self, given: Collection[str]) -> None:
        if missing := [name for name in self._shapes if name not in given]:
            raise Int8CudaError(
                f"the samples lack the input {', '.join(missing)}; they have "
                f"{', '.join(map(str, given)) or 'nothing'}. Name each array after its input."
            )
        if extra := [str(name) for name in given if name not in self._shapes]:
            warnings.warn(f"ignoring {', '.join(extra)}: the model has no such input", stacklevel=1)

    def _has_rows(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        counts = {shape[:1] for shape in shapes.values()}
        return self._has_batch and len(counts) == 1 and () not in counts

    def _from_file(self, path: PathLike) -> Iterator[Mapping[str, Any]]:
        self._check_names(npz.array_names(path))
        if self._has_rows({name: npz.array_shape(path, name) for name in self._shapes}):
            rows = zip(*(npz.read_rows(path, name) for name in self._shapes), strict=True)
            yield from self._batched(rows)
        else:
            yield npz.read_arrays(path, self._shapes)

    def _from_arrays(self, feed: Any) -> Iterator[Mapping[str, Any]]:
        if not isinstance(feed, Mapping):
            raise Int8CudaError(
                f"a sample is a {type(feed).__name__}. Give each as a dict of arrays by input name."
            )
        self._check_names(feed)
        arrays = {name: self._types.host_array(name, feed[name]) for name in self._shapes}
        if self._has_rows({name: array.shape for name, array in arrays.items()}):
            yield from self._batched(zip(*arrays.values(), strict=True))
        else:
            yield arrays

    def _batched(self, rows: Iterator[Sequence[Any]]) -> Iterator[Mapping[str, Any]]:
        while batch := list(itertools.islice(rows, self._batch)):
            filled = itertools.islice(itertools.cycle(batch), self._batch)
            yield dict(zip(self._shapes, map(np.stack, zip(*filled, strict=True)), strict=True))

    def _tokenized(self, text: PathLike, tokenizer: Any) -> Iterator[Sequence[Any]]:
        roles, shapes = list(map(_role, self._shapes)), list(filter(None, self._shapes.values()))
        if roles.count("ids") != 1 or any(len(shape) != 2 for shape in shapes):
            raise Int8CudaError(
                f"text cannot fill this model's inputs: {', '.join(self._shapes)}. Use --samples."
            )
        length = next((shape[1] for shape in shapes if isinstance(shape[1], int)), None)
        if length is None and self._batch > 1:
            length = MOST_TOKENS
        longest = min((tokenizer.truncation or {}).get("max_length", MOST_TOKENS), MOST_TOKENS)
        tokenizer.enable_truncation(length or longest)
        if length:
            tokenizer.enable_padding(**(tokenizer.padding or {}) | {"length": length})
        else:
            tokenizer.no_padding()
        for line in _lines(text):
            tokens = tokenizer.encode(line)
            if tokens.ids:
                yield [
                    np.array(range(len(tokens)) if role == "positions" else getattr(tokens, role))
                    for role in roles
                ]

    def _checked(self, feeds: Iterable[Mapping[str, Any]]) -> Iterator[Arrays]:
        number = 0
        for number, feed in enumerate(feeds, 1):
            with np.errstate(over="ignore"):
                arrays = {name: self._types.host_array(name, feed[name]) for name in self._shapes}
            for name, array in arrays.items():
                if not array.size or not _fits(array.shape, self._shapes[name]):
                    raise Int8CudaError(
                        f"sample {number} of {name!r} has the shape {list(array.shape)}, but the "
                        f"model takes {self._shapes[name]}. Stack the samples along the first axis."
                    )
                is_additive_mask = "mask" in name.lower() and not np.isnan(array).any()
                if not (np.isfinite(array).all() or is_additive_mask):
                    raise Int8CudaError(
                        f"sample {number} of {name!r} holds NaN or infinity. Remove it."
                    )
            yield arrays
        if not number:
            raise Int8CudaError("the samples are empty. Give a few dozen typical inputs.")


def _fits(shape: tuple[int, ...], declared: list[int | str] | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(isinstance(d, str) or d == size for size, d in zip(shape, declared, strict=True))
    )
