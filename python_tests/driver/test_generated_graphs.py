"""A seeded part of what generator/long_run.py runs, and graphs that have gone wrong before."""

import numpy as np
import pytest
import tvm

import tvm_int8cuda
from python_tests.generator import LAYERS, NETWORKS, draw
from python_tests.generator.case import (
    FIXED_FP32,
    FREE_FP16,
    FREE_FP32,
    MODES,
    SMALL,
    TWO,
    USUAL,
    Case,
    Mode,
)
from python_tests.generator.known import KNOWN, OUTPUTS_BEHIND_A_VIEW, a_length_made_of_quotients
from python_tests.generator.lookalikes import LOOKALIKES
from python_tests.generator.together import faults, side_by_side
from python_tests.kernel_cases import PROBLEM_KINDS
from python_tests.llvm_runner import run_on_llvm
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.support.gpu import Gpu

# Single layers run in fp32, where they are compared element by element.
LAYER_MODES = FIXED_FP32, FREE_FP32, Mode("fp32", (SMALL,)), FREE_FP32, Mode("fp32", (TWO,))
LAYER_CASES = [draw(seed, LAYERS, LAYER_MODES) for seed in range(400)]
NETWORK_CASES = [draw(seed, NETWORKS) for seed in range(220)]
LOOKALIKE_MODES = FIXED_FP32, *(Mode("fp16", sizes) for sizes in ((USUAL,), (TWO, USUAL)))
LOOKALIKE_CASES = [draw(seed, LOOKALIKES, LOOKALIKE_MODES) for seed in range(120)]
HOPPER = Gpu(90)
PASCAL = Gpu(61)  # it gets no generated kernels, so TVM computes all that no pattern matches


def known_cases(mode):
    return [Case(MODES.index(mode) + i * len(MODES), kind, mode) for i, kind in enumerate(KNOWN)]


def networks_in(mode, count):
    return [case for case in NETWORK_CASES if case.mode is mode][:count]


def name_of(case):
    return f"{case.kind.__name__}-{case.seed}"


def plan_of(case, gpu=HOPPER):
    return make_plan(case.model, gpu, Options(**case.options))


@pytest.mark.parametrize(
    "case",
    [
        *LAYER_CASES,
        *NETWORK_CASES,
        *LOOKALIKE_CASES,
        *known_cases(FREE_FP32),
        *known_cases(FREE_FP16),
    ],
    ids=name_of,
)
def test_on_the_reference(case):
    model, options = side_by_side([case])
    assert not faults([case], make_plan(model, HOPPER, Options(**options)).run_reference)


@pytest.mark.parametrize("case", [*LAYER_CASES[:9], *NETWORK_CASES[:11]], ids=name_of)
def test_wrong_outputs_are_noticed(case):
    def run(feeds):
        own = {name.split("/", 1)[1]: array for name, array in feeds.items()}
        return {
            f"{case.seed}/{name}": ~array if array.dtype == bool else array + 3
            for name, array in case.expected(own).items()
        }

    assert faults([case], run)


def test_the_seeds_take_every_near_miss():
    drawings = [case.drawing for case in (*LAYER_CASES, *NETWORK_CASES, *LOOKALIKE_CASES)]
    offered = {name for b in drawings for name in b.near_misses}
    assert offered
    assert {name for b in drawings for name, taken in b.near_misses.items() if taken} == offered


@pytest.mark.parametrize(
    ("miss", "fused"),
    [("softmax over the queries", "attention"), ("the half in GELU", "gelu")],
)
def test_a_near_miss_is_not_taken_for_its_pattern(miss, fused):
    def is_fused(case):
        return any(fused in f"{c.problem.op} {c.problem}" for c in plan_of(case).choices)

    offered = [case for case in LAYER_CASES if miss in case.drawing.near_misses]
    assert any(is_fused(case) for case in offered if not case.drawing.near_misses[miss])
    assert not any(is_fused(case) for case in offered if case.drawing.near_misses[miss])


