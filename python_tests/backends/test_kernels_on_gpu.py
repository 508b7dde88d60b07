"""Every kernel against the NumPy reference. The harness poisons and fences each output."""

import numpy as np
import pytest

from python_tests.kernel_cases import CASES, case
from tvm_int8cuda.backends import harness
from tvm_int8cuda.problems import Conv2d, DynamicQuantize, Epilogue, Gemm, Window
from tvm_int8cuda.problems.agreement import disagreement
from tvm_int8cuda.problems.base import range_of
from tvm_int8cuda.problems.steps import gelu
from tvm_int8cuda.support.gpu import devices

pytestmark = pytest.mark.gpu


def run(c, operands):
    machine = devices()[0].gpu.arch
    if c.arch > machine or (c.arch == 90 and machine != 90):
        pytest.skip(f"needs sm_{c.arch}")
    return harness.run(c.library(machine), c.problem, c.kernel(), operands)[0]


@pytest.mark.parametrize("c", CASES, ids=str)
def test_agrees_with_the_reference(c):
    operands = c.problem.sample(np.random.default_rng(0))
    assert disagreement(c.problem, run(c, operands), c.problem.evaluate(operands)) is None


RAW_GEMMS = [c for c in CASES if c.problem.op == "gemm" and c.problem.epilogue == Epilogue()]


@pytest.mark.parametrize("c", RAW_GEMMS, ids=str)
def test_extreme_values_are_exact(c):
    operands = c.problem.sample(np.random.default_rng(0))
    for array in operands.values():
        array[...] = np.iinfo(array.dtype).min
        array[:, 1::2] = np.iinfo(array.dtype).max
    a, b = (operands[name].astype("float64") for name in "ab")
    np.testing.assert_array_equal(run(c, operands)["out"], a @ b.swapaxes(1, 2))


@pytest.mark.parametrize(
    "c",
    [
        *(case(name, Gemm(64, 64, 4608)) for name in ("cutlass", "cublas", "tensorcore", "dp4a")),
        *(case(name, Conv2d(1, 7, 7, 512, 64, Window((3, 3)))) for name in ("cutlass", "cudnn")),
    ],
    ids=str,
)
def test_sums_that_fp32_cannot_hold_are_exact(c):
    operands = c.problem.sample(np.random.default_rng(0))
    operands = {name: array & 31 | 96 for name, array in operands.items()}
    want = c.problem.evaluate(operands)["out"]
    assert (want.astype("float32").astype("int32") != want).any()
    np.testing.assert_array_equal(run(c, operands)["out"], want)


def test_gelu_keeps_its_documented_bound():
    x = np.concatenate([np.linspace(-9, 9, 1 << 16), [-6e4, -300, 300, 6e4] * 16]).astype("float32")
    problem = Gemm(1, len(x), 16, epilogue=Epilogue("float16", steps=("gelu",)))
    operands = problem.sample(np.random.default_rng(0))
    operands |= {"scale": 0 * x, "bias": x, "scalars": np.array([1, 0, 0], "float32")}
    exact = gelu(x.astype("float64"))
    error = np.abs(run(case("cutlass", problem), operands)["out"].ravel() - exact)
    fp16_rounding = np.abs(exact) * 2.0**-11
    assert (error <= 1e-4 + fp16_rounding).all()


@pytest.mark.parametrize("out", ["int8", "uint8"])
@pytest.mark.parametrize("gain", [1e-4, 37.3, 9000])
def test_gelu_into_bytes_keeps_its_documented_bound(out, gain):
    far = [-3e30, -1e6, -6e4, -300, 300, 6e4, 1e6, 3e30] * 16
    x = np.concatenate([np.linspace(-9, 9, 1 << 16), far]).astype("float32")
    epilogue = Epilogue(out, steps=("gelu", "gain"), out_zero=True)
    problem, limits = Gemm(1, len(x), 16, epilogue=epilogue), np.iinfo(out)
    operands, zero = problem.sample(np.random.default_rng(0)), limits.min + 91
    operands |= {"scale": 0 * x, "bias": x, "gain": np.full_like(x, gain)}
    operands["scalars"] = np.array([1, 0, 1, 0, zero], "float32")
    exact = np.clip(gelu(x.astype("float64")) * gain + zero, limits.min, limits.max)
    error = np.abs(run(case("cutlass", problem), operands)["out"].ravel() - exact)
    assert error.max() <= 0.5 + 1e-4 * gain + 1e-3


@pytest.mark.parametrize("values", [[0] * 9, [-3] * 9, np.arange(-101, 410) / 2])
def test_dynamic_quantization_of_flat_tensors_and_ties(values):
    x = np.array(values, "float32")
    problem, operands = DynamicQuantize(len(x), "float32"), {"x": x, "range": range_of(x)}
    got = run(case(None, problem, 75), operands)
    assert disagreement(problem, got, problem.evaluate(operands)) is None
