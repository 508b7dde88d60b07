"""The one exception that users see."""

import contextlib
import difflib
import re
from collections.abc import Collection, Iterator

# Options that are keywords in Python. A command that is quoted whole stays as it is.
_OPTION = re.compile(
    r"`[^`]*`|--(?P<name>(?:max-)?shapes|arch|backends|records|float|only-outputs|padding|dump|device"
    r"|samples|text|pairs|images|tokenizer|scales|exclude|min-cosine|rpc(?:-key)?)(?![\w-])"
    r"(?: (?:(?P<value>fp\d\d|keep|skip|cpu|cuda|vulkan|static|token|sm_\d+)\b|'(?P<quoted>[^']*)'"
    r"|[A-Z][A-Z:]+(?:\.[a-z]+)?\b|tokenizer\.json))?"
)
_on_command_line = False


def _as_keyword(option: re.Match[str]) -> str:
    if not option["name"]:
        return option[0]
    value = option["value"] or option["quoted"]
    return option["name"].replace("-", "_") + (f'="{value}"' if value else "=")


@contextlib.contextmanager
def on_command_line() -> Iterator[None]:
    global _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = False


class Int8CudaError(Exception):
    """Something that the user can put right. The message names the cause and the cure.

    Messages are written with the command line's options. A Python program reads them as keywords.
    """

    def __str__(self) -> str:
        message = super().__str__()
        return message if _on_command_line else _OPTION.sub(_as_keyword, message)


def unknown_name(name: str, known: Collection[str], kind: str = "input") -> Int8CudaError:
    close = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return Int8CudaError(f"the model has no {kind} {name!r}. {hint}It has: {', '.join(known)}.")


def overflow_error(where: str = "an input") -> Int8CudaError:
    return Int8CudaError(
        f"{where} makes a value between two kernels too large for fp16, so the result is wrong. "
        'Compile with float="fp32", or `--float fp32` on the command line.'
    )
