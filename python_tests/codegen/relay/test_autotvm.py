"""AutoTVM on fused problems."""

import collections
import dataclasses
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import autotvm, relay

import tvm_int8cuda
from python_tests.codegen.relay.cases import (
    ARCH,
    as_best,
    choices_in,
    embedded,
    exported,
    qnn_chain,
    reference_of,
    run,
)
from python_tests.kernel_cases import CASES
from python_tests.onnx_builder import encoder
from tvm_int8cuda.backends.attention.attention import FusedAttention
from tvm_int8cuda.backends.registry import BACKENDS
from tvm_int8cuda.codegen.relay import knobs, tasks
from tvm_int8cuda.problems import Program, serial
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu

TARGET = tvm_int8cuda.target(ARCH)


def partitioned(module):
    return tvm_int8cuda.partition_for_int8cuda(module, TARGET)


def extracted(module, **options):
    return autotvm.task.extract_from_program(module, {}, TARGET, **options)


@pytest.fixture(scope="module")
def bert():
    return partitioned(tvm_int8cuda.relay_from_onnx(encoder()[0], "batch=2,seq=9"))


def test_each_distinct_problem_is_a_task_with_numbers_for_knobs(bert):
    found = extracted(bert)
    problems = [serial.loads(task.args[0]) for task in found]
    tunable = {c.problem for c in choices_in(bert) if not isinstance(c.problem, Program)}
    timed = (replace(p, opens_board=True) if p.op == "gemm_norm" else p for p in tunable)
    assert collections.Counter(problems) == dict.fromkeys(timed, 1)
    assert {"dense", "projected", "norm"} <= {task.name.split("_")[0] for task in found}
    for task in found:
        space = task.config_space
        features = {tuple(space.get(i).get_flatten_feature()) for i in range(len(space))}
        assert len(features) == len(space)
    products = extracted(bert, ops=[relay.op.get("nn.dense")])
    assert {task.name for task in products} == {"dense_cutlass.int8cuda"}


def test_products_with_a_norm_inside_are_timed_in_the_form_that_clears_their_statistics():
    target = tvm_int8cuda.target("sm_90")
    module = tvm_int8cuda.relay_from_onnx(encoder(2, 768, 12)[0], "batch=8,seq=128")
    module = tvm_int8cuda.partition_for_int8cuda(module, target)
    found = autotvm.task.extract_from_program(module, {}, target)
    normed = [c.problem for c in choices_in(module) if c.problem.op == "gemm_norm"]
    timed = [serial.loads(t.args[0]) for t in found if "gemm_norm" in t.name]
    assert {each.gemm for each in timed} == {each.gemm for each in normed}
    assert {each.opens_board for each in normed} == {False, True}
    assert {each.opens_board for each in timed} == {True}


ONE_OF_EACH_KIND = {type(c.problem): c.problem for c in CASES if c.backend in (None, "cutlass")}


@pytest.mark.parametrize("problem", ONE_OF_EACH_KIND.values(), ids=lambda x: type(x).__name__)
def test_every_config_of_every_kind_of_problem_survives_a_log(problem):
    choice, target = Strategy(Gpu(90)).choose(problem), tvm_int8cuda.target("sm_90")
    name, *arguments = tasks.workload(choice)
    task = autotvm.task.create(name, arguments, target)
    for i, candidate in enumerate(tasks.candidates(problem, choice.backend.name, choice.gpu)):
        with as_best(task, task.config_space.get(i)):
            assert tasks.tuned(choice).variants == candidate.variants
    with target:
        assert tvm.lower(*task.instantiate(task.config_space.get(0)))


class Unbuilt(autotvm.measure.measure.Builder):
    def build(self, inputs):
        return inputs


class Modelled(autotvm.measure.measure.Runner):
    """As if wider tiles were faster."""

    def get_build_kwargs(self):
        return {}

    def run(self, inputs, built):
        return [autotvm.MeasureResult((1 / x.config["tile_n"].val,), 0, 0, 0) for x in inputs]


