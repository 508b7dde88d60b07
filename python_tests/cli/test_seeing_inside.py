"""`-v`, `--dump` and `inspect`."""

import json
import logging
import re

import numpy as np
import onnx
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda.cli import main
from tvm_int8cuda.driver.report_text import summary
from tvm_int8cuda.toolchain.build import Unit, compile_unit

MODEL = encoder()[0]
OPTIONS = ("m.onnx", "--shapes", "batch=2,seq=9", "--arch", "sm_90")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    return tmp_path


def test_verbose_logs_each_phase_with_its_time(capsys):
    assert main(["inspect", *OPTIONS]) == 0
    assert capsys.readouterr().err == ""
    assert main(["inspect", *OPTIONS, "-v"]) == 0
    phases = re.findall(r"^(.+): \d+\.\d\d s$", capsys.readouterr().err, re.MULTILINE)
    assert {"import", "simplify", "fuse_products", "schedule"} <= set(phases)


def test_each_nvcc_command_is_logged(caplog, monkeypatch, folder):
    monkeypatch.setenv("TVM_INT8CUDA_CACHE", str(folder / "cache"))
    with caplog.at_level(logging.INFO, "tvm_int8cuda"):
        compile_unit(Unit("int one;", 80))
    assert re.search(r"nvcc .*code=sm_80", caplog.text)


def test_dump_has_each_pass_the_module_and_the_cuda(folder):
    assert main(["compile", *OPTIONS, "-o", "m.so", "--dump", "a/dump"]) == 0
    texts = {p.name.lstrip("0123456789_"): p.read_text() for p in (folder / "a/dump").iterdir()}
    assert "= kernel(" not in texts["import.txt"]
    assert "= kernel(" in texts["fuse_products.txt"]
    assert "@R.function" in texts["relax.py"]
    sources = [text for name, text in texts.items() if name.endswith(".cu")]
    assert all(text.startswith("// nvcc ") for text in sources)
    assert sum(text.count("INT8CUDA_LAUNCHER") for text in sources) >= 5


def test_dump_in_python_and_into_a_file(folder):
    tvm_int8cuda.inspect(MODEL, "batch=2,seq=9", dump=folder / "dump")
    assert (folder / "dump/00_import.txt").exists()
    with pytest.raises(tvm_int8cuda.Int8CudaError, match="cannot make the folder"):
        tvm_int8cuda.inspect(MODEL, "batch=2,seq=9", dump="m.onnx")


@pytest.mark.parametrize("verbose", [[], ["-v"]])
def test_inspect_fits_100_columns_and_counts_repeated_layers(verbose, capsys):
    assert main(["inspect", *OPTIONS, *verbose]) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 100
    assert len(re.findall(r"^ +2  \w+ +\S+\n +projected_attention ", text, re.MULTILINE)) == 1
    assert ("config: " in text) == ("passed over" in text) == bool(verbose)


def test_launches_carry_the_models_node_names(capsys):
    assert main(["inspect", *OPTIONS, "--json"]) == 0
    kinds = {node.name: node.op_type for node in MODEL.graph.node}
    launches = json.loads(capsys.readouterr().out)["kernels"]
    assert all(launch["node"] in kinds for launch in launches)
    assert {kinds[k["node"]] for k in launches if k["op"] == "gemm"} == {"MatMul"}


def test_a_launch_on_tvms_defaults_has_its_node_too():
    b = Builder()
    x = b.fake_quantize(b.input(b.normal(4, 8)), 0.1)
    model = b.model(b.Sin(b.Softmax(x)), b.CumSum(b.Cos(x), np.int64(1)))
    nodes = {launch["node"].partition("_")[0] for launch in tvm_int8cuda.inspect(model)["kernels"]}
    assert {"Sin", "CumSum"} <= nodes


def test_notes_come_first_and_those_of_repeated_layers_are_counted():
    report = tvm_int8cuda.inspect(MODEL, "batch=2,seq=9")
    report["notes"] = [f"layer.{i} is slow" for i in range(12)]
    assert summary(report).startswith("note: layer.0 is slow (and 11 like it)\npadding is kept")
    assert summary(report, verbose=True).count("note: ") == 12
