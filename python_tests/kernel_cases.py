"""The problems, configs and architectures on which every kernel is held against the reference."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import numpy as np

from python_tests.attention_cases import VARIANTS as ATTENTION_VARIANTS
from python_tests.convolution_cases import convolution_cases
from python_tests.indexing_cases import indexing_cases
from python_tests.product_cases import product_cases
from python_tests.tail_cases import tail_cases
from tvm_int8cuda.backends.harness import harness_unit
from tvm_int8cuda.backends.joining import joint_unit
from tvm_int8cuda.backends.registry import ALL_BACKENDS
from tvm_int8cuda.problems import (
    Attention,
    Conv2d,
    DynamicQuantize,
    Epilogue,
    FindRange,
    Gemm,
    MaxPool,
    MoveRows,
    Norm,
    PlaceTokens,
    Problem,
    QuantizeRows,
    Recurrence,
    Term,
    Window,
)
from tvm_int8cuda.problems.steps import STEPS
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu
from tvm_int8cuda.toolchain.build import compile_units, link_library

JOINT_CASES = 12
PAIRINGS = [{"a_dtype": a, "b_dtype": b} for a in ("int8", "uint8") for b in ("int8", "uint8")]
EVERYTHING = Epilogue(
    "uint8",
    offset=True,
    a_params=True,
    b_zero=True,
    steps=("clip", "round", "scale", "residual", "relu"),
    residual_dtype="uint8",
    out_zero=True,
)
EPILOGUES = [
    EVERYTHING,
    Epilogue("int32", offset=True, a_params=True, b_zero=True),
    Epilogue("int8", steps=("gelu",)),
    Epilogue("float16", a_params=True, steps=("gelu_tanh",), range=True),
    Epilogue("float32", steps=("gelu", "residual"), residual_dtype="float16"),
    Epilogue("int8", steps=("clip", "round", "scale", "bias"), out_zero=True, table=True),
]
RELU = Epilogue("int8", steps=("relu",))
SHORTCUT = Epilogue("int8", steps=("residual", "relu"), residual_dtype="int8")


def _kinds_under(kind):
    """Those that no other kind derives from, and those that have an `op` of their own."""
    below = [each for each in kind.__subclasses__() if each.__module__.startswith("tvm_int8cuda")]
    own = {kind} if not below or "op" in vars(kind) else set()
    return own.union(*map(_kinds_under, below))


PROBLEM_KINDS = {each for b in ALL_BACKENDS for kind in b.takes for each in _kinds_under(kind)}


@dataclass(frozen=True)
class Case:
    backend: str | None
    problem: Problem
    arch: int = 90
    wanted: tuple = ()  # the first config with these fields is used

    def __str__(self):
        wanted = " ".join(f"{name}={value}" for name, value in self.wanted)
        return f"{self.backend or self.problem.op} sm_{self.arch} {self.problem} {wanted}".strip()

    @functools.cache  # noqa: B019
    def kernel(self):
        gpu = Gpu(self.arch)
        (backend,) = Strategy(gpu, self.backend).candidates(self.problem)
        configs = backend.configs(self.problem, gpu, self.problem)
        config = next(c for c in configs if dict(self.wanted).items() <= c.to_json().items())
        return backend.kernel(self.problem, config, gpu)

    def unit(self):
        return self.kernel().unit(Gpu(self.arch))

    def neighbours(self):
        """The cases that are compiled along with it. TVM generates a whole source for each of its."""
        if self not in CASES or self.backend in ("tensorcore", "dp4a"):
            return [self]
        kind = self.backend, self.problem.op, self.arch
        alike = [c for c in CASES if (c.backend, c.problem.op, c.arch) == kind]
        first = alike.index(self) // JOINT_CASES * JOINT_CASES
        return alike[first : first + JOINT_CASES]

    def units(self, machine):
        """An older architecture's code path is assembled for `machine`, so that it can run there."""
        kernels = (other.kernel() for other in self.neighbours())
        alike = (kernel for kernel in kernels if kernel.prelude == self.kernel().prelude)
        unit = joint_unit(alike, Gpu(self.arch))
        if machine != self.arch:
            unit = dataclasses.replace(unit, machine=machine)
        return [unit, harness_unit(Gpu(machine))]

    def library(self, machine):
        return link_library(compile_units(self.units(machine)))


def case(backend, problem, arch=90, **wanted):
    return Case(backend, problem, arch, tuple(wanted.items()))


