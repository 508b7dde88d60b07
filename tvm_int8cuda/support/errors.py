"""The one exception that users see."""

import difflib
from collections.abc import Collection


class Int8CudaError(Exception):
    """Something that the user can put right. The message names the cause and the cure."""


def unknown_name(name: str, known: Collection[str], kind: str = "input") -> Int8CudaError:
    close = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return Int8CudaError(f"the model has no {kind} {name!r}. {hint}It has: {', '.join(known)}.")


def overflow_error(where: str = "an input") -> Int8CudaError:
    return Int8CudaError(
        f"{where} makes a value between two kernels too large for fp16, so the result is wrong. "
        'Compile with --float fp32 (float="fp32" in Python).'
    )
