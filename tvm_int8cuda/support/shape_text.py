"""Reading shapes as users give them."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import Int8CudaError

# Whole shapes by input name, and single sizes by dimension name; or the same as text.
Shapes = str | Mapping[str, int | Sequence[int]] | None

_ENTRY = re.compile(
    r"""[\s,;]* (?P<name> '[^']*' | "[^"]*" | .+? ) \s*[:=]\s*
    (?P<sizes> [\[(] [-\d\s,]* [\])] | -?\d+ (?:\s*[xX\u00d7]\s*-?\d+)* )
    (?: \s*[,;]\s* | \s+ | $ )""",
    re.VERBOSE,
)


def parse_shapes(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    entries: dict[str, Any] = {} if isinstance(shapes, str) else dict(shapes or {})
    rest = shapes.strip() if isinstance(shapes, str) else ""
    while rest:
        if not (match := _ENTRY.match(rest)):
            raise Int8CudaError(
                f"cannot read the shapes {rest!r}. Write them as input_ids:8x128,mask:8x128, "
                'as "input_ids:[8,128] mask:[8,128]", or as batch=8,seq=128.'
            )
        name = re.sub(r"""^(['"])(.*)\1$""", r"\2", match["name"], flags=re.DOTALL)
        entries[name], rest = map(int, re.findall(r"-?\d+", match["sizes"])), rest[match.end() :]
    for name, sizes in entries.items():
        try:
            entries[name] = tuple(
                map(operator.index, sizes if hasattr(sizes, "__iter__") else [sizes])
            )
        except TypeError:
            entries[name] = (0,)
        if min(entries[name], default=1) < 1:
            raise Int8CudaError(f"the shape of {name!r} must be whole numbers of 1 or more.")
    return entries
