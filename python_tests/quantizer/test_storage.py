"""The int8 file is small, and compiles as if it were not."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tvm_int8cuda
from python_tests.onnx_builder import Builder
from python_tests.quantizer.float_models import output_of, transformer
from tvm_int8cuda import quantize
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.quantizer import quantize_model, search, storage


def matrices(model):
    arrays = map(numpy_helper.to_array, model.graph.initializer)
    return sorted((x.dtype.name, x.size) for x in arrays if x.size > 2000)


def launches(int8):
    return [(k["op"], k.get("problem")) for k in tvm_int8cuda.inspect(int8, "n=2")["kernels"]]


def embedded(b, table):
    ids = b.input(b.rng.integers(0, len(table), (40, 9)), "ids", ["n"])
    x = b.Gather(stored := b.constant(table), ids)
    return stored, b.LayerNormalization(x, np.ones(64, table.dtype))


@pytest.mark.parametrize("scales", [None, "token", "static"])
def test_shared_weights_are_stored_once(scales, monkeypatch):
    b = Builder()
    x, weights = b.input(b.normal(40, 64), free=["n"]), b.normal(64, 64, size=0.1)
    for _ in range(4):  # each with its own loud channel, which smoothing would move into them
        gains = np.where(np.arange(64) == b.rng.integers(64), 5, 1).astype("float32")
        x = b.Add(x, b.MatMul(b.LayerNormalization(x, gains), weights))
    int8 = quantize(model := b.model(x), b.feeds, scales=scales)
    assert matrices(int8) == [("int8", 64 * 64)]
    assert cosine(output_of(int8, b.feeds), output_of(model, b.feeds)) > 0.995
    monkeypatch.setattr(search, "store_once", lambda net: None)
    assert launches(int8) == launches(quantize(model, b.feeds, scales=scales))


def test_a_head_that_is_the_table_is_stored_once():
    b = Builder()
    table, x = embedded(b, b.normal(1000, 64))
    model = b.model(b.MatMul(x, b.Transpose(table)))
    assert matrices(quantize(model, scales="token")) == [("int8", 64000)]


@pytest.mark.parametrize(
    ("outlier", "offset", "kind"), [(1, 0, "int8"), (300, 0, "fp16"), (1, 3000, "fp32")]
)
def test_a_table_is_as_small_as_the_measure_allows(outlier, offset, kind, monkeypatch):
    b = Builder()
    table, gains = b.normal(1000, 64) + np.float32(offset), np.ones(64, "float32")
    gains[0] = outlier
    ids = b.input(b.rng.integers(0, 1000, (40, 9)), "ids", ["n"])
    x = b.LayerNormalization(b.Div(b.Gather(table * gains, ids), gains), np.ones(64, "float32"))
    int8, report = quantize_model(model := b.model(b.MatMul(x, b.normal(64, 16))), b.feeds)
    assert report["tables"] == kind
    assert matrices(int8) == [(kind.replace("fp", "float"), 64000)]
    monkeypatch.setattr(search, "tables_of", lambda net: [])
    assert launches(int8) == launches(quantize(model, b.feeds))


def test_an_fp16_file_does_not_grow():
    b = Builder()
    x = embedded(b, b.normal(1000, 64).astype("float16"))[1]
    x = b.MatMul(x, b.normal(64, 64, size=0.1).astype("float16"))
    model = b.model(b.MatMul(x, b.normal(64, 64).astype("float16")))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    int8 = quantize(model, exclude=model.graph.node[-1].name)
    assert matrices(int8) == [("float16", 4096), ("int8", 4096), ("int8", 64000)]


def test_a_file_that_is_too_large_gets_external_data(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "MOST_INLINE_BYTES", 0)
    monkeypatch.setattr(storage, "LARGE", 1000)
    int8 = quantize(transformer())
    expected = [numpy_helper.to_array(tensor) for tensor in int8.graph.initializer]
    storage.save(int8, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size > (tmp_path / "m.onnx").stat().st_size
    for tensor, array in zip(
        onnx.load(tmp_path / "m.onnx").graph.initializer, expected, strict=True
    ):
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), array)
