"""The files that stored.py describes."""

import json

import pytest

import tvm_int8cuda
from python_tests.released import stored
from tvm_int8cuda.problems import serial
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu, devices

RECORDS = stored.FOLDER / "records_format_1.jsonl"
STORED = [json.loads(line) for line in RECORDS.read_text().splitlines()]
OFFLOADED = {"compiled_format_1": 8, "encoder_relax": 6, "encoder_relay": 6}


@pytest.mark.filterwarnings("ignore:.*another GPU")
@pytest.mark.parametrize(
    "record", STORED, ids=lambda r: f"{r['problem']['is']}-{r['config']['kind']}"
)
def test_a_record_of_each_problem_and_config_kind_applies(record):
    choice = Strategy(Gpu(90), records=RECORDS).choose(serial.decode(record["problem"]))
    (variant,) = choice.variants
    assert (choice.backend.name, variant.origin) == (record["backend"], "tuning records")
    assert record["config"].items() <= variant.config.to_json().items()


@pytest.mark.parametrize("name", ["compiled_format_1", "encoder_relax", "encoder_relay"])
def test_a_compiled_file_loads(name, tmp_path):
    report = stored.load(name, tmp_path).inspect()
    assert (report["arch"], report["int8_ops_offloaded"]) == ("sm_90", OFFLOADED[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "samples"),
    [("compiled_format_1", "compiled_format_1"), ("encoder_relax", "quantized_encoder")],
)
def test_a_compiled_file_runs(name, samples, tmp_path):
    if devices()[0].gpu != Gpu(90):
        pytest.skip("needs sm_90")
    stored.check_runs(stored.load(name, tmp_path), samples)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["quantized_encoder", "quantized_resnet"])
def test_a_quantized_file_runs(name, device):
    path = stored.FOLDER / f"{name}.onnx"
    report = tvm_int8cuda.inspect(
        path, max_shapes="batch=2,seq=16" if "encoder" in name else "batch=2"
    )
    assert report["int8_ops_offloaded"] == report["int8_ops"] > 0
    session = tvm_int8cuda.InferenceSession(path, device=device)
    assert stored.agreement(lambda inputs: session.run(None, inputs), name) > 0.999
