"""Puts generated kernels together in files, as nvcc takes longer to start than to compile one."""

from collections.abc import Iterable
from dataclasses import replace

from ..problems import Program
from ..support.gpu import Gpu
from ..toolchain.build import Unit
from .base import Kernel, ceil_div

_MOST_JOINED = 8


def _joined(kernels: list[Kernel], gpu: Gpu) -> Unit:
    """Each has its own `Arguments`, so each gets a namespace. The includes in those do nothing."""
    parts = (
        f"namespace of_{k.name} {{\nusing namespace ::int8cuda;\n{k.unit(gpu).source}}}\n"
        for k in kernels
    )
    source = f'#include "backends/{kernels[0].header}"\n' + "".join(parts)
    return replace(kernels[0].unit(gpu), source=source)


def units_of(kernels: Iterable[Kernel], gpu: Gpu) -> dict[str, Unit]:
    """By the kernels' names. Link only the units of one call together."""
    distinct = {kernel.name: kernel for kernel in kernels}
    small = [k for _, k in sorted(distinct.items()) if isinstance(k.problem, Program)]
    units = {name: kernel.unit(gpu) for name, kernel in distinct.items()}
    files = ceil_div(len(small), _MOST_JOINED)
    for group in (small[first::files] for first in range(files)):
        units |= dict.fromkeys((kernel.name for kernel in group), _joined(group, gpu))
    return units
