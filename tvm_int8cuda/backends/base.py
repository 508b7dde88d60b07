"""What a backend is, and what it hands to the toolchain."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np

from ..problems import Conv2d, Problem, Product
from ..support import dims
from ..support.dims import Dim
from ..support.gpu import Gpu
from ..toolchain.build import Unit
from ..toolchain.cache import digest
from .source import arguments_struct


@dataclass(frozen=True)
class Config:
    """A backend's choices for one problem. Immutable, so no guard can alter the next candidate."""

    kind: ClassVar[str]

    def to_json(self) -> dict[str, object]:
        return {"kind": self.kind, **dataclasses.asdict(self)}

    @staticmethod
    def from_json(stored: Mapping[str, object]) -> "Config":
        """A field that is left out has its default. Raises ValueError if no class can read it."""
        given = dict(stored)
        kind = given.pop("kind", None)
        if not (cls := next((c for c in Config.__subclasses__() if c.kind == kind), None)):
            raise ValueError(f"there is no config of the kind {kind!r}")
        try:
            config = cls(**given)
        except TypeError as error:
            raise ValueError(f"its fields are not those of a {kind} config") from error
        for field in dataclasses.fields(config):
            value = getattr(config, field.name)
            if type(value) is not field.type or value < 0:
                raise ValueError(f"its {field.name} cannot be {value!r}")
        return config

    def outside(self, **allowed: Collection[int]) -> str | None:
        """A refusal that names the first field whose value is not among those allowed."""
        wrong = (name for name, values in allowed.items() if getattr(self, name) not in values)
        return next((f"{name} cannot be {getattr(self, name)}" for name in wrong), None)

    def __str__(self) -> str:
        fields = [(f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)]
        shown = [name if v is True else f"{name}={v}" for name, v, usual in fields if v != usual]
        return " ".join([self.kind, *shown])


@dataclass(frozen=True)
class Kernel:
    """An include and an instantiation. Sizes are run-time arguments, so many problems share one."""

    problem: Problem = dataclasses.field(compare=False)  # only the names of its arguments count
    header: str
    function: str  # C++: Status (const Arguments&, void* workspace, Stream)
    definitions: str = ""
    workspace: int = 0  # bytes
    # The most dynamic shared memory that any of its launches needs. `function` has it as
    # kSharedBytes, and Launch in launch.cuh checks it.
    shared_bytes: int = 0
    # Whether all of its work goes through Launch. If not, `function` gets a cudaStream_t.
    recordable: bool = True
    generated: str = ""  # device code from TVM
    libraries: tuple[str, ...] = ()
    prepares: bool = False  # a launch before it shifts or pads the operands
    finishes: bool = False  # a launch after it is the epilogue
    # Makes the operand "packed" from the constant b, once, at compile time.
    pack: Callable[[np.ndarray], np.ndarray] | None = dataclasses.field(default=None, compare=False)

    @property
    def name(self) -> str:
        parts = arguments_struct(self.problem), self.header, self.function, self.definitions
        return "int8cuda_" + digest(*parts)[:16]

    @property
    def may_overwrite_residual(self) -> bool:
        """Whether `out` may be the residual's memory. Our kernels read it before they write."""
        if not isinstance(self.problem, Conv2d) or self.libraries:
            return False
        return self.problem.inputs.get("residual") == self.problem.outputs["out"]

    @property
    def prelude(self) -> str:
        return (
            f'{self.generated}{arguments_struct(self.problem)}#include "backends/{self.header}"\n'
        )

    @property
    def instantiation(self) -> str:
        stream = "Stream" if self.recordable else "cudaStream_t"
        return (
            f"constexpr int kSharedBytes = {self.shared_bytes};\n{self.definitions}\n"
            f"INT8CUDA_LAUNCHER({self.name}, {stream}, {self.function})"
        )

    def unit(self, gpu: Gpu) -> Unit:
        source = f"{self.prelude}namespace int8cuda {{\n{self.instantiation}\n}}\n"
        return Unit(source, gpu.arch, self.libraries)


P = TypeVar("P", bound=Problem)
C = TypeVar("C", bound=Config)


class Backend(ABC, Generic[P, C]):
    """A kernel must be right for every value of its problem's symbols."""

    name: str
    takes: ClassVar[tuple[type[Problem], ...]]  # the kinds of problem that it is asked about
    config_kinds: ClassVar[tuple[type[Config], ...]]

    def refusal(self, problem: P, gpu: Gpu) -> str | None:
        """Why this backend cannot take the problem; None if it can."""
        return None if gpu.has_int8_tensor_cores else f"it needs sm_75 or later, not {gpu.name}"

    def late_refusal(self, problem: P, gpu: Gpu) -> str | None:
        """A check that is too slow to make for a backend that would not be chosen anyway."""
        return None

    @abstractmethod
    def configs(self, problem: P, gpu: Gpu, typical: P) -> Sequence[C]:
        """Configs that are valid for `problem`, the best guess for its size `typical` first."""

    def config_refusal(self, problem: P, config: C, gpu: Gpu, typical: P) -> str | None:
        """Why a recorded config is not valid. Override it if `configs` omits valid ones."""
        return None if config in self.configs(problem, gpu, typical) else "it has no such config"

    @abstractmethod
    def kernel(self, problem: P, config: C, gpu: Gpu) -> Kernel: ...


def workspace_bytes(buffers: Iterable[Dim]) -> int:
    """Mirrors BumpAllocator in include/repack.cuh."""
    return sum(ceil_div(dims.largest(size), 256) * 256 for size in buffers)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def alignment(dim: Dim, most: int = 16) -> int:
    """The largest power of two, up to `most`, that always divides `dim`."""
    return most if most == 1 or dims.divide(dim, most) is not None else alignment(dim, most // 2)


def plain_int8_refusal(problem: Product) -> str | None:
    """For the backends that have neither float products nor gates."""
    if problem.is_float:
        return "it multiplies bytes only"
    if problem.epilogue.copy or problem.epilogue.residual_part:
        return "it has one output, and reads a whole residual"
    if problem.epilogue.mixed_residual:
        return "it cannot mix a residual's columns"
    return "it has no gated epilogue" if problem.epilogue.gate else None


def size_refusal(problem: Problem) -> str | None:
    """Kernels count rows, and a convolution's input bytes, in 32 bits."""
    counts = list(problem.sizes.values())
    if isinstance(problem, Product):
        batch, m, n, _ = problem.extents
        counts += [batch * m, batch * n]
        if isinstance(problem, Conv2d):
            counts.append(4 * problem.inputs["a"].largest_bytes)
    if max(map(dims.largest, counts)) >= 2**31 - 2**16:
        return "it has 2^31 or more rows or bytes"
    elements = dims.product(next(iter(problem.outputs.values())).shape)
    operands = (dim for spec in problem.inputs.values() for dim in spec.shape)
    if elements == 0 or any(not _empties(dim, elements) for dim in operands):
        return "it is empty, or an operand may be"
    return None


def _empties(dim: Dim, elements: Dim) -> bool:
    """Whether there are no elements whenever `dim` is 0."""
    return not dims.may_be_zero(dim) or dims.divide(elements, dim) is not None
