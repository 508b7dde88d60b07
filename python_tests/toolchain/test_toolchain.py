"""The cache, the toolkit from NVIDIA's wheels, and what the compiler makes of our kernels."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from python_tests.kernel_cases import CASES
from tvm_int8cuda.support import gpu
from tvm_int8cuda.toolchain import locate
from tvm_int8cuda.toolchain.build import ToolError, Unit, compile_unit
from tvm_int8cuda.toolchain.cache import cached


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_INT8CUDA_CACHE", str(tmp_path / "a cache"))
    return []


def entry(builds):
    def build(path):
        builds.append(path)
        time.sleep(0.05)
        path.write_text("whole")

    return cached("entry.o", build)


def test_concurrent_users_build_an_entry_once(builds):
    texts = ThreadPoolExecutor(8).map(lambda _: entry(builds).read_text(), range(8))
    assert list(texts) == ["whole"] * 8
    assert len(builds) == 1


def test_a_damaged_entry_is_built_again(builds):
    entry(builds).write_text("wh")
    assert entry(builds).read_text() == "whole"
    assert len(builds) == 2


def test_a_failed_build_leaves_no_entry(builds, tmp_path):
    with pytest.raises(ToolError, match="nonsense"):
        compile_unit(Unit("nonsense", 80))
    assert not list(tmp_path.rglob("*.o"))


def test_the_wheels_serve_where_the_system_has_no_toolkit(builds, monkeypatch):
    monkeypatch.setattr(locate, "_system_roots", list)
    toolkit = locate.find_toolkit.__wrapped__()
    assert "nvidia" in toolkit.nvcc.parts
    monkeypatch.setattr("tvm_int8cuda.toolchain.build.find_toolkit", lambda arch: toolkit)
    assert compile_unit(CASES[0].unit()).stat().st_size


def machine_code(path):
    folders = [str(Path(folder, "nvidia/cu13/bin")) for folder in sys.path]
    search = os.pathsep.join([*folders, os.environ["PATH"]])
    command = [shutil.which("cuobjdump", path=search), "-sass", path]
    return subprocess.check_output(command, env=os.environ | {"PATH": search}, text=True)


@pytest.mark.parametrize(
    ("words", "instructions"),
    [
        (("cutlass sm_90", "gelu > int8", "ping_pong"), ["IGMMA", "UTMALDG", "MUFU.TANH"]),
        (("cutlass sm_90", "3x3", "split=4"), ["IGMMA", "IM2COL"]),
        (("cutlass sm_80", "uint8*int8"), ["IMMA.16832.U8.S8", "LDGSTS"]),
        (("cutlass sm_75", "int8*uint8"), ["IMMA.8816.S8.U8"]),
        (("cutlass sm_90", "alignment=1"), ["IMMA"]),
        (("attention sm_75", " int8"), ["IMMA.8816"]),
        (("attention sm_75", "float16"), ["HMMA.1688"]),
        (("tensorcore", "stages=3"), ["IMMA", "LDGSTS"]),
        (("tensorcore", "fragment_m=8"), ["IMMA"]),
        (("tensorcore", "residual > relu"), ["IMMA"]),
        (("dp4a", "uint8*int8"), ["IDP.4A.U8.S8"]),
        (("cublas", "uint8*uint8"), ["IDP.4A"]),
        (("cudnn", "uint8"), ["stage_image_kernel"]),
        (("norm sm_90", "table"), ["SHFL"]),
        (("quantize sm_90",), ["REDUX"]),
    ],
    ids=lambda value: " ".join(value),
)
def test_kernels_compile_to_the_instructions_that_they_are_meant_to_use(words, instructions):
    case = next(case for case in CASES if all(word in str(case) for word in words))
    code = machine_code(compile_unit(case.unit()))
    assert [each for each in instructions if each not in code] == []


def test_finding_the_toolkit_does_not_start_cuda(monkeypatch):
    """A process that has started it cannot use it after a fork, and TVM's RPC servers fork."""
    driver = mock.Mock(cuDriverGetVersion=lambda version: 0)
    monkeypatch.setattr(gpu, "_driver", lambda: driver)
    gpu.devices.cache_clear()
    assert locate.find_toolkit.__wrapped__().nvcc.exists()
    driver.cuInit.assert_not_called()


def test_the_cache_drops_what_was_used_longest_ago(builds, monkeypatch):
    monkeypatch.setenv("TVM_INT8CUDA_CACHE_MIB", "2")

    def large(name):
        return cached(name, lambda path: path.write_bytes(bytes(900_000)))

    used, unused = large("used.o"), large("unused.o")
    (foreign := used.with_name("notes.txt")).write_bytes(bytes(3 << 20))
    for age, path in enumerate((foreign, used, unused)):
        os.utime(path, (age, age))
    large("used.o")
    new = large("new.o")
    assert [path.exists() for path in (used, unused, new, foreign)] == [True, False, True, True]


def test_a_kernel_asserts_its_preconditions():
    unit = CASES[0].unit()
    source, changes = re.subn(r"kStages = \d+", "kStages = 1", unit.source)
    assert changes == 1
    with pytest.raises(ToolError, match="static assertion"):
        compile_unit(dataclasses.replace(unit, source=source))
