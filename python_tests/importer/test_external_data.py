"""A model reads its own data files, through links too, and no others."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data

import tvm_int8cuda
from python_tests.onnx_builder import Builder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.importer.loading import load_onnx

WEIGHTS = np.arange(64 * 64, dtype="float32").reshape(64, 64)
SNAPSHOT = "cache/repository/snapshots/main/onnx"


def saved(tmp_path, folder, moves):
    """Each move leaves a link behind. Paths are from the model's folder."""
    (folder := tmp_path / folder).mkdir(parents=True)
    (folder / "data").mkdir()
    b = Builder()
    model = b.model(b.MatMul(b.input(b.normal(2, 64)), WEIGHTS))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="data/w")
    for old, new in moves.items():
        target = (folder / new).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        (folder / old).rename(target)
        (folder / old).symlink_to(target)
    return folder / "m.onnx"


BLOBS = {"m.onnx": "../../../blobs/0", "data/w": "../../../blobs/1"}
OWN = {
    "a link inside the folder": ("model", {"data/w": "other"}),
    "links to another copy": ("model", {"m.onnx": "../real/m.onnx", "data": "../real/data"}),
    "a hub's cache": (SNAPSHOT, BLOBS),
    "a hub's shared blobs": (SNAPSHOT, BLOBS | {"../../../blobs/1": "../../../../blobs/ab/ab12"}),
}
FOREIGN = {
    "a link to a file": ("model", {"data/w": "../secret"}),
    "a link to a folder": ("model", {"data": "../secrets"}),
    "two links": ("model", {"data/w": "other", "other": "../secret"}),
    "beside a linked model": ("model", {"m.onnx": "../m.onnx", "data/w": "../secret"}),
    "out of a hub's blobs": (SNAPSHOT, BLOBS | {"../../../blobs/1": "../../../../token"}),
}


@pytest.mark.parametrize("name", OWN)
def test_its_own_data_is_read(tmp_path, name):
    (weights,) = load_onnx(saved(tmp_path, *OWN[name])).graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights), WEIGHTS)


@pytest.mark.parametrize("name", FOREIGN)
def test_a_link_to_any_other_file_is_refused(tmp_path, name, capsys):
    path = saved(tmp_path, *FOREIGN[name])
    for read in (tvm_int8cuda.InferenceSession, tvm_int8cuda.quantize):
        with pytest.raises(Int8CudaError, match="outside the model's folder"):
            read(path)
    assert main(["verify", str(path), "--device", "cpu"])
    assert "outside the model's folder" in capsys.readouterr().err


def test_a_model_in_memory_reads_nothing_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret").write_bytes(WEIGHTS.tobytes())
    b, tensor = Builder(), onnx.numpy_helper.from_array(WEIGHTS)
    set_external_data(tensor, "secret")
    tensor.ClearField("raw_data")
    with pytest.raises(Int8CudaError, match="not loaded"):
        load_onnx(b.model(b.Constant(value=tensor)))
