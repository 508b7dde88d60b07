"""Texts and pairs in the forms that callers have them, as checked lists."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..support.errors import Int8CudaError


def as_list(given: Any, what: str) -> list[Any]:
    """Of a list, a generator, an array, or a column of pandas or Arrow."""
    if isinstance(given, list):
        return given
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise Int8CudaError(f"the {what} are a {type(given).__name__}. Give a list.")
    if hasattr(given, "columns"):
        raise Int8CudaError(f"the {what} are a table. Give one column, or a list.")
    for method in ("to_pylist", "tolist"):
        if hasattr(given, method):
            return list(getattr(given, method)())
    return list(given)


def as_texts(given: Any) -> list[str]:
    texts = as_list(given, "texts")
    if not all(issubclass(kind, str) for kind in set(map(type, texts))):
        index = next(i for i, text in enumerate(texts) if not isinstance(text, str))
        raise Int8CudaError(f"text {index} is a {type(texts[index]).__name__}. Give only strings.")
    return texts


def as_pairs(given: Any) -> list[tuple[str, str]]:
    pairs = []
    for index, item in enumerate(as_list(given, "pairs")):
        match item.tolist() if hasattr(item, "tolist") else item:
            case (str(first), str(second)):
                pairs.append((first, second))
            case _:
                raise Int8CudaError(
                    f"pair {index} is not two strings. Give (query, document) pairs."
                )
    return pairs


def check_count(name: str, value: Any, least: int = 1) -> None:
    if value is not None and (not hasattr(value, "__index__") or value < least):
        raise Int8CudaError(f"{name} is {value!r}. Give a whole number of {least} or more.")
