"""relay.build with our target, on a module that nobody has partitioned."""

import numpy as np
import pytest
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relay

import tvm_int8cuda
from python_tests.codegen.relay.cases import (
    ARCH,
    as_best,
    choices_in,
    dense,
    exported,
    kinds_in,
    qnn_chain,
    run,
    tasks_of,
)
from python_tests.onnx_builder import encoder
from tvm_int8cuda.codegen.relay.hook import PASS
from tvm_int8cuda.driver.verify import cosine

TARGET = tvm_int8cuda.target(ARCH)


def legalized(module, target=TARGET, **context):
    """After the first pass of relay.build."""
    with target, tvm.transform.PassContext(opt_level=3, **context):
        return relay.qnn.transform.Legalize()(relay.transform.InferType()(module))


def test_it_gets_the_kernels_of_partitioning():
    module = tvm_int8cuda.relay_from_onnx(encoder()[0], "batch=2,seq=9")
    wanted = choices_in(tvm_int8cuda.partition_for_int8cuda(module, TARGET))
    assert len(wanted) >= 11
    assert choices_in(legalized(module)) == wanted


def test_weights_may_come_as_params_and_outputs_may_be_many():
    c, weights = relay.const, np.ones((16, 32), "int8")
    x, w = relay.var("x", shape=(8, 32), dtype="int8"), relay.var("w", shape=(16, 32), dtype="int8")
    sums = relay.qnn.op.dense(x, w, c(0), c(0), c(0.5), c(0.5), units=16)
    out = relay.nn.relu(relay.qnn.op.dequantize(sums, c(0.25), c(0)))
    module = tvm.IRModule.from_expr(relay.Tuple([out, relay.reshape(out, (-1,)), x]))
    optimized, _ = relay.optimize(module, TARGET, params={"w": weights})
    assert [choice.problem.constant_b for choice in choices_in(optimized)] == [True]
    assert len(optimized["main"].ret_type.fields) == 3


def test_other_targets_bare_products_and_a_disabled_pass_are_left_alone():
    module = qnn_chain("dense", weight_zero=128).module
    assert kinds_in(legalized(module)) == {"gemm": 1}
    assert not kinds_in(legalized(module, tvm.target.Target(f"cuda -arch={ARCH}")))
    assert not kinds_in(legalized(module, disabled_pass=[PASS]))
    assert not kinds_in(legalized(dense().module))


def test_a_build_that_cannot_fuse_warns_once_with_the_line_to_add():
    module = tvm_int8cuda.relay_from_onnx(encoder()[0], "batch=2,seq=9")
    with pytest.warns(UserWarning, match=r"mod = tvm_int8cuda.partition_for_int8cuda\(") as warned:
        assert not kinds_in(legalized(module, tvm_int8cuda.target(ARCH, backends="tensorcore")))
    assert len(warned) == 1


def test_a_log_of_single_operators_still_chooses_the_backend():
    case = dense()
    body = case.module["main"].body
    module = tvm.IRModule.from_expr(relay.nn.relu(relay.cast(body, "float32")))
    task = tasks_of(case)["dense_cublas.int8cuda"]
    with as_best(task, task.config_space.get(1)):
        (choice,) = choices_in(legalized(module))
    assert (choice.backend.name, choice.variants[0].config.rank) == ("cublas", 1)


def test_a_free_dimension_is_refused_by_name():
    x = relay.var("tokens", shape=(relay.Any(), 32), dtype="int8")
    sums = relay.nn.dense(x, relay.const(np.ones((16, 32), "int8")), out_dtype="int32")
    module = tvm.IRModule.from_expr(relay.cast(sums, "float32"))
    with pytest.raises(tvm_int8cuda.Int8CudaError, match="axis 0 of input 'tokens' is free"):
        tvm_int8cuda.partition_for_int8cuda(module, TARGET)
    with pytest.warns(UserWarning, match="axis 0 of input 'tokens' is free"):
        legalized(module)


@pytest.mark.gpu
def test_its_graph_is_right_on_each_new_input(tmp_path):
    model, feeds = encoder()
    path = exported(tvm_int8cuda.relay_from_onnx(model, "batch=2,seq=9"), TARGET, tmp_path)
    for seed in range(2):
        feeds["input_ids"] = np.random.default_rng(seed).integers(0, 50, (2, 9))
        (got,) = run(path, runs=3, **feeds)
        assert cosine(got, ReferenceEvaluator(model).run(None, feeds)[0]) > 0.999
