"""What users stored with a release opens in every later one. Never make these files again.

Commit d8dc721 wrote them. In the compiled one, only the build folder's name was changed.
"""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest

import tvm_int8cuda
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.problems import serial
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu, devices

HERE = Path(__file__).parent
RECORDS = HERE / "records_format_1.jsonl"
STORED = [json.loads(line) for line in RECORDS.read_text().splitlines()]


@pytest.mark.filterwarnings("ignore:.*another GPU")
@pytest.mark.parametrize(
    "record", STORED, ids=lambda r: f"{r['problem']['is']}-{r['config']['kind']}"
)
def test_a_record_of_each_problem_and_config_kind_applies(record):
    choice = Strategy(Gpu(90), records=RECORDS).choose(serial.decode(record["problem"]))
    (variant,) = choice.variants
    assert (choice.backend.name, variant.origin) == (record["backend"], "tuning records")
    assert record["config"].items() <= variant.config.to_json().items()


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "m.so"
    path.write_bytes(lzma.decompress((HERE / "compiled_format_1.so.xz").read_bytes()))
    return tvm_int8cuda.load(path)


def test_a_compiled_file_loads(model):
    assert (model.inspect()["arch"], model.inspect()["int8_ops_offloaded"]) == ("sm_90", 8)


@pytest.mark.gpu
def test_a_compiled_file_runs(model):
    if devices()[0].gpu != Gpu(90):
        pytest.skip("needs sm_90")
    inputs = dict(np.load(HERE / "compiled_format_1.npz"))
    expected = inputs.pop("expected")
    for _ in range(3):  # without a CUDA graph, capturing it, and replaying it
        (got,) = model(inputs).values()
        assert cosine(got, expected) > 0.999
