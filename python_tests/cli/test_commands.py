"""The command line on good input, and on each kind of bad input."""

import errno
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.importer import loading
from tvm_int8cuda.problems import Norm
from tvm_int8cuda.runtime import container, failures
from tvm_int8cuda.support import gpu
from tvm_int8cuda.toolchain import libraries

NAMES = ("in/put:0 'é\"", "маска\n*/")
MODEL, FEEDS = encoder(names=NAMES)
SHAPES = ("--shapes", "batch=2, seq=9")
COMPILE = ("compile", "a model.onnx", "-o", "out.so", "--arch", "sm_90", *SHAPES)
RUN = ("run", "a model.onnx", "--inputs", "in.npz", "--outputs", "out.npz", "--device", "cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "a model.onnx")
    np.savez("in.npz", **FEEDS)
    return tmp_path


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "m.so"
    tvm_int8cuda.compile(MODEL, "batch=2,seq=9", arch="sm_90").save(path)
    return path


@pytest.fixture
def refused(folder, capsys):
    """Runs a command that must fail with one message, and leave earlier outputs as they were."""

    def run(arguments, *phrases):
        for name in ("out.so", "out.npz"):
            (folder / name).write_text("earlier")
        before = set(folder.iterdir())
        assert main(list(arguments)) == 1
        message = capsys.readouterr().err
        assert message.startswith("error: ")
        assert all(phrase in message for phrase in phrases), message
        assert {(folder / name).read_text() for name in ("out.so", "out.npz")} == {"earlier"}
        assert set(folder.iterdir()) == before

    return run


def pretend_gpu(monkeypatch, *arches):
    found = tuple(gpu.Device("a card", gpu.Gpu(arch)) for arch in arches)
    monkeypatch.setattr(gpu, "devices", lambda: found)


def test_compile_writes_a_file_that_inspect_reads(capsys):
    assert main(list(COMPILE)) == 0
    assert "16 of 16 int8 products offloaded" in capsys.readouterr().out
    reports = []
    for arguments in (["out.so"], ["a model.onnx", "--arch", "sm_90", *SHAPES]):
        assert main(["inspect", *arguments, "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1]
    layer = ["projected_attention", "gemm_norm", "gemm"]
    ops = [k["op"] for k in reports[0]["kernels"] if k["op"] != "prepare"]
    assert ops == ["generated", "norm", *layer, "gemm_norm", *layer, "gemm", "norm"]


def test_inspect_gives_reasons_and_env_lists_the_parts(capsys):
    assert main(["inspect", "a model.onnx", *SHAPES, "--backends", "dp4a,cutlass", "-v"]) == 0
    assert main(["env"]) == 0
    text = capsys.readouterr().out
    assert all(
        x in text
        for x in (
            "dp4a: taken",
            "cutlass: passed over",
            "not in --backends",
            "nvcc",
            "kernel cache",
        )
    )


def test_run_takes_int32_ids_that_are_not_contiguous():
    np.savez("in.npz", **{name: np.asfortranarray(array, "int32") for name, array in FEEDS.items()})
    assert main(list(RUN)) == 0
    (got,) = np.load("out.npz").values()
    assert cosine(got, ReferenceEvaluator(MODEL).run(None, FEEDS)[0]) > 0.999


def test_verify_passes_and_names_the_first_fault(monkeypatch, capsys, refused):
    arguments = ("verify", "a model.onnx", "--inputs", "in.npz", "--device", "cpu")
    assert main(list(arguments)) == 0
    assert "comparisons agree" in capsys.readouterr().out
    right = Norm.evaluate
    monkeypatch.setattr(
        Norm, "evaluate", lambda self, x: right(self, x | {"beta": x["beta"] + 0.1})
    )
    first = next(node.name for node in MODEL.graph.node if node.op_type == "QuantizeLinear")
    refused(arguments, "the first to disagree", repr(first))


def test_verify_keeps_a_dynamic_quantizers_rounding_from_the_next_product(capsys):
    onnx.save(encoder(dynamic=True)[0], "dynamic.onnx")
    assert main(["verify", "dynamic.onnx", *SHAPES, "--device", "cpu", "-v"]) == 0
    errors = re.findall(r"(?:gemm|attention) +relative error (\S+)", capsys.readouterr().out)
    assert len(errors) == 8
    assert max(map(float, errors)) < 5e-4  # what storing fp16 costs


@pytest.mark.parametrize(
    ("contents", "phrase"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (MODEL.SerializeToString()[:5000], "truncated"),
        (b"PK\3\4 a zip file", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["missing", "empty", "truncated", "foreign", "lfs"],
)
def test_files_that_are_no_model(contents, phrase, folder, refused):
    (folder / "a model.onnx").unlink()
    if contents is not None:
        (folder / "a model.onnx").write_bytes(contents)
    refused(COMPILE, "a model.onnx", phrase)


def test_external_data(folder, refused):
    onnx.save(
        onnx.load("a model.onnx"), "a model.onnx", save_as_external_data=True, location="w.bin"
    )
    assert main(list(RUN)) == 0
    os.truncate("w.bin", 100)
    refused(COMPILE, "w.bin is truncated")
    (folder / "w.bin").unlink()
    refused(COMPILE, "w.bin is missing")
    for outside in ("../w.bin", str(folder / "w.bin")):
        model = onnx.load("a model.onnx", load_external_data=False)
        next(t for t in model.graph.initializer if t.external_data).external_data[0].value = outside
        (folder / "a model.onnx").write_bytes(model.SerializeToString())
        refused(COMPILE, "outside the model's folder")


def test_all_that_is_unsupported_is_listed_at_once(refused):
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(2, 2), free=("batch", "seq")), 0.1)
    onnx.save(
        b.model(b.Cast(b.Magic(b.Det(x), domain="org.x"), to=onnx.TensorProto.STRING)),
        "a model.onnx",
    )
    refused(
        COMPILE, "operator Det: Det 'Det_2'", "operator org.x.Magic", "type string: Cast 'Cast_4'"
    )


def test_a_float_model_and_a_damaged_one(refused):
    b = Builder()
    x = b.input(b.normal(2, 2), free=("batch", "seq"))
    onnx.save(b.model(b.Relu(x)), "a model.onnx")
    refused(COMPILE, "nothing in the model is quantized", "tvm-int8cuda quantize")
    onnx.save(b.model(b.Relu("Relu_1:0")), "a model.onnx")
    refused(COMPILE, "nothing computes 'Relu_1:0'")


@pytest.mark.parametrize(
    ("option", "phrases"),
    [
        (("--shapes", "btch=2,seq=9"), ["Did you mean 'batch'"]),
        (("--shapes", "batch=2"), ["leaves seq free"]),
        (("--shapes", "batch=0,seq=9"), ["1 or more"]),
        (("--shapes", "two by nine"), ["cannot read the shapes"]),
        (("--shapes", f"'{NAMES[1]}':2x9x1"), ["does not fit", "rank"]),
        (("--shapes", "batch=2,seq=513"), ["cannot convert Add", "--shapes"]),
        (("--shapes", "batch=2", "--max-shapes", "seq=513"), ["up to 513 of 512"]),
        (("--shapes", "batch=99999999,seq=99"), ["2^31"]),
        (("--arch", "hopper"), ["sm_90"]),
        (("--backends", "cublass"), ["cutlass, cublas"]),
        (("--records", "in.npz"), ["not a tuning record"]),
        (("-o", "nowhere/out.so"), ["create the folder"]),
        (("-o", "a model.onnx"), ["would replace the model"]),
    ],
)
def test_bad_options(option, phrases, refused):
    refused((*COMPILE[: -2 if option[0] == "--shapes" else None], *option), *phrases)


IDS = FEEDS[NAMES[0]]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({NAMES[0]: IDS.astype("float32")}, "takes int64"),
        ({NAMES[0]: IDS[0]}, "rank 1"),
        ({name: np.tile(IDS, 2) for name in NAMES}, "larger --max-shapes"),
        ({NAMES[0]: IDS[:1]}, "same size"),
        ({NAMES[0]: IDS + 50}, "has 50 rows"),
        ({NAMES[0]: None}, "no value was given"),
        ({NAMES[0]: None, NAMES[0][:-1]: IDS}, "Did you mean"),
    ],
)
def test_bad_inputs(change, phrase, refused):
    np.savez(
        "in.npz", **{name: array for name, array in (FEEDS | change).items() if array is not None}
    )
    refused((*RUN, "--max-shapes", "batch=2,seq=9"), phrase)


def test_inputs_that_are_no_archive(folder, refused):
    (folder / "in.npz").write_text("1, 2, 3")
    refused(RUN, "numpy.savez")


def test_no_gpu(monkeypatch, compiled, refused):
    pretend_gpu(monkeypatch)
    refused(("compile", "a model.onnx", "-o", "out.so", *SHAPES), "no NVIDIA GPU", "--arch sm_90")
    refused(RUN[:-2], "no NVIDIA GPU", "--device cpu")
    refused(("bench", str(compiled)), "no NVIDIA GPU")
    refused(("tune", "a model.onnx", *SHAPES, "--records", "r.jsonl"), "no NVIDIA GPU", "--rpc")


def test_files_for_another_gpu_or_format(monkeypatch, compiled, folder, refused):
    run = ("run", "m.so", *RUN[2:-2])
    shutil.copy(compiled, "m.so")
    pretend_gpu(monkeypatch, 86)
    refused(run, "compiled for sm_90", "--arch sm_86")
    (folder / "m.so").write_bytes(compiled.read_bytes().replace(b'{"format": 2', b'{"format": 3'))
    refused(run, "file format 3", "Upgrade")
    (folder / "m.so").write_bytes(compiled.read_bytes()[:-99])
    refused(run, "truncated")
    assert container.read_description(compiled)["format"] == 2


def test_no_nvcc_in_a_real_process(folder):
    environment = os.environ | {"TVM_INT8CUDA_TOOLKIT": str(folder)}
    done = subprocess.run(
        [sys.executable, "-m", "tvm_int8cuda", *COMPILE],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.startswith("error: no nvcc")
    assert done.stderr.count("\n") == 1


def test_the_wrong_ffi(monkeypatch, refused):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1.16")
    refused(COMPILE, "pip install apache-tvm-ffi==0.1.14.post1")


def test_a_missing_library(monkeypatch):
    monkeypatch.setattr(
        libraries, "find_library", lambda name: libraries.Library("libabsent.so", None, None)
    )
    with pytest.raises(Int8CudaError, match=r"pip install .*\[cublas\]"):
        libraries.load_library.__wrapped__("cublas")


def test_a_full_disk(monkeypatch, refused):
    def fill(source, target):
        target.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill)
    refused(COMPILE, "No space left", "Free some space")


def test_no_gpu_memory():
    with pytest.raises(Int8CudaError, match="no memory left"), failures.explained():
        raise RuntimeError("Check failed: CUDA: out of memory")


def test_limits(monkeypatch, refused):
    monkeypatch.setattr(loading, "MOST_NODES", 20)
    refused(COMPILE, "more nodes than the limit of 20")


def test_functions_may_not_nest_without_end():
    call = onnx.helper.make_node("Again", ["x"], ["y"], domain="local")
    model = onnx.ModelProto()
    model.CopyFrom(MODEL)
    model.functions.append(
        onnx.helper.make_function("local", "Again", ["x"], ["y"], [call, call], [])
    )
    model.graph.node.append(call)
    with pytest.raises(Int8CudaError, match="nest deeper"):
        loading.load_onnx(model)


def test_files_over_the_size_limit(refused):
    os.truncate("a model.onnx", 2**31)  # sparse
    refused(COMPILE, "2 GiB")
