"""A file for several GPUs, and running it from C in a bundle that was moved."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from python_tests.runtime.test_model_on_gpu import LIMITS, only
from tvm_int8cuda.cli import main
from tvm_int8cuda.runtime.builds import builds_of
from tvm_int8cuda.runtime.container import read_description
from tvm_int8cuda.support.gpu import choose_gpu, devices
from tvm_int8cuda.toolchain.build import link_model
from tvm_int8cuda.toolchain.locate import find_cxx

HERE = Path(__file__).parent
ARCH = choose_gpu(None, or_default=True).name
OTHER = "sm_90" if ARCH == "sm_75" else "sm_75"


def moved_bundle(model, folder, *options):
    """It has the program in the docs, and `client`."""
    onnx.save(model, folder / "m.onnx")
    assert main(["compile", str(folder / "m.onnx"), *options, "-o", str(folder / "m.so")]) == 0
    made = folder / "made"
    assert main(["bundle", str(folder / "m.so"), "-o", str(made)]) == 0
    (program,) = re.findall(r"```c\n(.*?)```", (HERE.parents[1] / "docs/c.md").read_text(), re.S)
    (made / "main.c").write_text(program)
    flags = ["-Wall", "-Werror", "-I.", "-L.", "-lint8cuda", "-lpthread", "-Wl,-rpath,$ORIGIN"]
    for source in (made / "main.c", HERE / "client.c"):
        command = [find_cxx(), "-x", "c", source, *flags, "-o", source.stem]
        subprocess.run(command, cwd=made, check=True)
    return made.rename(folder / "moved, with a space")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """This machine's build is the second, which is stored without its tensors."""
    options = ["--max-shapes", LIMITS, "--arch", f"{OTHER}, {ARCH.upper()}"]
    return moved_bundle(encoder(layers=1)[0], tmp_path_factory.mktemp("bundle"), *options)


def run(bundle, program, *arguments, **environment):
    command = [bundle / program, *map(str, arguments)]
    return subprocess.run(command, cwd=bundle, env=environment, capture_output=True, text=True)


def test_each_build_finds_its_weights_and_those_alike_are_stored_once(bundle, capsys):
    first, second = builds_of(read_description(bundle / "model.so"))
    assert (f"sm_{first.arch}", f"sm_{second.arch}") == (OTHER, ARCH)
    assert len(set(second.weights) & set(first.weights)) > len(second.weights) / 2
    assert max(first.weights) < first.library_bytes
    assert main(["inspect", str(bundle / "model.so")]) == 0
    assert re.findall(r"^(sm_\d+): ", capsys.readouterr().out, re.M) == [OTHER, ARCH]


def test_a_bundle_is_small_and_has_its_licences(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file() and path.name != "model.so"]
    assert sum(path.stat().st_size for path in files) < 20e6
    assert "Apache License" in (bundle / "licenses/apache-tvm-ffi.txt").read_text()
    assert re.search(r"glibc 2\.\d+ .*GLIBCXX_3\.4\.\d+", (bundle / "README.txt").read_text())


def test_a_model_built_with_gcc_13_does_not_need_its_libstdcxx(tmp_path):
    (tmp_path / "m.cc").write_text(
        '__asm(".globl _ZSt21ios_base_library_initv");  // as its <iostream>'
    )
    link_model(str(tmp_path / "m.so"), ["m.cc"])
    needed = subprocess.check_output(["nm", "-D", "--undefined-only", tmp_path / "m.so"], text=True)
    assert "ios_base" not in needed


def test_only_a_compiled_file_is_bundled_and_only_into_a_new_folder(bundle, tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("kept")
    assert main(["bundle", str(bundle / "model.so"), "-o", str(tmp_path)]) == 1
    assert main(["bundle", str(bundle.with_name("m.onnx")), "-o", str(tmp_path / "new")]) == 1
    assert re.search("not an empty folder.*not a compiled file", capsys.readouterr().err, re.S)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_c_refuses_a_damaged_file(bundle, tmp_path):
    good, path = (bundle / "model.so").read_bytes(), tmp_path / "m.so"
    places = [*np.random.default_rng(0).integers(0, len(good), 20), *range(-24, -1), -100]
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in places]
    for contents in (*flipped, good[:-9], good[-30:], b""):
        path.write_bytes(contents)
        assert re.match(r"error 1: .*(damaged|truncated|format)", run(bundle, "main", path).stderr)
    assert "error 1: cannot read" in run(bundle, "main", tmp_path / "none.so").stderr
    if not devices():
        assert run(bundle, "main").stderr == "error 2: no NVIDIA GPU or driver was found.\n"


