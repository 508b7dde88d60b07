"""Outputs never replace what a command reads, and the files that users really have are taken."""

import io
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda.cli import main

MODEL, FEEDS = encoder(layers=1)
RUN = ("run", "m.onnx", "--device", "cpu", "--inputs", "in.npz", "--outputs")
COMPILE = ("compile", "m.onnx", "--arch", "sm_90", "--shapes", "batch=2,seq=9", "-o")
NOBODY = 65534


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", **FEEDS)
    assert main([*RUN, "clean.npz"]) == 0
    return only_array("clean.npz")


def only_array(file):
    (array,) = np.load(file).values()
    return array


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(arguments) == 1
    return capsys.readouterr().err


@pytest.mark.parametrize("command", [RUN, COMPILE], ids=["run", "compile"])
@pytest.mark.parametrize("output", ["./m.onnx", "soft", "hard", "w.bin", "records.jsonl"])
def test_the_output_may_not_replace_the_model(command, output, capsys):
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="w.bin")
    Path("soft").symlink_to("m.onnx"), Path("hard").hardlink_to("m.onnx")
    Path("records.jsonl").touch()
    before = Path(output).read_bytes()
    assert "would replace" in refusal(capsys, *command, output, "--records", "records.jsonl")
    assert Path(output).read_bytes() == before


def test_the_output_may_not_replace_the_inputs(capsys):
    assert "would replace" in refusal(capsys, *RUN, "in.npz")
    assert set(np.load("in.npz")) == set(FEEDS)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(exists, expected):
    (target := Path("elsewhere/out.npz")).parent.mkdir()
    if exists:
        target.touch(0o600)
    Path("link").symlink_to(target)
    assert main([*RUN, "link"]) == 0
    assert Path("link").is_symlink()
    assert not exists or target.stat().st_mode & 0o777 == 0o600
    np.testing.assert_array_equal(only_array(target), expected)


def test_a_pipe_is_written_through(expected):
    os.mkfifo("pipe")
    read = ThreadPoolExecutor(1).submit(Path("pipe").read_bytes)
    assert main([*RUN, "pipe"]) == 0
    assert Path("pipe").is_fifo()
    np.testing.assert_array_equal(only_array(io.BytesIO(read.result(10))), expected)


def test_standard_output_gets_the_arrays_alone():
    command = [sys.executable, "-m", "tvm_int8cuda", *RUN, "/dev/stdout"]
    done = subprocess.run(command, capture_output=True, check=True)
    assert len(done.stdout) == Path("clean.npz").stat().st_size
    assert b"ran on" in done.stderr


def test_extra_arrays_are_ignored_with_a_note(expected, capsys):
    words = np.array(["a", None], object)
    np.savez("in.npz", **FEEDS, token_type_ids=np.zeros((2, 9), int), words=words)
    assert main([*RUN, "out.npz"]) == 0
    assert "note: ignored token_type_ids, words" in capsys.readouterr().err
    np.testing.assert_array_equal(only_array("out.npz"), expected)


def test_arrays_without_names_are_refused(capsys):
    np.savez("in.npz", *FEEDS.values())
    assert "none of the model's inputs, input_ids" in refusal(capsys, *RUN, "out.npz")


@pytest.mark.parametrize("dtype", ["bool"])
def test_a_mask_may_be_of_any_type(dtype, expected):
    np.savez("in.npz", **FEEDS | {"attention_mask": FEEDS["attention_mask"].astype(dtype)})
    assert main([*RUN, "out.npz"]) == 0
    np.testing.assert_array_equal(only_array("out.npz"), expected)


def test_a_mask_of_fractions_is_not_rounded(capsys):
    np.savez("in.npz", **FEEDS | {"attention_mask": FEEDS["attention_mask"] / 2})
    assert "takes int64" in refusal(capsys, *RUN, "out.npz")