def _wgmma():
    small = {"kind": "wgmma", "tile_n": 32, "split": 1}
    for m, n, k in ((1, 2, 16), (1, 1, 48), (131, 257, 208), (997, 101, 4112)):
        yield case("cutlass", Gemm(m, n, k), **small)
    for pairing in PAIRINGS:
        yield case("cutlass", Gemm(1024, 236, 128, batch=16, **pairing), kind="wgmma")
    for shared in "ab":
        yield case(
            "cutlass", Gemm(67, 96, 160, batch=3, shared=shared, epilogue=EVERYTHING), **small
        )
    for epilogue in EPILOGUES:
        problem = Gemm(2600, 1088, 400, a_dtype="uint8", constant_b=True, epilogue=epilogue)
        yield case("cutlass", problem, tile_m=128, tile_n=128, ping_pong=True, multicast=2)
    for epilogue in (EVERYTHING, Epilogue("uint8", table=True)):
        yield case("cutlass", Gemm(67, 37, 160, epilogue=epilogue), **small)
    shallow = Gemm(9000, 512, 64, constant_b=True, epilogue=SHORTCUT)
    yield case("cutlass", shallow, tile_m=128, tile_n=128, ping_pong=True, multicast=2)
    yield case("cutlass", shallow, tile_m=256, tile_n=96, multicast=1)
    big = Gemm(4200, 1152, 1536, constant_b=True, epilogue=EPILOGUES[3])
    yield case("cutlass", big, tile_m=64, tile_n=192, ping_pong=True, multicast=1)
    yield case("cutlass", big, tile_m=128, tile_n=256, multicast=2)
    yield case("cutlass", big, tile_m=256, tile_n=96, multicast=1)
    yield case("cutlass", big, tile_m=128, tile_n=64, consumers=2, occupancy=2)
    yield case("cutlass", big, tile_m=128, tile_n=64, consumers=1)
    yield case("cutlass", Gemm(4200, 1150, 144), tile_m=128, tile_n=64, ping_pong=True, multicast=2)
    for split in (2, 3, 4):
        yield case("cutlass", dataclasses.replace(big, m=130, n=192), tile_n=32, split=split)


def _mma():
    for arch in (75, 80):
        for m, n, k in ((1, 2, 10), (131, 257, 211), (37, 101, 12), (3, 7, 1)):
            yield case("cutlass", Gemm(m, n, k), arch, tile_m=32, tile_n=32)
        for pairing in PAIRINGS:
            yield case("cutlass", Gemm(1024, 236, 128, batch=16, **pairing), arch)
    yield case("cutlass", Gemm(1, 2, 10))
    yield case("cutlass", Gemm(67, 38, 40, batch=3, shared="a", epilogue=EVERYTHING))
    for epilogue in EPILOGUES:
        problem = Gemm(2600, 1088, 400, a_dtype="uint8", epilogue=epilogue)
        yield case("cutlass", problem, 86, tile_m=64, tile_n=64)
    yield case("cutlass", Gemm(300, 528, 400, epilogue=SHORTCUT), 80, tile_m=128, tile_n=256)


def _libraries_and_tir():
    for backend in ("cublas", "tensorcore", "dp4a"):
        yield case(backend, Gemm(1024, 236, 128, batch=16))
        yield case(backend, Gemm(256, 384, 512))
        yield case(backend, Gemm(37, 44, 52, batch=3, shared="a"))
        for epilogue in EPILOGUES:
            epilogue = dataclasses.replace(epilogue, range=epilogue.range and backend == "cublas")
            unsigned = {"a_dtype": "uint8", "constant_b": True}
            yield case(backend, Gemm(70, 96, 80, 2, "b", epilogue=epilogue, **unsigned))
    for pairing in PAIRINGS[1:]:
        yield case("cublas", Gemm(1, 4, 12, batch=2, **pairing))
        yield case("dp4a", Gemm(1, 2, 10, batch=2, **pairing))
    for epilogue in (Epilogue("int8"), RELU):
        yield case("cublas", Gemm(333, 256, 512, epilogue=epilogue), fused=True)
    yield case("tensorcore", Gemm(8, 64, 32), fragment_m=8)
    yield case("tensorcore", Gemm(64, 8, 32), fragment_n=8)
    yield case("tensorcore", Gemm(31, 29, 23))
    for depth in (16, 32):
        problem = Gemm(250, 384, 1024, epilogue=EPILOGUES[2])
        yield case("tensorcore", problem, stages=3, repeats_m=4, fragment_k=depth)
        shifted = Gemm(77, 96, 80, 2, "b", a_dtype="uint8", constant_b=True, epilogue=EVERYTHING)
        yield case("tensorcore", shifted, fragment_k=depth)