def test_xgbtuner_learns_from_the_knobs(bert):
    task = max(extracted(bert), key=lambda task: len(task.config_space))
    space = task.config_space
    tuner = autotvm.tuner.XGBTuner(task, plan_size=16, num_threads=1)
    tuner.tune(24, autotvm.measure_option(Unbuilt(n_parallel=8), Modelled()))
    unseen = [i for i in range(len(space)) if i not in tuner.visited]
    widths = [space.get(i)["tile_n"].val for i in unseen]
    assert np.corrcoef(tuner.cost_model.predict(unseen), widths)[0, 1] > 0.5


def test_a_log_changes_the_kernel_whenever_the_module_is_partitioned(tmp_path):
    module = qnn_chain("dense", weight_zero=128).module
    early = partitioned(module)
    (task,) = extracted(early)
    assert [each.workload for each in extracted(module)] == [task.workload]
    usual = embedded(exported(early, TARGET, tmp_path))
    with as_best(task, task.config_space.get(1)):
        late = partitioned(module)
        tuned = [embedded(exported(each, TARGET, tmp_path)) for each in (early, late, module)]
    assert usual != tuned[0] == tuned[1] == tuned[2]
    assert embedded(exported(late, TARGET, tmp_path)) == usual


def test_a_config_that_is_not_valid_is_ignored_with_a_warning():
    (choice,) = choices_in(module := partitioned(qnn_chain("dense", weight_zero=128).module))
    (task,) = extracted(module)
    config = task.config_space.get(0).to_json_dict()
    config["entity"] = [
        (name, kind, 7 if "tile" in name else x) for name, kind, x in config["entity"]
    ]
    applied = as_best(task, autotvm.ConfigEntity.from_json_dict(config))
    with applied, pytest.warns(UserWarning, match="is ignored"):
        assert tasks.tuned(choice) == choice


RELEASED = Path(__file__).parents[2] / "released/autotvm_log.jsonl"


@pytest.mark.parametrize(
    "given", [x for x, _ in autotvm.record.load_from_file(RELEASED)], ids=lambda x: x.task.name
)
def test_a_released_log_keeps_its_configs(given):
    with given.target, warnings.catch_warnings():
        warnings.filterwarnings("error", "int8cuda")
        lowered = tvm.lower(*given.task.instantiate(given.config))
    if "config" in given.config:
        backend = BACKENDS[given.task.name.removesuffix(".int8cuda").split("_")[-1]]
        config = knobs.config_of(given.config, backend.config_kinds)
        assert str(config) == given.config["config"].val
        text = str(lowered).replace("\\", "")
        for name, value in dataclasses.asdict(config).items():
            assert f'"{name}": {str(value).lower()}' in text


def test_the_numeric_knobs_of_a_released_log_keep_their_config():
    written = {
        "is_attention": 0,
        "keys": 128,
        "key_warps": 0,
        "row_warps": 0,
        "occupancy": 1,
        "one_chunk": 0,
        "is_attention_halves": 1,
        "warpgroups": 3,
    }
    entity = [(name, "ot", value) for name, value in written.items()]
    point = autotvm.ConfigEntity.from_json_dict({"index": 0, "code_hash": None, "entity": entity})
    config = knobs.config_of(point, FusedAttention.config_kinds)
    assert str(config) == "attention_halves keys=128 warpgroups=3 occupancy=1 one_chunk=False"


@pytest.mark.gpu
def test_the_stock_builder_and_runner_measure_products_attention_and_norms(bert):
    option = autotvm.measure_option(
        autotvm.LocalBuilder(timeout=120), autotvm.LocalRunner(timeout=60)
    )
    for task in {task.name: task for task in extracted(bert)}.values():
        tuner = autotvm.tuner.GridSearchTuner(task)
        tuner.tune(1, option)
        assert tuner.best_flops > 0, task.name


@pytest.mark.gpu
@pytest.mark.parametrize("index", [1, -1])
def test_a_tuned_kernel_is_right(index, tmp_path):
    case = qnn_chain("dense", weight_zero=128)
    (task,) = extracted(case.module)
    with as_best(task, task.config_space.get(index % len(task.config_space))):
        (got,) = run(exported(case.module, TARGET, tmp_path), x=case.x)
    assert np.abs(got.astype(int) - reference_of(case.module, case.x)).max() <= 1
