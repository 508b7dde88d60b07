"""Calling a model as a service does: from threads and streams, at many shapes, for a long time."""

import ctypes
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.runtime.vm import VirtualMachine

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from python_tests.passes.test_half_range import feed_forward
from python_tests.runtime.test_model_on_gpu import LIMITS, only, tokens
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.runtime.tensors import pinned
from tvm_int8cuda.support.gpu import Gpu

pytestmark = pytest.mark.gpu
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("service") / "m.so"
    tvm_int8cuda.compile(encoder()[0], max_shapes=LIMITS).save(path)
    return path


@pytest.fixture
def model(path):
    return tvm_int8cuda.load(path)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def on_gpu(torch, inputs):
    return {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}


def in_the_vm(model, folder):
    model.save(folder / "vm.so")
    machine = VirtualMachine(tvm.runtime.load_module(folder / "vm.so"), tvm.cuda())
    return lambda inputs: machine["main"](
        *(tvm.runtime.tensor(inputs[name], tvm.cuda()) for name in model.inputs)
    ).numpy()


def test_shared_graphs_own_graphs_and_the_vm_agree(model, tmp_path):
    vm, rng = in_the_vm(model, tmp_path), np.random.default_rng(0)
    shapes = [(rng.integers(1, 5), rng.integers(1, 65)) for _ in range(100)]
    for seed, shape in enumerate(shapes + [s for s in shapes[:70] for _ in range(5)] + shapes):
        inputs = tokens(*shape, seed)
        same(only(model(inputs)), vm(inputs))


def test_calls_that_wait_in_a_stream_keep_their_own_shapes(model, torch):
    calls = [tokens(1 + i % 4, 5 + i, i) for i in range(50)]
    tensors = [on_gpu(torch, inputs) for inputs in calls]
    model(tensors[0])
    torch.cuda._sleep(200_000_000)
    for inputs, got in zip(calls, [only(model(each)) for each in tensors], strict=True):
        same(got.cpu().numpy(), only(model(inputs)))


def test_an_output_handed_to_another_stream_is_not_overwritten(model, torch):
    first, second = (on_gpu(torch, tokens(4, 64, seed)) for seed in (1, 2))
    want, out, side = only(model(first)).clone(), only(model(first)), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        late = out.clone()
    out.record_stream(side)
    del out
    for _ in range(4):
        model(second)
    torch.cuda.synchronize()
    assert torch.equal(late, want)


