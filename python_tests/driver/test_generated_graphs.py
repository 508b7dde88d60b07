"""Generated graphs against onnx.reference."""

import numpy as np
import pytest
import tvm

import tvm_int8cuda
from python_tests.graph_generator import generate
from python_tests.llvm_runner import run_on_llvm
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.support.gpu import Gpu


def plan_of(seed):
    case = generate(seed)
    return case, make_plan(case.model, Gpu(90), Options(**case.options(seed)))


@pytest.mark.parametrize("seed", range(400))
def test_on_the_reference(seed):
    case, plan = plan_of(seed)
    case.check(plan.run_reference(case.feeds))


@pytest.mark.usefixtures("leftovers_on_tvm")
def test_they_reach_every_kernel_and_also_stay_out_of_them():
    plans = [plan_of(seed)[1] for seed in range(200)]
    assert {c.problem.op for plan in plans for c in plan.choices} == {
        *("gemm", "conv2d", "attention", "norm", "quantize", "range", "max_pool"),
        *("grouped_conv2d", "depthwise_conv2d", "quantize_pixels"),
    }
    described = " ".join(str(c.problem) for plan in plans for c in plan.choices)
    for form in ("> bias >", "> table >", "zero_points", "rounded rounded", "masked rounded"):
        assert form in described
    left = {node.op for plan in plans for node in plan.graph.nodes()}
    assert {"softmax", "erf"} <= left


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.usefixtures("leftovers_on_tvm")
def test_as_relax_on_llvm(seed):
    case, plan = plan_of(seed)
    outputs = run_on_llvm(to_module(plan.graph, plan.strategy), *case.feeds.values())
    case.check(dict(zip(plan.signature.outputs, outputs, strict=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1, 40, 47, 76, 91])
def test_on_the_gpu(seed):
    case = generate(seed)
    model = tvm_int8cuda.compile(case.model, **case.options(seed))
    for _ in range(3):  # without a CUDA graph, capturing it, and replaying it
        case.check(model(case.feeds))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [15, 51, 69])
def test_a_later_call_leaves_outputs_behind_a_view_alone(seed):
    case = generate(seed)
    model = tvm_int8cuda.compile(case.model, **case.options(seed))
    zeros = {name: np.zeros_like(array) for name, array in case.feeds.items()}
    *kept, _ = (
        model({name: tvm.runtime.tensor(array, tvm.cuda()) for name, array in feeds.items()})
        for feeds in (case.feeds, case.feeds, case.feeds, zeros)
    )
    for outputs in kept:
        case.check({name: tensor.numpy() for name, tensor in outputs.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cublas", "cudnn", "tensorcore", "dp4a"])
def test_on_the_gpu_with_each_other_backend(backend):
    def reaches(seed):
        case = generate(seed)
        plan = make_plan(case.model, Gpu(90), Options(**case.options(seed), backends=backend))
        return any(choice.backend.name == backend for choice in plan.choices)

    seed = next(filter(reaches, range(400)))
    case = generate(seed)
    model = tvm_int8cuda.compile(case.model, **case.options(seed), backends=backend)
    for _ in range(3):
        case.check(model(case.feeds))
