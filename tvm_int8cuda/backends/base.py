"""What a backend is, and what it hands to the toolchain."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .. import dims
from ..dims import Dim
from ..gpu import Gpu
from ..problems import Epilogue, Problem, Product
from ..toolchain.build import Unit
from ..toolchain.cache import digest

C_TYPES = {
    "int8": "int8_t", "uint8": "uint8_t", "int32": "int32_t", "int64": "int64_t",
    "float16": "__half", "float32": "float", None: "void",
}  # fmt: skip


@dataclass(frozen=True)
class Config:
    """A backend's choices for one problem. Immutable, so no guard can alter the next candidate."""

    kind: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **dataclasses.asdict(self)}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Config":
        (cls,) = (cls for cls in Config.__subclasses__() if cls.kind == stored["kind"])
        return cls(**{name: value for name, value in stored.items() if name != "kind"})

    def __str__(self) -> str:
        fields = [(f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)]
        shown = [name if v is True else f"{name}={v}" for name, v, usual in fields if v != usual]
        return " ".join([self.kind, *shown])


@dataclass(frozen=True)
class Kernel:
    """An include and an instantiation. Sizes are run-time arguments, so many problems share one."""

    header: str
    function: str  # a C++ function with the launcher's signature
    definitions: str = ""
    workspace: int = 0  # bytes
    generated: str = ""  # device code from TVM
    libraries: tuple[str, ...] = ()
    prepares: bool = False  # a launch before it shifts or pads the operands
    finishes: bool = False  # a launch after it is the epilogue
    # Makes the operand "packed" from the constant b, once, at compile time.
    pack: Callable[[np.ndarray], np.ndarray] | None = dataclasses.field(default=None, compare=False)

    @property
    def name(self) -> str:
        return "int8cuda_" + digest(self.header, self.function, self.definitions)[:16]

    def unit(self, gpu: Gpu) -> Unit:

        source = (
            f'{self.generated}#include "backends/{self.header}"\n'
            f"namespace int8cuda {{\n{self.definitions}\n"
            f"INT8CUDA_LAUNCHER({self.name}, {self.function})\n}}\n"
        )
        return Unit(source, gpu.arch, self.libraries)


class Backend(ABC):
    """A kernel must be right for every value of its problem's symbols."""

    name: str

    @abstractmethod
    def refusal(self, problem: Any, gpu: Gpu) -> str | None:
        """Why this backend cannot take the problem; None if it can."""

    def late_refusal(self, problem: Any, gpu: Gpu) -> str | None:
        """A check that is too slow to make for a backend that would not be chosen anyway."""
        return None

    @abstractmethod
    def configs(self, problem: Any, gpu: Gpu, typical: Any) -> list[Config]:
        """Every config that is legal for `problem`, the best guess for its size `typical` first."""

    @abstractmethod
    def kernel(self, problem: Any, config: Any, gpu: Gpu) -> Kernel: ...


def config_struct(types: Mapping[str, str], values: Mapping[str, int | bool]) -> str:
    lines = [f"  using {name} = {value};" for name, value in types.items()]
    for name, value in values.items():
        c_type = "bool" if isinstance(value, bool) else "int"
        lines.append(f"  static constexpr {c_type} k{name} = {str(value).lower()};")
    return "\n".join(["namespace {", "struct Config {", *lines, "};", "}"])


def epilogue_type(e: Epilogue) -> str:
    flags = (e.offset or e.a_params, e.b_zero, e.out_zero, e.range, e.table)
    arguments = [
        C_TYPES[e.out_dtype],
        C_TYPES[e.residual_dtype or "float32"],
        *(str(flag).lower() for flag in flags),
        *(f"Step::{step}" for step in e.steps),
    ]
    return f"int8cuda::Epilogue<{', '.join(arguments)}>"


def wgmma_atom(columns: int, a_dtype: str, b_dtype: str, a_in_registers: bool = False) -> str:
    signs = "".join("S8" if dtype == "int8" else "U8" for dtype in (a_dtype, b_dtype))
    return f"cute::SM90::GMMA::MMA_64x{columns}x32_S32{signs}_{'R' if a_in_registers else 'S'}S_TN"


def workspace_bytes(pieces: Iterable[Dim]) -> int:
    """Mirrors Carver in cuda/repack.cuh."""
    return sum(ceil_div(dims.largest(piece), 256) * 256 for piece in pieces)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def alignment(dim: Dim, most: int = 16) -> int:
    """The largest power of two, up to `most`, that always divides `dim`."""
    return most if most == 1 or dims.divide(dim, most) is not None else alignment(dim, most // 2)


def size_refusal(problem: Problem) -> str | None:
    """Kernels count rows, and a convolution's input bytes, in 32 bits."""
    counts = list(problem.sizes[:4])
    if isinstance(problem, Product):
        batch, m, n, _ = problem.extents
        counts += [batch * m, batch * n]
        if problem.op == "conv2d":
            counts.append(4 * problem.inputs["a"].largest_bytes)
    if max(map(dims.largest, counts)) >= 2**31 - 2**16:
        return "it has 2^31 or more rows or bytes"
    return "it is empty" if 0 in problem.outputs[next(iter(problem.outputs))].shape else None
