"""Machines with several toolkits, an old driver or a new glibc, and what pip may install."""

import platform
import re
from pathlib import Path

import onnx
import pytest

from python_tests.onnx_builder import encoder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.driver import environment
from tvm_int8cuda.support import gpu
from tvm_int8cuda.toolchain import build, locate
from tvm_int8cuda.tuning import worker

ARCHES = {"12.4": (70, 75, 90), "13.0": (75, 90, 120), "13.2": (75, 90, 120)}
PYPROJECT = (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Pretends to be one whose toolkits only say what they are."""

    def toolkit(version):
        root = tmp_path / version
        (root / "bin").mkdir(parents=True), (root / "lib").mkdir()
        (root / "lib/libcudart_static.a").touch()
        listed = " ".join(f"compute_{arch}" for arch in ARCHES[version])
        (root / "bin/nvcc").write_text(f"#!/bin/sh\necho V{version}.1 {listed}\n")
        (root / "bin/nvcc").chmod(0o755)
        return root

    def pretend(system=(), wheels=(), driver=(13, 0), glibc="2.36"):
        for roots, versions in (("_system_roots", system), ("_wheel_roots", wheels)):
            monkeypatch.setattr(locate, roots, [*map(toolkit, versions)].copy)
        for module in (locate, environment):
            monkeypatch.setattr(module, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))

    monkeypatch.delenv("TVM_INT8CUDA_TOOLKIT", raising=False)
    locate.find_toolkit.cache_clear()
    yield pretend
    locate.find_toolkit.cache_clear()


@pytest.mark.parametrize(
    ("how", "arch", "chosen"),
    [
        ({"system": ["12.4"], "wheels": ["13.2"]}, 90, "12.4"),
        ({"system": ["12.4"], "wheels": ["13.2"]}, 120, "13.2"),
        ({"system": ["13.0", "12.4"]}, 70, "12.4"),
        ({"system": ["13.0", "12.4"], "driver": (12, 8)}, 90, "12.4"),
        ({"system": ["13.0"], "wheels": ["13.2"], "glibc": "2.42"}, 90, "13.2"),
        ({"system": ["12.4"], "wheels": ["13.0"], "glibc": "2.41"}, 90, "13.0"),
        ({"system": ["13.0"], "glibc": "2.42"}, 90, "13.0"),
    ],
    ids=str,
)
def test_the_first_toolkit_that_suits_is_chosen(how, arch, chosen, machine):
    machine(**how)
    assert build.Unit("", arch).toolkit.name == f"CUDA {chosen}"


@pytest.mark.parametrize(("has", "arch", "cure"), [("12.4", 120, "pip"), ("13.0", 70, "CUDA 12")])
def test_no_toolkit_knows_the_gpu(has, arch, cure, machine):
    machine(system=[has])
    with pytest.raises(Int8CudaError, match=f"cannot compile for sm_{arch}.*{cure}"):
        build.compile_unit(build.Unit("", arch))


def test_a_clash_with_glibc_names_its_cure(tmp_path):
    said = "bits/mathcalls.h(206): error: exception specification is incompatible with rsqrt"
    with pytest.raises(Int8CudaError, match=r"glibc.*pip install") as raised:
        build.run_tool(["sh", "-c", f"echo '{said}'; exit 1"], tmp_path)
    assert not isinstance(raised.value, build.ToolError)  # which the tuner would record


@pytest.mark.parametrize("command", ["env", "tune m.onnx --shapes batch=2,seq=9 --records r.jsonl"])
def test_an_old_driver_is_an_error(command, machine, monkeypatch, tmp_path, capsys):
    machine(wheels=["13.2"], driver=(12, 8))
    monkeypatch.setattr(gpu, "devices", lambda: (gpu.Device("a card", gpu.Gpu(90)),))
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(layers=1)[0], "m.onnx")
    assert main(command.split()) == 1
    assert "driver is too old: it is for CUDA 12.8" in capsys.readouterr().err
    assert not Path("r.jsonl").exists()


def test_a_workers_old_driver_is_not_the_candidates_fault(monkeypatch):
    def run(*_, **__):
        raise RuntimeError("CUDA driver version is insufficient for CUDA runtime version")

    monkeypatch.setattr(worker, "_case", lambda problem: ({}, {}))
    monkeypatch.setattr(worker.harness, "run", run)
    outcome = worker._measure(Path(), None, None, None, 1)
    assert (outcome.status, "too old" in outcome.detail) == ("unreachable", True)


def test_any_cuda_13_may_be_installed():
    pins = re.findall(r'"(cuda-toolkit\[.*?\]|nvidia-cublas|nvidia-cuda-nvrtc)(.*?)"', PYPROJECT)
    assert {versions for _, versions in pins} == {"==13.*"}
    assert not any("toolkit" in name and "cublas" in name for name, _ in pins)


def test_only_the_tests_install_cudnn_itself():
    """Its files have the same paths as those of the wheel that PyTorch for CUDA 12 needs."""
    assert re.findall(r"^(\w*).*nvidia-cudnn", PYPROJECT, re.MULTILINE) == ["test"]
