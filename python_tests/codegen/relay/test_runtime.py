"""Compiled files under TVM 0.19."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relay

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relay import compiler
from tvm_int8cuda.driver.compile import compile_plan
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.problems import Spec
from tvm_int8cuda.runtime.benchmark import latency, profile
from tvm_int8cuda.runtime.signature import Signature
from tvm_int8cuda.support.gpu import choose_gpu

ONNX, FEEDS = encoder()


@pytest.fixture(scope="module")
def with_tvms_operators():
    """Only TVM's functions, some with scratch memory, and outputs that must be copied."""
    x, unused = relay.var("input0", shape=(2, 3000)), relay.var("input1", shape=(1,))
    flat, table = relay.reshape(x, (3000, 2)), relay.const([1, 2], "float32")
    total = relay.reshape(relay.sum(relay.cumsum(flat * table, 0), 1), (1, 3000))
    main = relay.Function([x, unused], relay.Tuple([total, flat, total, table]))
    b = Builder()
    source = b.model(b.dense(b.fake_quantize(b.input(b.normal(2, 64)), 0.05), 64, 64))
    plan = make_plan(source, choose_gpu(None, or_default=True), Options())
    inputs = {"x": Spec((2, 3000), "float32"), "unused": Spec((1,), "float32")}
    shapes = {"total": (1, 3000), "flat": (3000, 2), "again": (1, 3000), "table": (2,)}
    outputs = {name: Spec(shape, "float32") for name, shape in shapes.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "to_module", lambda *_: tvm.IRModule.from_expr(main))
        return compile_plan(replace(plan, signature=Signature(inputs, outputs)))


def test_tvms_operators_compile_for_our_executor(with_tvms_operators):
    assert {kernel["backend"] for kernel in with_tvms_operators.inspect()["kernels"]} == {"tvm"}


@pytest.mark.gpu
def test_tvms_operators_run_from_many_threads_through_reshapes_and_repeats(with_tvms_operators):
    def check(seed):
        x = np.random.default_rng(seed).integers(-9, 9, (2, 3000)).astype("float32")
        total = (x.reshape(3000, 2) * [1, 2]).cumsum(0).sum(1)[None]
        got = with_tvms_operators(x=x, unused=[0.0]).values()
        for each, want in zip(got, (total, x.reshape(3000, 2), total, [1, 2]), strict=True):
            np.testing.assert_array_equal(each, want)

    for _ in range(2):  # the first threads end, and the graphs that they made stay
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, range(20)))


@pytest.fixture(scope="module")
def model():
    return tvm_int8cuda.compile(ONNX, "batch=2,seq=9")


def only(outputs):
    (value,) = outputs.values()
    return value


def feeds_of(seed):
    return FEEDS | {"input_ids": np.random.default_rng(seed).integers(0, 50, (2, 9))}


@pytest.mark.gpu
def test_the_cuda_graph_sees_new_inputs(model):
    for feeds in map(feeds_of, range(3)):
        assert cosine(only(model(feeds)), ReferenceEvaluator(ONNX).run(None, feeds)[0]) > 0.999


@pytest.mark.gpu
def test_threads_get_their_own_answers(model):
    feeds = list(map(feeds_of, range(16)))
    for given, got in zip(feeds, list(ThreadPoolExecutor(4).map(model, feeds)), strict=True):
        np.testing.assert_array_equal(only(got), only(model(given)))


@pytest.mark.gpu
def test_tvms_tensors_stay_on_the_gpu_and_a_bad_index_in_one_is_an_error(model):
    def on_gpu(feeds):
        return {name: tvm.nd.array(x, tvm.cuda()) for name, x in feeds.items()}

    with pytest.raises(tvm_int8cuda.Int8CudaError, match="50"):
        model(on_gpu(FEEDS | {"input_ids": np.full((2, 9), 50)}))
    got = only(model(on_gpu(FEEDS)))
    assert got.device == tvm.cuda()
    np.testing.assert_array_equal(got.numpy(), only(model(FEEDS)))


@pytest.mark.gpu
def test_a_profile_times_each_kernel(model):
    rows = profile(model, FEEDS)
    products = "gemm", "gemm_norm", "projected_attention"
    assert sum(row["count"] for row in rows if row["op"] in products) == 8
    assert all(0 < row["microseconds"] < 1e4 for row in rows)
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert latency(model, FEEDS, 0.01) > 0


@pytest.mark.gpu
def test_cupys_tensors_are_used_in_place_on_its_stream_and_in_its_graphs(model):
    cupy = pytest.importorskip("cupy")
    want = [only(model(feeds_of(seed))) for seed in range(2)]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        given = {name: cupy.asarray(x) for name, x in feeds_of(0).items()}
        np.testing.assert_array_equal(only(model(given)).get(), want[0])
        stream.begin_capture()
        captured = only(model(given))
        graph = stream.end_capture()
        given["input_ids"].set(feeds_of(1)["input_ids"])
        graph.launch(stream)
        np.testing.assert_array_equal(captured.get(), want[1])
