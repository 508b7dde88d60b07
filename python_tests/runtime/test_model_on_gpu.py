"""Calling a compiled model."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import encoder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.support.gpu import Gpu

pytestmark = pytest.mark.gpu
LIMITS = "batch=4,seq=64"


@pytest.fixture(scope="module")
def model():
    return tvm_int8cuda.compile(encoder()[0], max_shapes=LIMITS)


def tokens(batch, length, seed=0):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {
        "input_ids": rng.integers(0, 50, (batch, length)),
        "attention_mask": mask.astype("int64"),
    }


def only(outputs):
    (value,) = outputs.values()
    return value


def test_one_file_serves_more_shapes_than_it_keeps_graphs_for(model):
    plan = make_plan(encoder()[0], Gpu(90), Options(max_shapes=LIMITS))
    for batch, length in [(b, s) for b in (1, 3, 4) for s in (*range(1, 25), 63, 64)] + [(1, 1)]:
        for seed in range(3):
            inputs = tokens(batch, length, seed)
            assert cosine(only(model(inputs)), only(plan.run_reference(inputs))) > 0.999


def test_a_saved_file_can_replace_one_that_is_loaded(model, tmp_path):
    path, inputs = tmp_path / "a model.so", tokens(2, 9)
    model.save(path)
    first = tvm_int8cuda.load(path)
    np.testing.assert_array_equal(only(first(**inputs)), only(model(inputs)))
    tvm_int8cuda.compile(encoder(layers=1)[0], max_shapes=LIMITS).save(path)
    assert cosine(only(tvm_int8cuda.load(path)(inputs)), only(first(inputs))) < 0.99


def test_plain_tvm_runs_it_with_no_plugin_compiler_or_nvcc(model, tmp_path):
    model.save(tmp_path / "m.so")
    np.savez(tmp_path / "io.npz", want=only(model(tokens(2, 9))), **tokens(2, 9))
    program = """
        import sys, numpy as np, tvm
        from tvm.runtime.vm import VirtualMachine
        vm, io = VirtualMachine(tvm.runtime.load_module("m.so"), tvm.cuda()), np.load("io.npz")
        inputs = [tvm.runtime.tensor(io[name], tvm.cuda()) for name in ("input_ids", "attention_mask")]
        assert all((vm["main"](*inputs).numpy() == io["want"]).all() for _ in range(3))
        assert "tvm_int8cuda" not in sys.modules and "tvm.relax" not in sys.modules
    """
    bare = {"TVM_USE_RUNTIME_LIB": "1", "TVM_DEVICE_BACKEND_AUTOLOAD": "0", "PATH": ""}
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        cwd=tmp_path,
        env=os.environ | bare,
        check=True,
    )


def test_threads_do_not_disturb_each_other(model):
    calls = [tokens(1 + i % 4, 30 + i % 5, i) for i in range(100)]
    together = list(ThreadPoolExecutor(8).map(lambda inputs: only(model(inputs)), calls))
    for inputs, got in zip(calls, together, strict=True):
        np.testing.assert_array_equal(got, only(model(inputs)))


def test_torch_tensors_follow_their_stream_and_are_never_overwritten(model):
    torch = pytest.importorskip("torch")
    calls, results = [tokens(4, 33, seed) for seed in range(6)], []
    for i, inputs in enumerate(calls):
        with torch.cuda.stream(torch.cuda.Stream()):
            ready = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
            late = {name: torch.zeros_like(tensor) for name, tensor in ready.items()}
            model(late)
            torch.cuda._sleep(20_000_000)  # a call that ignored the stream would read zeros
            for name, tensor in late.items():
                tensor.copy_(ready[name])
            if i % 2:  # int32 and not contiguous
                late["input_ids"] = late["input_ids"].int().t().contiguous().t()
            results.append(only(model(**late)))
    torch.cuda.synchronize()
    for inputs, got in zip(calls, results, strict=True):
        np.testing.assert_array_equal(got.cpu().numpy(), only(model(inputs)))


def test_cupy_arrays_follow_their_stream(model):
    cupy = pytest.importorskip("cupy")
    inputs = tokens(3, 21)
    with cupy.cuda.Stream(non_blocking=True):
        got = only(model({name: cupy.asarray(array) for name, array in inputs.items()})).get()
    np.testing.assert_array_equal(got, only(model(inputs)))


def test_bad_tensors_on_the_gpu_are_explained(model):
    torch = pytest.importorskip("torch")
    good = {name: torch.from_numpy(array).cuda() for name, array in tokens(2, 9).items()}
    ids = good["input_ids"]
    for wrong, message in (
        (ids.float(), "takes int64"),
        (ids[0], "rank"),
        (ids.repeat(3, 1), "max_shapes"),
        (ids[:1], "same size"),
    ):
        with pytest.raises(Int8CudaError, match=message):
            model(good | {"input_ids": wrong})
    np.testing.assert_array_equal(only(model(good)).cpu().numpy(), only(model(tokens(2, 9))))


@pytest.mark.parametrize("dynamic", [False, True])
def test_verify_and_bench(dynamic, tmp_path, capsys):
    onnx.save(encoder(dynamic=dynamic)[0], tmp_path / "m.onnx")
    arguments = [str(tmp_path / "m.onnx"), "--shapes", "batch=2,seq=9"]
    assert main(["verify", *arguments, "--device", "cuda"]) == 0
    assert main(["bench", *arguments, "--profile"]) == 0
    assert "TOPS" in capsys.readouterr().out