def test_a_compressed_archive_damaged_anywhere(expected, capsys):
    np.savez_compressed("in.npz", **FEEDS)
    whole, refused = Path("in.npz").read_bytes(), 0
    for at in range(0, len(whole), 11):
        Path("in.npz").write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        if main([*RUN, "out.npz"]):
            refused += 1
            assert "error: " in capsys.readouterr().err
        else:  # a date, say
            np.testing.assert_array_equal(only_array("out.npz"), expected)
    assert refused > 20


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_dynamic_quantizer_takes_values_that_are_not_finite(odd):
    b = Builder()
    x = b.normal(4, 16)
    values, scale, zero = b.DynamicQuantizeLinear(b.input(x), outputs=3)
    sums = b.Cast(b.MatMulInteger(values, b.bytes((16, 16), "int8"), zero), to=1)
    onnx.save(b.model(b.Mul(sums, scale)), "m.onnx")
    results = []
    for x[1, 2] in (0, odd):
        np.savez("in.npz", input0=x)
        assert main([*RUN, "out.npz"]) == 0
        results.append(only_array("out.npz"))
    if np.isnan(odd):  # it counts as 0, as on the GPU
        np.testing.assert_array_equal(*results)
    else:
        assert not np.isfinite(results[1]).any()


@pytest.mark.parametrize(
    "arguments",
    [
        (*RUN, "locked/out.npz"),
        (*RUN, "out.npz", "--inputs", "locked/in.npz"),
        (*RUN, "out.npz", "--records", "locked/records.jsonl"),
        (*RUN, "out.npz", "--dump", "locked/dump"),
        ("run", "locked/m.onnx", *RUN[2:], "out.npz"),
        ("run", "data.onnx", *RUN[2:], "out.npz"),
        (*COMPILE, "locked/deeper/m.so"),
    ],
    ids=" ".join,
)
def test_an_unreadable_folder(arguments, tmp_path, capsys):
    Path("locked").mkdir()
    onnx.save(onnx.load("m.onnx"), "data.onnx", save_as_external_data=True, location="locked/w")
    tmp_path.chmod(0o777), Path("locked").chmod(0)
    user = os.geteuid()
    try:
        os.seteuid(user or NOBODY)  # root may read anything
        message = refusal(capsys, *arguments)
    finally:
        os.seteuid(user)
        Path("locked").chmod(0o700)
    assert "locked" in message and "Permission denied" in message


@pytest.mark.parametrize("module", ["numpy._core.multiarray", "onnx", "tvm_ffi", "tvm.relax"])
def test_ctrl_c_while_a_library_is_imported(module):
    program = f"""
import os, signal, sys
class Interrupt:
    def find_spec(name, *_):
        if name == {module!r}:
            sys.meta_path.remove(Interrupt), os.kill(os.getpid(), {signal.SIGINT:d})
sys.meta_path.insert(0, Interrupt)
signal.signal(signal.SIGINT, signal.default_int_handler)
from tvm_int8cuda.cli import main
sys.exit(main(["inspect", "m.onnx", "--shapes", "batch=2,seq=9"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "interrupted\n")


@pytest.mark.parametrize("flag", ["--shapes", "--max-shapes"])
def test_a_second_flag_for_shapes_adds_to_the_first(flag, capsys):
    reports = []
    for shapes in ([flag, "batch=2", flag, "seq=9"], [flag, "batch=2,seq=9"]):
        capsys.readouterr()
        assert main(["inspect", "m.onnx", "--json", *shapes]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1]


def test_shapes_are_blamed_only_where_others_could_help(capsys):
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(2, 4), free=("batch",)), 0.1)
    refused = {
        b.Pad(x, b.input(np.int64([0, 1, 0, 1]))): False,
        b.Reshape(x, b.input(np.int64([8]))): False,
        b.Add(x, np.int64(1)): False,
        b.Add(x, b.normal(3, 4)): True,
    }
    for output, is_about_shapes in refused.items():
        onnx.save(b.model(output), "m.onnx")
        message = refusal(capsys, "inspect", "m.onnx", "--shapes", "batch=2")
        assert ("--shapes" in message) == is_about_shapes, message