def test_the_callers_graph_and_ordinary_calls_leave_each_other_alone(model, torch):
    inputs, graph, side = on_gpu(torch, tokens(4, 64)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    model(inputs)
    with torch.cuda.graph(graph):
        replayed = only(model(inputs))
    inputs["input_ids"].copy_(on_gpu(torch, tokens(4, 64, 99))["input_ids"])
    others = [on_gpu(torch, tokens(4, 64, seed)) for seed in range(1, 21)]
    torch.cuda.synchronize()
    held = []
    for each in others:
        held.append(only(model(each)))
        with torch.cuda.stream(side):
            graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(replayed, only(model(inputs)))
    assert all(torch.equal(x, only(model(each))) for x, each in zip(held, others, strict=True))


@pytest.mark.parametrize("workspaces", [1, 4])
def test_more_streams_than_workspaces_while_others_wait_for_the_device(path, torch, workspaces):
    model = tvm_int8cuda.load(path, workspaces=workspaces)

    def work(thread):
        calls = [tokens(1 + i % 4, 20 + (i * thread) % 9, 100 * thread + i) for i in range(60)]
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [on_gpu(torch, inputs) for inputs in calls]
            for each, inputs in list(zip(tensors, calls, strict=True))[::7]:
                each["attention_mask"] = inputs["attention_mask"]  # from the host
            outputs = [only(model(each)) for each in tensors]
            torch.cuda.synchronize()
            return [(inputs, x.cpu().numpy()) for inputs, x in zip(calls, outputs, strict=True)]

    for results in list(ThreadPoolExecutor(8).map(work, range(8))):
        for inputs, got in results:
            same(got, only(model(inputs)))


def loaded_files():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:int8cuda" in line}


def test_reloading_keeps_nothing_of_the_file(model, tmp_path):
    def call_a_copy(name):
        model.save(tmp_path / name)
        copy = tvm_int8cuda.load(tmp_path / name)
        with ThreadPoolExecutor(1) as pool:
            output = only(pool.submit(copy, tokens(2, 9)).result())
        assert len(loaded_files() - before) == 1
        return output

    gc.collect()
    before = loaded_files()
    outputs = [call_a_copy(f"{i}.so") for i in range(3)]
    gc.collect()
    assert loaded_files() <= before
    same(outputs, [only(model(tokens(2, 9)))] * 3)


def test_a_thread_keeps_its_current_gpu(path):
    def context_after_a_call():
        context = ctypes.c_void_p()
        tvm_int8cuda.load(path)(tokens(2, 9))
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    assert ThreadPoolExecutor(1).submit(context_after_a_call).result() is None


def test_a_pickled_model_gives_the_same_in_a_fresh_process(model):
    program = (
        "import pickle as p, sys; m, x = p.load(sys.stdin.buffer); p.dump(m(x), sys.stdout.buffer)"
    )
    sent = pickle.dumps((model, tokens(3, 17)))
    done = subprocess.run([sys.executable, "-c", program], input=sent, stdout=-1, check=True)
    same(only(pickle.loads(done.stdout)), only(model(tokens(3, 17))))


def test_pinned_memory_is_bounded_and_lent_once():
    pool, shape = pinned.Pool(2 << 20), (1 << 20,)
    first, second, third = (pool.empty(shape, "uint8", 0) for _ in range(3))
    assert [x.flags.owndata for x in (first, second, third)] == [False, False, True]
    view, address = first[5:].reshape(1, -1), first.ctypes.data
    del first
    assert pool.empty(shape, "uint8", 0).flags.owndata
    del view
    assert pool.empty(shape, "uint8", 0).ctypes.data == address
    del second
    assert not pool.empty((2 << 20,), "uint8", 0).flags.owndata


def test_large_arrays_and_outputs_that_share_a_tensor():
    b = Builder()
    x = b.fake_quantize(b.Mul(b.input(b.normal(2, 512), "x", ["rows"]), 1.0), 0.03)
    y = b.dense(x, 512, 64)
    source = b.model(y, b.Reshape(y, [-1, 8]), b.ReduceMax(y, keepdims=0), b.Shape(y))
    model = tvm_int8cuda.compile(source, max_shapes="rows=9000", float="fp32")
    plan = make_plan(source, Gpu(90), Options(max_shapes="rows=9000", float="fp32"))
    calls = [{"x": b.normal(rows, 512)} for rows in (9000, 1, 8999, 9000)]
    for inputs, got in zip(calls, [model(inputs) for inputs in calls], strict=True):
        for name, want in plan.run_reference(inputs).items():
            np.testing.assert_allclose(got[name], want, atol=1e-4, strict=True)


def test_inputs_from_the_host_arrive_whole_wherever_a_chunk_ends():
    b = Builder()
    inputs = [b.input(np.zeros(1, "uint8"), name, [f"{name}_size"]) for name in "xyz"]
    source = b.model(*(b.DequantizeLinear(each, 1.0, np.uint8(0)) for each in inputs))
    model = tvm_int8cuda.compile(source, max_shapes=dict.fromkeys("xyz", (17 << 20,)))
    chunk = 1 << 20
    for sizes in (1, 2, 3), (chunk - 1, chunk, 513), (16 * chunk - 5, 7, 17 * chunk), (3, 2, 1):
        given = {name: b.bytes(size, "uint8") for name, size in zip("xyz", sizes, strict=True)}
        for got, want in zip(model(given).values(), given.values(), strict=True):
            same(got, want)


def test_a_bad_call_fails_alone(model, torch):
    good = on_gpu(torch, tokens(2, 9))
    want = only(model(good)).cpu().numpy()

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                if thread:
                    same(only(model(good)).cpu().numpy(), want)
                    continue
                with pytest.raises(Int8CudaError, match="index"):
                    model(tokens(2, 9) | {"input_ids": np.full((2, 9), 50)})
                with pytest.raises(Int8CudaError, match="max_shapes"):
                    model(on_gpu(torch, tokens(5, 9)))

    list(ThreadPoolExecutor(4).map(work, range(4)))


def test_an_overflow_is_blamed_on_its_own_call():
    source, good = feed_forward()
    model, loud = tvm_int8cuda.compile(source), good["input0"].copy()
    loud[5, 7] = 1e6
    want = only(model(good))

    def work(thread):
        for _ in range(50):
            if thread:
                same(only(model(good)), want)
                continue
            with pytest.raises(Int8CudaError, match="--float fp32"):
                model(input0=loud)

    list(ThreadPoolExecutor(4).map(work, range(4)))


def test_commands_that_a_library_launches(tmp_path):
    b = Builder()
    x = b.input(b.normal(2, 64), "x", ["rows"])
    for _ in range(5):
        x = b.dense(b.fake_quantize(x, 0.05), 64, 64)
    model = tvm_int8cuda.compile(b.model(x), max_shapes="rows=64", backends="cublas")
    assert "cublas" in {kernel["backend"] for kernel in model.inspect()["kernels"]}
    vm, calls = in_the_vm(model, tmp_path), [{"x": b.normal(8 + i % 3, 64)} for i in range(90)]
    for inputs, got in zip(calls, list(ThreadPoolExecutor(4).map(model, calls)), strict=True):
        same(only(got), vm(inputs))