def _convolutions():
    rng = np.random.default_rng(0)
    first = Conv2d(16, 32, 32, 3, 32, Window((3, 3)), a_dtype="uint8", constant_b=True)
    same = Window((3, 3), padding=(1, 1, 1, 1))
    problems = [
        first,
        dataclasses.replace(first, window=same, pad_value=131),
        Conv2d(2, 9, 11, 32, 48, same, pad_value=-128, constant_b=True),
        Conv2d(2, 9, 11, 16, 24, same, a_dtype="uint8", constant_b=True, epilogue=EVERYTHING),
        Conv2d(3, 14, 14, 64, 128, Window((1, 1)), constant_b=True, epilogue=SHORTCUT),
        Conv2d(9, 56, 56, 64, 64, same, constant_b=True, epilogue=RELU),
    ]
    for channels in (16, 48, 144, 256, 16, 32, 5, 20):

        def draw(low, high, count=2):
            return tuple(int(x) for x in rng.integers(low, high + 1, count))

        window = Window(draw(1, 4), draw(1, 3), draw(1, 2), draw(0, 2, 4))
        sizes = (*draw(1, 3, 1), *draw(8, 23), channels, 32)
        problems.append(Conv2d(*sizes, window, constant_b=True))
    for problem in problems:
        yield case("cutlass", problem)
        yield case("cudnn", problem)
    for problem in problems[:2]:
        yield case("cutlass", problem, alignment=1, tile_m=64, tile_n=32)
    yield case("cutlass", problems[1], padded_channels=4, tile_m=64, tile_n=32)
    yield case("cutlass", problems[2], 75)
    yield case("cutlass", Conv2d(1, 7, 7, 512, 64, same, constant_b=True), tile_n=32, split=4)
    yield case("cutlass", dataclasses.replace(problems[5], images=1), tile_n=16, split=3)
    yield case("cudnn", dataclasses.replace(problems[4], epilogue=EPILOGUES[-1]))
    rounded = ("as_uint8", "residual", "relu"), ("clip", "round", "scale", "residual")
    in_vectors = [
        RELU,
        Epilogue("uint8", offset=True),
        Epilogue("int8", steps=("residual", "relu"), residual_dtype="int8"),
        Epilogue("uint8", steps=("residual", "relu"), residual_dtype="uint8", out_zero=True),
        *(Epilogue("int8", steps=steps, residual_dtype="int8") for steps in rounded),
    ]
    plain = [problem for problem in problems if problem.window.dilation == (1, 1)]
    for problem, epilogue in zip(plain, itertools.cycle(in_vectors)):
        changes = {"epilogue": epilogue, "per_tensor": True}
        yield case("cudnn_int8x32", dataclasses.replace(problem, **changes))


def _few_channels():
    stem = Window((7, 7), (2, 2), padding=(3, 3, 3, 3))
    large = Conv2d(5, 224, 224, 3, 64, stem, constant_b=True, epilogue=RELU)
    for fragments in (1, 2):
        yield case("cutlass", large, kind="direct", fragments=fragments)
    for epilogue in EPILOGUES:
        problem = Conv2d(2, 19, 23, 3, 80, stem, a_dtype="uint8", epilogue=epilogue)
        yield case("cutlass", problem, kind="direct")
    odd = Window((2, 5), (3, 1), (2, 3), (1, 0, 2, 4))
    for channels, filters, pairing in zip((1, 2, 4, 3), (1, 19, 32, 130), PAIRINGS, strict=True):
        problem = Conv2d(3, 17, 21, channels, filters, odd, pad_value=77, **pairing)
        yield case("cutlass", problem, 75, kind="direct")
    yield case("cutlass", Conv2d(1, 8, 8, 4, 16, Window((8, 8))), 80, kind="direct")


def _pools():
    yield case(None, MaxPool(3, 112, 112, 64, "int8", Window((3, 3), (2, 2), padding=(1,) * 4)))
    yield case(None, MaxPool(2, 9, 11, 12, "uint8", Window((2, 3), (1, 2), (3, 1), (1, 0, 2, 1))))
    yield case(None, MaxPool(1, 5, 1, 8, "int8", Window((1, 1), padding=(1, 1, 0, 0))), 75)


