"""What the defaults refuse, with no GPU."""

import functools
import os
import stat

import numpy as np
import pytest

from python_tests.onnx_builder import Builder
from tvm_int8cuda import InferenceSession, Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.codegen.faults import can_fault
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.support.child import in_child
from tvm_int8cuda.support.gpu import Gpu
from tvm_int8cuda.toolchain.cache import cached


def test_code_is_taken_only_under_its_own_name_or_on_trust(tmp_path, capsys):
    (path := tmp_path / "model.onnx").write_bytes(b"\x7fELF and more")
    for source in (path, path.read_bytes()):
        with pytest.raises(Int8CudaError, match=r"native code.*trust_code=True"):
            InferenceSession(source)
        with pytest.raises(Int8CudaError, match="truncated"):
            InferenceSession(source, trust_code=True)
    for command in ("inspect", "bench", "verify"):
        assert main([command, str(path)]) == 1
        assert "native code" in capsys.readouterr().err


def write(name, size=10):
    return cached(name, lambda path: path.write_bytes(bytes(size)))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_INT8CUDA_CACHE", str(tmp_path / "new"))
    entry = write("a.o")
    assert (mode(entry.parent), mode(entry)) == (0o700, 0o600)
    for writable in (0o770, 0o707):
        entry.parent.chmod(writable)
        with pytest.raises(Int8CudaError, match="others can write"):
            write("a.o")

    monkeypatch.delenv("TVM_INT8CUDA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "tvm-int8cuda").mkdir(0o755)
    assert mode(write("a.o").parent) == 0o700


@pytest.mark.parametrize("checksum_bytes", [24, 64])
def test_the_cache_deletes_only_what_it_wrote(checksum_bytes, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_INT8CUDA_CACHE", str(tmp_path))
    monkeypatch.setenv("TVM_INT8CUDA_CACHE_MIB", "1")
    (theirs := tmp_path / "data.tar").write_bytes(bytes(3 << 20))
    (tmp_path / "data.tar.sum").write_text("0" * checksum_bytes)
    ours = write("old.o", 2 << 20)
    for path in (theirs, ours):
        os.utime(path, (1, 1))
    write("new.o")
    assert (theirs.exists(), ours.exists()) == (True, False)


def lookup(op, ids, from_input, cast=1, **attributes):
    b = Builder()
    y = b.Cast(b.dense(b.fake_quantize(b.input(b.normal(5, 64)), 0.05), 64, 64), to=cast)
    index = b.input(np.array(ids)) if from_input else np.array(ids)
    return b.model(getattr(b, op)(y, index, **attributes)), b.feeds


@pytest.mark.parametrize("from_input", [False, True])
@pytest.mark.parametrize(
    ("op", "ids", "attributes"),
    [
        ("GatherElements", [[5]], {}),
        ("GatherElements", [[-65]], {"axis": 1}),
        ("GatherND", [[0, 64]], {}),
        ("GatherND", [[-6, 0]], {}),
    ],
)
def test_an_index_outside_its_axis_is_refused(op, ids, attributes, from_input):
    model, feeds = lookup(op, ids, from_input, **attributes)
    with pytest.raises(Int8CudaError, match="index"):
        InferenceSession(model, device="cpu").run(None, feeds)


def test_a_lookup_that_is_left_to_tvm_has_its_indices_checked():
    plan = make_plan(lookup("Gather", [1, 2], True, cast=11)[0], Gpu(90), Options(float="fp32"))
    assert list(plan.graph.find("take"))
    assert can_fault((choice.problem for choice in plan.choices), narrows=False)


@pytest.mark.parametrize(("arch", "relative"), [("sm_88", 86), ("sm_130", 120)])
def test_a_gpu_that_is_not_in_our_table_is_taken_for_a_small_relative(arch, relative):
    assert Gpu.named(arch).shared_bytes == Gpu(relative).shared_bytes
    assert make_plan(lookup("Gather", [1], True)[0], Gpu.named(arch), Options()).choices


def test_work_in_a_child_gives_its_result_or_its_error():
    assert in_child(os.getppid) == os.getpid()
    assert in_child(functools.partial(print, "noise")) is None
    with pytest.raises(Int8CudaError, match="unknown GPU"):
        in_child(functools.partial(Gpu.named, "none"))
