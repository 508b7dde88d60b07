"""Compiled files under TVM 0.19."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relay

import tvm_int8cuda
from python_tests.onnx_builder import encoder
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.runtime.benchmark import latency, profile
from tvm_int8cuda.runtime.driver_graph import DriverGraph
from tvm_int8cuda.runtime.relay_graph import RelayGraph

ONNX, FEEDS = encoder()


def test_calls_read_and_write_the_callers_memory_through_reshapes_and_repeats(tmp_path):
    x, unused, weights = relay.var("input0", shape=(2, 3)), relay.var("input1", shape=(1,)), [1, 2]
    flat, table = relay.reshape(x, (3, 2)), relay.const(weights, "float32")
    total = relay.reshape(relay.sum(relay.nn.softmax(flat * table) * table, 1), (1, 3))
    main = relay.Function([x, unused], relay.Tuple([total, flat, total, table]))
    relay.build(tvm.IRModule.from_expr(main), "llvm").export_library(tmp_path / "m.so")
    graph = RelayGraph(tvm.runtime.load_module(str(tmp_path / "m.so")), 2, tvm.cpu())
    for seed in range(2):
        given = np.random.default_rng(seed).standard_normal((2, 3), "float32")
        arrays = [tvm.nd.array(given), *(tvm.nd.empty((size,)) for size in (1, 3, 6, 3, 2))]
        copies = graph.point_at([each.handle.contents.data for each in arrays])
        for call in graph.calls:
            call()
        for copy in copies:
            ctypes.memmove(*copy)
        shares = np.exp(given.reshape(3, 2) * weights)
        want = shares @ weights / shares.sum(1)
        for got, expected in zip(arrays[2:], (want, given.ravel(), want, weights), strict=True):
            np.testing.assert_allclose(got.numpy(), expected, rtol=1e-5)


@pytest.fixture(scope="module")
def model():
    return tvm_int8cuda.compile(ONNX, "batch=2,seq=9")


def only(outputs):
    (value,) = outputs.values()
    return value


def feeds_of(seed):
    return FEEDS | {"input_ids": np.random.default_rng(seed).integers(0, 50, (2, 9))}


@pytest.mark.gpu
def test_most_launches_are_one_cuda_graph_which_sees_new_inputs(model):
    for feeds in map(feeds_of, range(3)):
        assert cosine(only(model(feeds)), ReferenceEvaluator(ONNX).run(None, feeds)[0]) > 0.999
    steps = model._start()._steps
    assert any(isinstance(step, DriverGraph) for step in steps)
    assert len(steps) < len(model.inspect()["kernels"]) / 2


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
    assert sum(row["count"] for row in rows if row["op"] == "gemm") == 8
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
