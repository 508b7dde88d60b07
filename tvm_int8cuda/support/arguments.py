"""Checking the types of the public functions' arguments, which have the same names in all of them."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from .errors import Int8CudaError

P = ParamSpec("P")
R = TypeVar("R")


def _is_names(value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(name, str) for name in value)


def _instance(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


_KINDS = (
    ("path records dump text pairs tokenizer", _instance(str, os.PathLike), "a path"),
    ("shapes max_shapes", _instance(str, Mapping), 'a dict, or text such as "batch=8,seq=128"'),
    ("arch backends only_outputs", _is_names, "a name, or a list of names"),
    ("float padding scales rpc rpc_key exclude", _instance(str), "a string"),
    ("min_cosine budget", _instance(Real), "a number"),
    ("m n k batch", _instance(Integral), "a whole number"),
)
_BY_NAME = {name: (fits, words) for names, fits, words in _KINDS for name in names.split()}


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """An argument of the wrong type raises Int8CudaError, before any work is done."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in _BY_NAME and value is not signature.parameters[name].default:
                fits, words = _BY_NAME[name]
                if not fits(value):
                    raise Int8CudaError(f"{name} is of type {type(value).__name__}. Give {words}.")
        return function(*args, **kwargs)

    return wrapper
