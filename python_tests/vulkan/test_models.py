"""Whole models on Vulkan, from the command line and through TVM."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

import tvm_int8cuda
from python_tests.codegen.relax.test_plugin import module_of, weights
from python_tests.onnx_builder import Builder, encoder
from python_tests.resnets import quantized_resnet
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import cosine, run_onnxruntime
from tvm_int8cuda.driver.verify.outputs import _perturbed
from tvm_int8cuda.support.gpu import VULKAN
from tvm_int8cuda.toolchain.locate import find_cxx

pytestmark = pytest.mark.vulkan
R = relax.op


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(capsys, line):
    status, printed = main(line.split()), capsys.readouterr()
    assert not status, printed
    return printed.out


def test_a_small_bert_with_free_sizes_agrees_with_onnxruntime(capsys):
    model, feeds = encoder(layers=1)
    onnx.save(model, "bert.onnx")
    np.savez("in.npz", **feeds)
    said = command(capsys, "compile bert.onnx --arch vulkan --max-shapes batch=2,seq=12 -o bert.so")
    assert "vulkan: 8 of 8 int8 products offloaded" in said
    said = command(capsys, "run bert.so --device vulkan --inputs in.npz --outputs out.npz")
    assert "under Vulkan" in said
    for name, want in run_onnxruntime(model, feeds, set()).items():
        assert cosine(np.load("out.npz")[name], want) > 0.9995


def test_verify_allows_for_the_rounding_of_plain_quantizers():
    model, feeds = encoder(layers=1, dynamic=True)
    plan = make_plan(model, VULKAN, Options("batch=2,seq=9"))
    (still,), (moved,) = (_perturbed(plan, feeds, share, 0).values() for share in (0, 0.05))
    assert 0.99 < cosine(still, moved) < 0.99999


def test_a_mean_of_one_value_keeps_what_follows_it():
    b = Builder()
    means = b.ReduceMean(b.input(b.normal(3, 1, 1, 32), free=["batch"]), [1, 2])
    stored = b.QuantizeLinear(means, 0.04, np.uint8(121))
    model = b.model(b.MatMulInteger(stored, b.bytes((32, 4), "int8")))
    compiled = tvm_int8cuda.compile(model, max_shapes="batch=4", arch="vulkan")
    ((name, have),) = compiled(b.feeds).items()
    np.testing.assert_array_equal(have, run_onnxruntime(model, b.feeds, set())[name])


def test_a_free_length_plus_one_compiles():
    b = Builder()
    x = b.input(b.bytes((5, 8), "int8"), free=["length"])
    rows = b.Concat(b.normal(1, 8), b.DequantizeLinear(x, 0.5, np.int8(0)), axis=0)
    model = b.model(b.Slice(b.ReduceMean(b.Mul(rows, rows), [1]), [0], [2], [0]))
    ((name, have),) = tvm_int8cuda.compile(model, max_shapes="length=9", arch="vulkan")(
        b.feeds
    ).items()
    np.testing.assert_allclose(have, run_onnxruntime(model, b.feeds, set())[name], rtol=1e-5)


def test_a_small_resnet_passes_verify(tmp_path, capsys):
    np.savez("in.npz", **quantized_resnet(tmp_path, symmetric=False, per_channel=True)[1])
    said = command(capsys, "verify int8.onnx --device vulkan --inputs in.npz -v")
    assert "under Vulkan, all" in said
    assert "dp4a" in said


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """A file that multiplies row `ids + 1` of a table, so no check of its input can see a fault."""
    b = Builder()
    table, matrix = b.bytes((10, 8), "uint8"), b.bytes((8, 5), "int8")
    rows = b.Gather(table, b.Add(b.input(np.arange(3), "ids"), np.int64(1)))
    path = tmp_path_factory.mktemp("lookup") / "lookup.so"
    tvm_int8cuda.compile(b.model(b.MatMulInteger(rows, matrix)), arch="vulkan").save(path)
    return path, table.astype("int32") @ matrix


def test_a_bad_index_fails_its_call_and_no_other(lookup):
    model = pickle.loads(pickle.dumps(tvm_int8cuda.load(lookup[0])))
    for bad in (9, -12, 2**32):
        with pytest.raises(Int8CudaError, match=f"the index {bad + 1}, .* has 10 rows"):
            model(ids=[0, bad, 1])
        (have,) = model(ids=[8, -11, 2]).values()
        np.testing.assert_array_equal(have, lookup[1][[9, -10, 3]])


def test_bench_times_each_kernel(lookup, capsys):
    found = json.loads(command(capsys, f"bench {lookup[0]} --device vulkan --profile --json"))
    assert found["device"].endswith("under Vulkan")
    assert [each["backend"] for each in found["kernels"]] == ["tvm", "tvm", "dp4a"]
    assert all(each["microseconds"] > 0 for each in (found, *found["kernels"]))


def test_a_file_is_not_run_on_the_other_kind_of_device(lookup, capsys):
    assert main(["bench", str(lookup[0]), "--device", "cuda"])
    assert "compiled for vulkan, which cannot run on --device cuda" in capsys.readouterr().err


def run_apart(path, before="", **environment):
    np.savez("in.npz", ids=np.arange(3))
    program = f"{before}\nimport sys, tvm_int8cuda.cli; sys.exit(tvm_int8cuda.cli.main())"
    line = sys.executable, "-c", program, "run", path, "--inputs=in.npz", "--outputs=out.npz"
    return subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)


def test_a_device_without_the_instruction_is_exact_and_says_so(lookup):
    source = Path(__file__).with_name("without_dot.cc")
    subprocess.run([find_cxx(), "-shared", "-fPIC", source, "-o", "mock.so"], check=True)
    done = run_apart(lookup[0], LD_PRELOAD="./mock.so")
    assert "has no integer dot product" in done.stderr
    np.testing.assert_array_equal(*np.load("out.npz").values(), lookup[1][1:4])


def test_no_device_and_no_loader_name_what_to_install(lookup):
    no_drivers = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), "none.json")
    no_loader = (
        "import tvm, tvm_int8cuda.vulkan.runtime as runtime; runtime.LOADER = 'libnone.so'\n"
        "assert not tvm.vulkan().exist"
    )
    for done, package in (
        (run_apart(lookup[0], **no_drivers), "mesa-vulkan-drivers"),
        (run_apart(lookup[0], no_loader), "libvulkan1"),
    ):
        assert done.returncode
        assert f"apt install {package}" in done.stderr
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize("is_ours", [True, False])
def test_tvm_compiles_a_dense_layer_to_one_kernel_that_saves_and_loads(is_ours):
    matrix = weights(24, 10)
    shape = 2, tvm.ir.Var("rows", "int64") if is_ours else 7, 24
    module = module_of(lambda x: R.matmul(x, matrix, out_dtype="int32"), (shape, "uint8"))
    if is_ours:
        executable = tvm.compile(module, tvm_int8cuda.target("vulkan"))
    else:
        executable = tvm.compile(module, tvm.target.Target("vulkan"), relax_pipeline="int8cuda")
    executable.export_library("dense.so")
    loaded = tvm.runtime.load_module("./dense.so")
    machine, called = relax.VirtualMachine(loaded, tvm.vulkan()), set()
    machine.set_instrument(lambda _, name, *rest: called.add(name))
    x = np.random.default_rng(0).integers(0, 256, (2, 7, 24), "uint8")
    have = machine["main"](tvm.runtime.tensor(x, tvm.vulkan())).numpy()
    np.testing.assert_array_equal(have, x.astype("int32") @ matrix.value.numpy())
    (kernel,) = (name for name in called if not name.startswith(("vm.builtin", "shape_func")))
    assert kernel.startswith("int8cuda_gemm")
