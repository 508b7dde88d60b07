"""Problems as JSON: the keys of tuning records, and the attribute of a composite function."""

import dataclasses
import json
from typing import Any

from .. import problems
from ..support.dims import Polynomial, Quotient, Symbol
from .base import Problem

_CLASSES = {
    cls.__name__: cls
    for cls in (*vars(problems).values(), Polynomial, Quotient, Symbol)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls)
}


def encode(value: Any) -> Any:
    """Fields at their defaults are left out, so that a new field changes no stored key."""
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {f.name: (getattr(value, f.name), f.default) for f in dataclasses.fields(value)}
    given = {name: encode(v) for name, (v, default) in fields.items() if v != default}
    return {"is": type(value).__name__, **given}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(decode, value))
    if not isinstance(value, dict):
        return value
    return _CLASSES[value["is"]](**{k: decode(v) for k, v in value.items() if k != "is"})


def dumps(problem: Problem) -> str:
    return json.dumps(encode(problem), sort_keys=True)


def key(encoded: dict[str, Any]) -> str:
    """What a measurement is filed under. A time does not depend on `per_tensor`."""
    return json.dumps({k: v for k, v in encoded.items() if k != "per_tensor"}, sort_keys=True)


def loads(text: str) -> Problem:
    return decode(json.loads(text))
