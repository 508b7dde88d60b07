"""RMSNorm and LayerNorm in each spelling, and pre-norm residual streams."""

import numpy as np
import pytest
from onnx import TensorProto

from python_tests.onnx_builder import Builder
from python_tests.similarity import similarity
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.support.gpu import Gpu

EPSILON = 1e-6


def gain(b, width=64):
    return 1 + b.normal(width, size=0.1)


def power(b, x):
    return b.Add(b.ReduceMean(b.Pow(x, 2.0), [-1]), EPSILON)


def skipping(b, x):
    skip = b.input(b.normal(2, 5, 64))
    return b.SkipSimplifiedLayerNormalization(
        x, skip, gain(b), b.normal(64), epsilon=EPSILON, domain="com.microsoft"
    )


def summed(b, x, count=64.0):
    return b.Div(x, b.Sqrt(b.Add(b.Div(b.ReduceSum(b.Mul(x, x), [-1]), count), EPSILON)))


def centred(b, x):
    x = b.Sub(x, b.ReduceMean(x, [-1]))
    return b.Mul(b.Mul(x, b.Pow(power(b, x), -0.5)), gain(b))


SPELLINGS = {
    "onnx": lambda b, x: b.RMSNormalization(x, gain(b), epsilon=EPSILON),
    "simplified": lambda b, x: b.SimplifiedLayerNormalization(x, gain(b), epsilon=EPSILON),
    "skipping": skipping,
    "torch": lambda b, x: b.Mul(gain(b), b.Mul(x, b.Div(1.0, b.Sqrt(power(b, x))))),
    "dynamo": lambda b, x: b.Mul(b.Mul(x, b.Reciprocal(b.Sqrt(power(b, x)))), gain(b)),
    "power": lambda b, x: b.Add(b.Mul(b.Pow(power(b, x), -0.5), x), b.normal(64)),
    "summed": summed,
    "centred": centred,
}


def checked(b, output, **options):
    model = b.model(output)
    plan = make_plan(model, Gpu(90), Options(**options))
    (got,), (want,) = (
        plan.run_reference(b.feeds).values(),
        run_onnxruntime(model, b.feeds, set()).values(),
    )
    assert similarity(got, want) > 0.9995
    assert np.linalg.norm(got) == pytest.approx(np.linalg.norm(want), rel=0.01)
    return [kernel.attrs["problem"] for kernel in plan.graph.find("kernel")]


def before_a_product(spell, width=64):
    b = Builder(opset=23)
    x = spell(b, b.input(1 + 3 * b.normal(2, 5, width)))
    return checked(b, b.dense(b.fake_quantize(x, 0.03), width, 16))


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_kernel_that_quantizes(name):
    norm, _ = before_a_product(SPELLINGS[name])
    assert (norm.centres, list(norm.outputs)) == (name == "centred", ["quantized"])


def test_a_sum_over_another_count_is_no_norm():
    assert "norm" not in [p.op for p in before_a_product(lambda b, x: summed(b, x, 32.0))]


def test_a_row_too_wide_for_the_kernel_is_still_right():
    problems = before_a_product(lambda b, x: b.RMSNormalization(x, gain(b, 4100)), 4100)
    assert "norm" not in [problem.op for problem in problems]


def dense(b, x, recipe):
    if recipe == "static":
        return b.dense(b.fake_quantize(x, 0.03), 64, 64)
    scales = np.full(64, 1 / 600, "float32")
    if recipe == "dynamic":
        values, scale, *zero = b.DynamicQuantizeLinear(x, outputs=3)
    else:
        scale, zero = b.Div(b.ReduceMax(b.Abs(x), [-1]), 127.0), []
        values = b.QuantizeLinear(b.Div(x, scale), 1.0, np.int8(0))
    sums = b.Cast(b.MatMulInteger(values, b.bytes((64, 64), "int8"), *zero), to=TensorProto.FLOAT)
    return b.Mul(b.Mul(sums, scale), scales)


@pytest.mark.parametrize("sizes", [{"shapes": "batch=2,seq=9"}, {"max_shapes": "batch=3,seq=40"}])
@pytest.mark.parametrize("recipe", ["static", "dynamic", "token"])
def test_a_residual_stream_starts_in_the_first_norm_and_goes_on_in_products(recipe, sizes):
    b = Builder(opset=23)
    ids = b.input(b.rng.integers(0, 50, (2, 9)), "ids", ("batch", "seq"))
    x = b.Mul(b.Gather(b.normal(50, 64, size=0.125), ids), 8.0)
    for _ in range(2):
        x = b.Add(x, dense(b, b.RMSNormalization(x, gain(b)), recipe))
    problems = checked(b, b.RMSNormalization(x, gain(b)), **sizes)
    assert {problem.op for problem in problems} <= {"norm", "gemm", "gemm_norm", "quantize"}
    norms = [getattr(problem, "norm", problem) for problem in problems if "norm" in problem.op]
    joined = "float16" if recipe == "static" else None  # the product's kernel stores the stream
    assert [norm.sum_dtype for norm in norms] == ["float16", joined, None]
    assert norms[0].terms[0].table_rows == 50
    assert len(problems) == {"static": 4, "dynamic": 7, "token": 5}[recipe]
