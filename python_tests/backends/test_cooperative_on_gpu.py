"""Blocks that wait for one another, in a model's graphs and beside other threads' launches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.support.gpu import Gpu

pytestmark = pytest.mark.gpu
WIDTH, LIMITS = 768, "rows=4200"


def test_norms_inside_gemms_follow_changing_shapes_on_many_threads():
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(2, WIDTH), "x", ("rows",)), 0.03)
    for _ in range(3):
        total = b.Add(b.dense(x, WIDTH, WIDTH), x)
        x = b.fake_quantize(b.LayerNormalization(total, 1 + b.normal(WIDTH, size=0.1)), 0.03)
    source = b.model(x)
    plan = make_plan(source, Gpu(90), Options(max_shapes=LIMITS))
    assert any(
        choice.problem.op == "gemm_norm" and not variant.config.row_cluster
        for choice in plan.choices
        for variant in choice.variants
    )
    model = tvm_int8cuda.compile(source, max_shapes=LIMITS)
    rows = b.normal(4200, WIDTH)
    (want,) = plan.run_reference({"x": rows}).values()

    def agrees(count):
        (got,) = model({"x": rows[-count:]}).values()
        return cosine(got, want[-count:]) > 0.999

    counts = [1, 128, 4096, 4200, *np.random.default_rng(0).integers(1, 4200, 150).tolist()]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, counts))
