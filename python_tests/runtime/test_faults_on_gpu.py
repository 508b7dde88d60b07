"""A bad index or an overflow gives its own call no finite result, and harms no other call."""

import gc
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tvm
from tvm.runtime.vm import VirtualMachine

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from python_tests.passes.test_half_range import feed_forward
from python_tests.runtime.test_model_on_gpu import LIMITS, only, tokens
from python_tests.runtime.test_service_on_gpu import loaded_files
from tvm_int8cuda import InferenceSession, Int8CudaError

pytestmark = pytest.mark.gpu
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "m.so"
    tvm_int8cuda.compile(encoder()[0], max_shapes=LIMITS).save(path)
    return path


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def good_and_bad(torch):
    good = {name: torch.from_numpy(array).cuda() for name, array in tokens(2, 9).items()}
    return good, good | {"input_ids": good["input_ids"] + 1000}


def side_by_side(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: [call() for _ in range(200)], calls))


def soon(condition):
    return any(condition() or time.sleep(0.01) for _ in range(1000))


def dense():
    b = Builder()
    return b.model(b.dense(b.fake_quantize(b.input(b.normal(2, 64), "x", ["rows"]), 0.05), 64, 64))


def test_a_call_that_does_not_wait_gives_nan_and_logs_why(path, torch, caplog):
    model, (good, bad) = tvm_int8cuda.load(path), good_and_bad(torch)
    want = only(model(good))
    assert only(model(bad)).isnan().all()
    assert soon(lambda: "holds the index 10" in caplog.text)
    side_by_side(
        lambda: same(only(model(good)).cpu(), want.cpu()),
        lambda: same(only(model(bad)).cpu(), np.nan),
        lambda: same(only(model(tokens(2, 9))), want.cpu()),
    )


def test_a_call_that_waits_does_not_raise_the_fault_of_one_before_it(path, torch):
    model, (good, bad) = tvm_int8cuda.load(path, workspaces=1), good_and_bad(torch)
    want = only(model(good)).cpu()
    torch.cuda._sleep(100_000_000)
    spoiled = only(model(bad))
    same(only(model(tokens(2, 9))), want)
    assert spoiled.isnan().all()


def test_a_run_with_bindings_raises_its_own_fault(path, torch):
    session = InferenceSession(path)

    def run(inputs):
        binding = session.io_binding()
        for name, tensor in inputs.items():
            binding.bind_input(name, "cuda", 0, np.int64, (2, 9), tensor.data_ptr())
        binding.bind_output(session.get_outputs()[0].name, "cuda")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    good, bad = good_and_bad(torch)
    want = run(good)

    def run_bad():
        with pytest.raises(Int8CudaError, match="index 10"):
            run(bad)

    side_by_side(lambda: same(run(good), want), run_bad)


def test_tvms_vm_gives_nan_too(path, capfd):
    main = VirtualMachine(tvm.runtime.load_module(path), tvm.cuda())["main"]

    def run(inputs):
        return main(*(tvm.runtime.tensor(x, tvm.cuda()) for x in inputs.values())).numpy()

    want = run(tokens(2, 9))
    assert np.isfinite(want).all()
    for _ in range(2):
        same(run(tokens(2, 9) | {"input_ids": np.full((2, 9), 50)}), np.nan)
        same(run(tokens(2, 9)), want)
        assert "index 50" in capfd.readouterr().err


def test_an_overflow_spoils_only_its_own_call(torch):
    source, feeds = feed_forward()
    model, x = tvm_int8cuda.compile(source), torch.from_numpy(feeds["input0"]).cuda()
    loud, want = x.clone(), only(model(feeds))
    loud[5, 7] = 1e6
    torch.cuda.synchronize()

    def on_own_stream(tensor, expected):
        stream = torch.cuda.Stream()

        def call():
            with torch.cuda.stream(stream):
                same(only(model(input0=tensor)).cpu(), expected)

        return call

    side_by_side(on_own_stream(x, want), on_own_stream(loud, np.nan))


@pytest.mark.parametrize("lookup", ["GatherElements", "GatherND", "Gather in float64"])
def test_integer_outputs_wait_and_in_a_graph_get_their_lowest_value(lookup, torch):
    b = Builder()
    y = b.dense(b.fake_quantize(b.input(b.normal(5, 64), "x"), 0.05), 64, 64)
    ids = np.ones((3, 2), "int64")
    picked = {
        "GatherElements": lambda index: b.GatherElements(y, index, axis=1),
        "GatherND": lambda index: b.GatherND(y, index),
        "Gather in float64": lambda index: b.Gather(b.Cast(y, to=onnx.TensorProto.DOUBLE), index),
    }[lookup](b.Add(b.input(ids, "ids"), np.int64(1)))
    model = tvm_int8cuda.compile(b.model(picked, b.ArgMax(y, axis=1)))
    given = {name: torch.from_numpy(array).cuda() for name, array in b.feeds.items()}
    want, graph = [x.cpu() for x in model(given).values()], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        floats, integers = model(given).values()
    given["ids"][1, 1] = 69
    with pytest.raises(Int8CudaError, match="index 70"):
        model(given)
    graph.replay()
    same(floats.cpu(), np.nan)
    same(integers.cpu(), np.iinfo("int64").min)
    given["ids"][1, 1] = 1
    graph.replay()
    same(floats.cpu(), want[0])
    same(integers.cpu(), want[1])


def test_a_captured_model_stays_loaded_for_as_long_as_the_graph_lives(torch):
    session, x = InferenceSession(dense()), torch.randn(8, 64, device="cuda")
    want, graph = session.run(None, {"x": x})[0].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (y,) = session.run(None, {"x": x})
    session.run(None, {"x": torch.randn(64, 64, device="cuda")})
    gc.collect()
    time.sleep(0.2)
    graph.replay()
    assert torch.equal(y, want)
    loaded = loaded_files()
    del graph
    assert soon(lambda: loaded_files() < loaded)


def test_a_loaded_file_may_be_written_over(path, tmp_path):
    served = shutil.copyfile(path, tmp_path / "served.so")
    early, late = tvm_int8cuda.load(served), tvm_int8cuda.load(served)
    want = only(early(tokens(2, 9)))
    served.write_bytes(b"half of a copy")
    same([only(model(tokens(2, 9))) for model in (early, late)], [want, want])


def test_workers_can_be_forked_after_a_session_is_made(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    program = """if True:
        import os, numpy, tvm_int8cuda
        session = tvm_int8cuda.InferenceSession("m.onnx", max_shapes="rows=32")
        assert session._runs._held
        if os.fork():
            exit(os.waitstatus_to_exitcode(os.wait()[1]))
        assert session.run(None, {"x": numpy.ones((2, 64), "float32")})[0].shape == (2, 64)
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