def _recurrences():
    both, flags = (False, True), {"has_lengths": True, "has_first_h": True}
    yield case(None, Recurrence("lstm", 9, 6, 256, both, **flags, has_first_c=True))
    yield case(
        None, Recurrence("lstm", 5, 3, 390, (True,))
    )  # more weights than shared memory holds
    yield case(None, Recurrence("lstm", 5, 5, 300, both, **flags), 75)
    yield case(None, Recurrence("lstm", 9, 6, 256, both), kept=32)
    yield case(None, Recurrence("lstm", 70, 38, 256, both, **flags), sends=True, cluster=4)
    yield case(None, Recurrence("lstm", 6, 3, 600, (False,)), sends=True)
    yield case(None, Recurrence("gru_reset_first", 9, 5, 65, both, **flags), sends=True)
    yield case(None, Recurrence("gru", 9, 9, 100, both, **flags), cluster=4)
    yield case(None, Recurrence("gru_reset_first", 9, 5, 65, both, **flags))
    yield case(None, Recurrence("gru_reset_first", 4, 1, 3, (False,)))
    yield case(None, Recurrence("tanh", 6, 4, 16, (True,), has_lengths=True))
    yield case(None, Recurrence("relu", 6, 2, 128, both))


def _attention():
    def problem(batch, length, size, dtype, out, mask=None, queries=None, **more):
        width = 3 * size
        layout = (3 * width,) * 3, (0, width, 2 * width)
        probabilities = "float16" if dtype == "float16" else "uint8"
        shape = batch, 3, queries or length, length, size
        return Attention(*shape, dtype, probabilities, out, *layout, mask, **more)

    for dtype, out in (("int8", "int8"), ("float16", "float16")):
        for length in (1, 17, 128, 197, 384, 700):
            yield case(None, problem(3, length, 64, dtype, out, (3, 1, 1)))
        yield case(None, problem(2, 50, 32, dtype, "uint8", (2, 3, 33), 33, out_zero=True))
        yield case(None, problem(2, 150, 128, dtype, "float32"))
        yield case(None, problem(200, 300, 32, dtype, "float16", (1, 1, 300), range=True))
        yield case(None, problem(3, 600, 64, dtype, out, (3, 1, 600)), 75)
    yield case(None, problem(3, 200, 64, "float16", "float16", (3, 1, 1), empty_rows_zero=True))
    signed = dataclasses.replace(problem(3, 128, 64, "int8", "int8"), probability_dtype="int8")
    yield case(None, signed, 80, key_warps=2)
    for dtype, length, mask, rounding in (
        ("int8", 128, (3, 1, 1), {}),
        ("uint8", 17, None, {"roundings": 1}),
        ("int8", 197, None, {"roundings": 2}),
        ("uint8", 384, (3, 1, 1), {"roundings": 1, "rounds_masked": True}),
        ("int8", 700, (1, 3, 700), {"roundings": 1, "rounds_masked": True}),
        ("int8", 50, (3, 1, 1), {"rounds_masked": True}),
    ):
        yield case(None, problem(3, length, 64, dtype, dtype, mask, zero_points=True, **rounding))
    hopper = {"kind": "attention_wgmma"}
    for length in (1, 17, 128, 197, 300, 384):
        yield case(None, problem(3, length, 64, "int8", "int8", (3, 1, 1)), **hopper)
    for hard in (
        signed,
        problem(200, 130, 64, "int8", "float16", (1, 1, 130), range=True),
        problem(2, 50, 64, "int8", "uint8", (2, 3, 333), 333, out_zero=True),
        problem(3, 90, 64, "int8", "float32", (3, 1, 1), empty_rows_zero=True),
        problem(2, 197, 64, "int8", "int8", zero_points=True, roundings=1),
        problem(3, 100, 64, "uint8", "uint8", (3, 1, 1), zero_points=True, rounds_masked=True),
    ):
        yield case(None, hard, **hopper)
    yield case(None, problem(2, 70, 128, "uint8", "float32", zero_points=True), 75)
    yield case(None, problem(2, 70, 32, "int8", "int8", (2, 1, 1), roundings=1))


