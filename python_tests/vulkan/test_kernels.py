"""Our shaders, and the generator's own arithmetic, against NumPy."""

import shutil
import subprocess

import numpy as np
import pytest
import tvm
from scipy.special import erf
from tvm import te

import tvm_int8cuda
from python_tests.kernel_cases import EPILOGUES, EVERYTHING, PAIRINGS
from tvm_int8cuda.backends.tir import Dp4a
from tvm_int8cuda.backends.tir.configs import Dot4
from tvm_int8cuda.backends.tir.shader import shader
from tvm_int8cuda.codegen.relax.schedules import plain
from tvm_int8cuda.problems import Conv2d, Epilogue, Gemm, GroupedConv2d, Window
from tvm_int8cuda.problems.agreement import disagreement
from tvm_int8cuda.support import dims
from tvm_int8cuda.support.gpu import VULKAN
from tvm_int8cuda.vulkan import module
from tvm_int8cuda.vulkan.spirv.codes import OPCODES

pytestmark = pytest.mark.vulkan
SMALL = Dot4(8, 2, 32)
PADDED = Window((3, 3), padding=(1, 1, 1, 1))


def built(function, **features):
    target = {**tvm_int8cuda.target("vulkan").export(), **features}
    return tvm.tirx.build(function.with_attr("global_symbol", "main"), target)["main"]


def call(function, *arguments):
    """Gives the last argument, which is the output."""
    given = [x if isinstance(x, int) else tvm.runtime.tensor(x, tvm.vulkan()) for x in arguments]
    function(*given)
    return given[-1].numpy()


def check(function, problem, sizes=None, seed=0):
    fixed = problem.at(sizes or {})
    operands = fixed.sample(np.random.default_rng(seed))
    for name in "ab":  # the extremes
        limits = np.iinfo(operands[name].dtype)
        operands[name].flat[:2] = limits.min, limits.max
    want = fixed.evaluate(operands)["out"]
    poison = np.full(want.nbytes, 0xA5, "uint8").view(want.dtype).reshape(want.shape)
    have = call(function, *operands.values(), *(sizes[s] for s in problem.symbols), poison)
    if want.dtype == "int32":
        np.testing.assert_array_equal(have, want)
    assert disagreement(fixed, {"out": have}, {"out": want}) is None