def test_inspect_warns_of_mma_sync_on_sm_100():
    b = Builder()
    model = b.model(b.dense(b.fake_quantize(b.input(b.normal(2, 64)), 0.05), 64, 64))
    report = tvm_int8cuda.inspect(model, arch=["sm_100", "sm_120"])
    assert "faster in fp16" in report["notes"][0]
    assert report["other_arches"][0]["notes"] == []


@pytest.mark.gpu
def test_the_program_in_the_docs_gives_what_python_does(bundle):
    model, ones = tvm_int8cuda.load(bundle / "model.so"), np.ones((1, 8), "int64")
    want = only(model(input_ids=ones, attention_mask=ones)).flat[0]
    assert np.float32(run(bundle, "main").stdout.split()[-1]) == want


def convolution_and_dense():
    """It takes the eight tokens of the program in the docs."""
    b = Builder()
    image = b.Reshape(b.Gather(b.normal(2, 256), b.input(np.ones((1, 8), "int64"))), [1, 32, 8, 8])
    filters = b.DequantizeLinear(b.bytes((32, 32, 3, 3), "int8"), 0.001, np.int8(0))
    image = b.fake_quantize(
        b.Relu(b.Conv(b.fake_quantize(image, 0.03), filters, pads=[1] * 4)), 0.03
    )
    return b.model(b.dense(b.fake_quantize(b.Reshape(image, [32, 64]), 0.03), 64, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cublas", "cudnn", "cudnn_int8x32", "tensorcore", "dp4a"])
def test_a_bundle_brings_all_that_its_backend_loads(backend, tmp_path):
    bundle = moved_bundle(convolution_and_dense(), tmp_path, "--backends", f"{backend},cutlass")
    model = tvm_int8cuda.load(bundle / "model.so")
    assert backend in [kernel["backend"] for kernel in model.inspect()["kernels"]]
    done = run(bundle, "main", LD_DEBUG="files")
    assert done.returncode == 0, re.sub(r"(?m)^ +\d+:.*\n", "", done.stderr)
    assert (
        np.float32(done.stdout.split()[-1]) == only(model(input0=np.ones((1, 8), "int64"))).flat[0]
    )
    loaded = re.findall(r"calling init: (.*)/lib(?:cublas|cudnn|nvrtc|tvm)", done.stderr)
    assert set(loaded) == {str(bundle)}


@pytest.mark.gpu
def test_threads_in_c_get_the_bits_of_a_file_for_one_gpu_and_errors_have_codes(bundle, tmp_path):
    done = run(bundle, "client", "model.so", 3, 21, tmp_path / "output")
    assert done.returncode == 0, done.stderr
    ids = np.arange(3 * 21).reshape(3, 21) % 50
    model = tvm_int8cuda.compile(encoder(layers=1)[0], max_shapes=LIMITS)
    want = only(model(input_ids=ids, attention_mask=np.ones_like(ids)))
    assert (tmp_path / "output").read_bytes() == want.tobytes()
    starts = [
        "input_ids int64 -1 64",
        "attention_mask int64 -1 64",
        "4 an input holds the index 1048576",
        "3 output '",
        "3 input 'input_ids' has the shape (3, 1048576), but the model takes sizes from 1 to (4, 64)",
        "3 an argument is null",
    ]
    assert [
        x[: len(start)] for x, start in zip(done.stdout.splitlines(), starts, strict=True)
    ] == starts


@pytest.mark.gpu
def test_the_executor_and_the_reference_take_the_same_shapes(bundle):
    model, rng, taken = tvm_int8cuda.load(bundle / "model.so"), np.random.default_rng(0), 0

    def answer(function, *arguments):
        try:
            return function(*arguments)
        except tvm_int8cuda.Int8CudaError as error:
            return str(error)

    for _ in range(2000):
        shapes = [tuple(rng.integers(0, 6, rng.choice([1, 2, 2, 2])).tolist()) for _ in range(2)]
        want = answer(model._signature.sizes, dict(zip(model.inputs, shapes, strict=True)))
        taken += not isinstance(want, str)
        want = want if isinstance(want, str) else ([*want.values()], [(*shapes[0], 64)])
        assert answer(model._start()._executor.sizes, *shapes) == want
    assert taken > 5