def _norms_and_quantizers():
    for rows in (1, 5003):
        yield case(None, Norm(rows, 768, (Term("float16", rows), Term("int8", rows)), None, "int8"))
    for rows, width, size, arch in ((5003, 768, 32, 90), (9, 384, 16, 89), (77, 1312, 32, 75)):
        yield case(
            None, Norm(rows, width, (Term("float16", rows),), None, "int8", rotation=size), arch
        )
    tables = (
        Term("uint8", 3000, "int64", 99),
        Term("float16", 3000, "int32", 2),
        Term("float32", 30),
    )
    yield case(None, Norm(3000, 384, tables, "float16", range=True))
    yield case(None, Norm(3000, 1024, tables, None, "int8", centres=False, sum_dtype="float16"))
    yield case(
        None, Norm(9, 100, (Term("float32", 9),) * 2, centres=False, sum_dtype="float32"), 75
    )
    for width, arch in ((7, 75), (100, 80), (1280, 90)):
        yield case(None, Norm(9, width, (Term("float32", 9),), "float32", "uint8", True), arch)
    for elements, dtype, arch in (
        (1, "float32", 75),
        (1001, "float32", 75),
        (1 << 23, "float16", 90),
    ):
        yield case(None, DynamicQuantize(elements, dtype), arch)
        yield case(None, FindRange(elements, dtype), arch)


def _each_step():
    for name, step in STEPS.items():
        residual = "float16" if step.operand == "residual" else None
        problem = Gemm(
            70, 96, 80, epilogue=Epilogue("float32", steps=(name,), residual_dtype=residual)
        )
        yield case("cutlass", problem)
        yield case("dp4a", problem)


def _rows():
    wide = {"consumers": 2, "ping_pong": False}
    for ragged in (False, True):
        up = Epilogue("int8", steps=("gelu",), row_scales=True, out_scales=True, ragged=ragged)
        down = Epilogue("float16", group_scales=True, ragged=ragged)
        yield case(
            "cutlass",
            Gemm(9000, 640, 400, constant_b=True, epilogue=up),
            **({"ping_pong": True, "tile_m": 128, "multicast": 2} if ragged else {"tile_n": 256}),
        )
        yield case("cutlass", Gemm(9000, 576, 640, constant_b=True, epilogue=down), **wide)
    yield case("cutlass", Gemm(130, 96, 1536, constant_b=True, epilogue=down), split=4)
    yield case("cutlass", Gemm(333, 256, 384, epilogue=up), 86)
    yield case("cutlass", Gemm(333, 200, 384, epilogue=down), 75)
    ranged = Epilogue("float16", a_params=True, range=True, ragged=True)
    yield case("cutlass", Gemm(700, 256, 128, a_dtype="uint8", constant_b=True, epilogue=ranged))
    yield case(
        "cublas", Gemm(70, 96, 80, epilogue=Epilogue("float32", row_scales=True, ragged=True))
    )
    yield case("dp4a", Gemm(70, 96, 80, 2, "b", epilogue=Epilogue("float32", row_scales=True)))
    terms = (
        Term("float16", 3000, "int64", 99, True),
        Term("float32", 30, placed=True),
        Term("float16", 3000),
    )
    yield case(
        None, Norm(3000, 384, terms, "float16", "int8", smoothed=True, row_scales=True, ragged=True)
    )
    yield case(None, Norm(3000, 100, terms[2:], ragged=True, unpacks=True))
    yield case(None, QuantizeRows(1001, 768, 768, "float16", ragged=True))
    yield case(None, QuantizeRows(77, 384, 128, "float32", smoothed=True))
    yield case(None, QuantizeRows(9, 5003, 5003, "float32"), 75)
    yield case(None, DynamicQuantize(7200, "float16", 72))
    yield case(None, FindRange(7200, "float16", 72))
    for batch, length in ((1, 1), (70, 77), (1500, 33)):
        yield case(None, PlaceTokens(batch, length, "int64"))
    yield case(None, PlaceTokens(70, 130, "float32", leading=1, largest_value=1))
    yield case(None, PlaceTokens(70, 130, "int64", trailing=2, largest_value=2**63 - 1))
    yield case(None, MoveRows(333, 768, "float16"))
    yield case(None, MoveRows(333, 7, "int8", unpacks=True))


CASES = [
    *_wgmma(),
    *_mma(),
    *_libraries_and_tir(),
    *_convolutions(),
    *convolution_cases(case),
    *_few_channels(),
    *_pools(),
    *_recurrences(),
    *_attention(),
    *(case(None, problem, arch, **wanted) for problem, arch, wanted in ATTENTION_VARIANTS),
    *_norms_and_quantizers(),
    *_each_step(),
    *product_cases(case),
    *_rows(),
    *tail_cases(case),
    *indexing_cases(case),
]
