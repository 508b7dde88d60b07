"""Programs written against a release keep working. Add to these tables; never change an entry."""

import inspect
import json

import onnx
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import encoder
from tvm_int8cuda.cli import main

OPTIONS = "max_shapes=None, arch=None, backends=None, records=None, float='fp16'"
SIGNATURES = {
    "compile": f"model, shapes=None, *, {OPTIONS}",
    "inspect": f"model, shapes=None, *, {OPTIONS}",
    "tune": "model, records, shapes=None, *, max_shapes=None, backends=None, float='fp16', "
    "budget=90, rpc=None, rpc_key=None",
    "load": "path, device=0",
    "target": "arch=None, *, backends=None",
    "partition_for_int8cuda": "mod, target=None, *, backends=None, records=None, float='fp16'",
    "relay_from_onnx": "model, shapes=None",
    "tuning_space": "m, n, k, *, batch=1, arch=None",
    "Model": "path, device=0",
    "Model.__call__": "self, inputs=None, /, **named",
    "Model.save": "self, path",
    "Model.inspect": "self",
}
COMPILE_FLAGS = "--shapes --max-shapes --arch --backends --records --float"
FLAGS = {
    "compile": f"{COMPILE_FLAGS} -o --output",
    "run": f"{COMPILE_FLAGS} --inputs --outputs --device",
    "inspect": f"{COMPILE_FLAGS} --json",
    "verify": f"{COMPILE_FLAGS} --inputs --device",
    "bench": f"{COMPILE_FLAGS} --inputs --profile --json",
    "tune": f"{COMPILE_FLAGS} --budget --rpc --rpc-key",
    "env": "--help",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions_take_their_released_arguments(name):
    then = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    now = inspect.signature(eval(name, {n: getattr(tvm_int8cuda, n) for n in dir(tvm_int8cuda)}))
    for place, (argument, old) in enumerate(then.items()):
        new = now.parameters[argument]
        assert (new.kind, new.default) == (old.kind, old.default)
        assert old.kind > old.POSITIONAL_OR_KEYWORD or list(now.parameters)[place] == argument
    added = [new for argument, new in now.parameters.items() if argument not in then]
    assert all(new.default is not new.empty for new in added)


def test_the_other_public_names():
    assert issubclass(tvm_int8cuda.Int8CudaError, Exception)
    assert tvm_int8cuda.__version__.count(".") == 2


@pytest.mark.parametrize("command", FLAGS)
def test_commands_take_their_released_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_inspect_has_its_released_keys(tmp_path, capsys):
    onnx.save(encoder(layers=1)[0], tmp_path / "m.onnx")
    assert (
        main(["inspect", str(tmp_path / "m.onnx"), "--max-shapes", "batch=64,seq=512", "--json"])
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert {"arch", "int8_ops", "int8_ops_offloaded", "kernels", "libraries", "notes"} <= set(
        report
    )
    assert all({"op", "backend"} <= set(kernel) for kernel in report["kernels"])
    gemm = next(k for k in report["kernels"] if k["op"] == "gemm" and "smaller_sizes" in k)
    assert {"call", "problem", "config", "config_from", "reasons", "operations", "bytes"} <= set(
        gemm
    )
    assert {"up_to", "config"} <= set(gemm["smaller_sizes"][0])
