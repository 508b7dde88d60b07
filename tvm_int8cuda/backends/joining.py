"""Puts kernels together in files, as nvcc takes longer to read the headers than to compile one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..problems import Program
from ..support.gpu import Gpu
from ..toolchain.build import Unit
from .base import Kernel, ceil_div

_MOST_JOINED = 8  # more would leave cores idle, and make one changed config cost more


def _generated_unit(kernels: list[Kernel], gpu: Gpu) -> Unit:
    """Each has its own `Arguments`, so each gets a namespace. The includes in those do nothing."""
    parts = (
        f"namespace of_{k.name} {{\nusing namespace ::int8cuda;\n{k.unit(gpu).source}}}\n"
        for k in kernels
    )
    source = f'#include "backends/{kernels[0].header}"\n' + "".join(parts)
    return replace(kernels[0].unit(gpu), source=source)


def joint_unit(kernels: Iterable[Kernel], gpu: Gpu) -> Unit:
    """For kernels with one prelude."""
    distinct = {kernel.name: kernel for kernel in kernels}
    ((prelude, libraries),) = {(kernel.prelude, kernel.libraries) for kernel in distinct.values()}
    bodies = (
        f"namespace int8cuda::of_{name} {{\n{kernel.instantiation}\n}}\n"
        for name, kernel in distinct.items()
    )
    return Unit(prelude + "".join(bodies), gpu.arch, libraries)


def _groups(kernels: list[Kernel]) -> list[list[Kernel]]:
    count = ceil_div(len(kernels), _MOST_JOINED)
    return [kernels[first::count] for first in range(count)]


def units_of(kernels: Iterable[Kernel], gpu: Gpu) -> dict[str, Unit]:
    """By the kernels' names, the fullest files first. Link only the units of one call together."""
    generated, alike = list[Kernel](), defaultdict[object, list[Kernel]](list)
    for _, kernel in sorted({kernel.name: kernel for kernel in kernels}.items()):
        is_generated = isinstance(kernel.problem, Program)
        (generated if is_generated else alike[kernel.prelude, kernel.libraries]).append(kernel)
    groups = [group for family in alike.values() for group in _groups(family)]
    files = [
        (group, joint_unit(group, gpu) if group[1:] else group[0].unit(gpu))
        for group in sorted(groups, key=len, reverse=True)
    ]
    files += [(group, _generated_unit(group, gpu)) for group in _groups(generated)]
    return {kernel.name: unit for group, unit in files for kernel in group}