def drawn(seed):
    """A product or a convolution; each pairing of signs gets both."""
    rng, types = np.random.default_rng(seed), PAIRINGS[seed % 4]

    def pick(low, high, count):
        return tuple(map(int, rng.integers(low, high + 1, count)))

    depth = pick(1, 17, 1)[0] * (4 if seed % 3 else 1)
    if seed % 8 < 4:
        shared = (None, "a", "b")[seed // 2 % 3]
        return Gemm(*pick(1, 40, 2), depth, *pick(1, 3, 1), shared, **types)
    window = Window(pick(1, 3, 2), pick(1, 2, 2), pick(1, 2, 2), pick(0, 2, 4))
    return Conv2d(*pick(1, 2, 1), *pick(5, 9, 2), depth, *pick(1, 20, 1), window, 5, **types)


@pytest.mark.parametrize("problem", [*map(drawn, range(12))], ids=str)
def test_seeded_products_and_convolutions_are_exact(problem):
    check(built(shader(problem, {0: SMALL})), problem)


@pytest.mark.parametrize("config", Dp4a().configs(Gemm(1, 1, 1), VULKAN, Gemm(1, 1, 1)), ids=str)
def test_every_config_is_exact(config):
    problem = Gemm(130, 70, 96)
    check(built(shader(problem, {0: config})), problem)


@pytest.mark.parametrize(
    "problem",
    [
        *(Gemm(19, 21, 32, epilogue=each) for each in EPILOGUES if not each.range),
        Conv2d(1, 5, 6, 4, 7, PADDED, a_dtype="uint8", epilogue=EVERYTHING),
        GroupedConv2d(1, 5, 6, 24, 15, PADDED, groups=3, epilogue=Epilogue(a_params=True)),
        Gemm(19, 21, 256, epilogue=Epilogue("float32", group_scales=True)),
    ],
    ids=str,
)
def test_epilogues_agree_with_the_reference(problem):
    check(built(shader(problem, {0: SMALL})), problem)


X, Y, Z = (dims.variable(dims.Symbol(i, 40)) for i in range(3))
ZERO_POINTS = Epilogue(a_params=True, b_zero=True)


@pytest.mark.parametrize(
    "problem",
    [
        Gemm(Y, Z, Y, X, a_dtype="uint8", epilogue=ZERO_POINTS),
        Conv2d(X, Y, Z, 4, 5, Window((3, 3), (2, 2), padding=(1, 1, 1, 1)), -3),
    ],
    ids=str,
)
def test_one_kernel_is_exact_at_every_free_size(problem):
    function = built(shader(problem, {16: SMALL, 40: Dot4(8, 4, 32)}, Y))
    for values in ((1, 1, 1), (2, 16, 40), (3, 17, 6), (1, 40, 33)):
        check(function, problem, dict(zip(problem.symbols, values, strict=True)))


def opcodes(code):
    words, at = np.frombuffer(code, "<u4").tolist(), 5
    while at < len(words):
        yield words[at] & 0xFFFF
        at += words[at] >> 16


@pytest.fixture
def shaders(monkeypatch):
    """Those that are built from now on."""
    made, shaders_of = [], module.shaders_of

    def recording(*arguments):
        made.extend((found := shaders_of(*arguments)).values())
        return found

    monkeypatch.setattr(module, "shaders_of", recording)
    return made


@pytest.mark.parametrize(
    ("types", "dot"), list(zip(PAIRINGS, ("SDot", "SUDot", "SUDot", "UDot"), strict=True))
)
def test_each_pairing_has_its_instruction_and_is_exact_without_it(types, dot, shaders):
    problem = Gemm(9, 11, 36, **types)
    built(function := shader(problem, {0: SMALL}))
    check(built(function, supports_integer_dot_product=False), problem)
    assert [OPCODES[dot] in opcodes(code) for code in shaders] == [True, False, False]


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-tools")
def test_the_shaders_are_valid(shaders):
    built(shader(Conv2d(X, 5, 6, 3, 7, PADDED, epilogue=EPILOGUES[4]), {0: SMALL}))
    assert len(shaders) == 2
    for code in shaders:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=code, check=True)


def elementwise(formula, *arrays):
    inputs = [te.placeholder(x.shape, "float32") for x in arrays]
    out = te.compute(arrays[0].shape, lambda i: formula(*(x[i] for x in inputs)))
    function = built(plain(te.create_prim_func([*inputs, out])))
    return call(function, *arrays, np.full_like(arrays[0], 77))


def test_a_quotient_that_is_a_tie_is_exact():
    rng = np.random.default_rng(0)
    ties, scales = (rng.integers(1, 200, 4096).astype("float32") + x for x in (-100.5, 0))
    np.testing.assert_array_equal(elementwise(lambda x, y: x / y, ties * scales, scales), ties)


@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        (te.power, np.power),
        (lambda x, y: x / y, np.divide),
        (lambda x, y: te.erf(x) + te.tanh(y), lambda x, y: erf(x) + np.tanh(y)),
    ],
)
def test_functions_hold_where_vulkans_own_are_undefined(formula, reference):
    grid = np.meshgrid([-200, -2.5, -1, 0, 0.3, 7], [-3, 0, 0.5, 2, 3, 100])
    x, y = (each.ravel().astype("float32") for each in grid)
    with np.errstate(all="ignore"):
        want = reference(x, y)
    np.testing.assert_allclose(elementwise(formula, x, y), want, rtol=1e-4, atol=1e-6)