@pytest.mark.parametrize(
    ("pattern", "fused"),
    [
        ("PRelu", "prelu"),
        ("swish", "swish"),
        ("GELU", "gelu_tanh"),
        ("a scale for each token", "row_scales"),
        ("a band", "causal"),
        ("a fill of -10000", "attention"),
        ("a table of distances", "relative"),
        ("a rotation", "rotary"),
        ("pooling", "ragged"),
    ],
)
def test_what_a_lookalike_imitates_is_fused(pattern, fused):
    cases = (draw(seed, LOOKALIKES, [FREE_FP16]) for seed in range(400))
    genuine = (case for case in cases if case.drawing.near_misses.get(pattern) is False)
    choices = (choice for case in genuine for choice in plan_of(case).choices)
    assert any(fused in f"{choice.problem.op} {choice.problem}" for choice in choices)


def test_the_long_run_draws_every_kind_in_every_mode():
    kinds = NETWORKS + LAYERS
    cases = map(draw, range(len(kinds) * len(MODES)))
    assert len({(case.kind, case.mode) for case in cases}) == len(set(kinds)) * len(MODES)


def test_single_layers_reach_the_int8_kernels_and_the_generated_ones():
    plans = list(map(plan_of, LAYER_CASES[:200]))
    # The cases in kernel_cases.py run these, but single layers need not.
    exempt = {"gemm_norm", "gemm_heads", "heads", "relative", "place_tokens", "move_rows"}
    exempt |= {"projected_attention", "recurrence"}
    exempt |= {"nonzero", "roi_align", "sample_grid", "scatter", "suppress", "top_k"}
    reached = {c.problem.op for plan in plans for c in plan.choices}
    assert {kind.op for kind in PROBLEM_KINDS} - reached <= exempt
    described = " ".join(str(c.problem) for plan in plans for c in plan.choices)
    for form in ("> bias >", "> table >", "zero_points", "rounded rounded", "masked rounded"):
        assert form in described


@pytest.mark.parametrize(
    ("case", "gpu"),
    [*((case, PASCAL) for case in LAYER_CASES[:18]), *((c, HOPPER) for c in LAYER_CASES[18:36])],
    ids=lambda value: name_of(value) if isinstance(value, Case) else value.name,
)
def test_as_relax_on_llvm(case, gpu):
    plan = plan_of(case, gpu)
    inputs = map(case.feeds.get, plan.signature.inputs)
    outputs = run_on_llvm(to_module(plan.graph, plan.strategy), *inputs)
    case.check(dict(zip(plan.signature.outputs, outputs, strict=True)))


def test_a_sample_compiles_for_the_smallest_gpu():
    quotients = Case(604, a_length_made_of_quotients, FREE_FP16)
    model, options = side_by_side([*networks_in(FREE_FP16, 3), quotients])
    report = tvm_int8cuda.compile(model, arch="sm_75", **options).inspect()
    assert report["arch"] == "sm_75"
    assert report["int8_ops_offloaded"] > 0
    assert not any("plain schedule" in note for note in report["notes"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cases", [known_cases(FREE_FP16), networks_in(FREE_FP32, 8)], ids=["known", "networks"]
)
def test_side_by_side_on_the_gpu(cases):
    model, options = side_by_side(cases)
    assert not faults(cases, tvm_int8cuda.compile(model, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("case", LAYER_CASES[:9], ids=name_of)
def test_on_the_gpu(case):
    model = tvm_int8cuda.compile(case.model, **case.options)
    for _ in range(3):  # without a CUDA graph, capturing it, and replaying it
        case.check(model(case.feeds))


@pytest.mark.gpu
@pytest.mark.parametrize("case", OUTPUTS_BEHIND_A_VIEW, ids=name_of)
def test_a_later_call_leaves_outputs_behind_a_view_alone(case):
    model = tvm_int8cuda.compile(case.model, **case.options)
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
    def reaches(case):
        plan = make_plan(case.model, HOPPER, Options(**case.options, backends=backend))
        return any(choice.backend.name == backend for choice in plan.choices)

    case = next(filter(reaches, LAYER_CASES))
    model = tvm_int8cuda.compile(case.model, **case.options, backends=backend)
    for _ in range(3):
        case.check(model(case.feeds))
