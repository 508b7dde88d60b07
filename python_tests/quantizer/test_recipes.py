"""What `quantize` writes: standard ONNX that is close to the float model, and that fuses."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import tvm_int8cuda
from python_tests.quantizer.float_models import (
    images,
    kept,
    output_of,
    residual_network,
    sentences,
    transformer,
)
from tvm_int8cuda import Int8CudaError, quantize
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.quantizer import quantize_model
from tvm_int8cuda.quantizer.layers import find_sites
from tvm_int8cuda.quantizer.prepare import read_float_model
from tvm_int8cuda.quantizer.recipe import Builder
from tvm_int8cuda.support.gpu import Gpu

SAMPLES, UNSEEN = sentences(24), sentences(8, seed=1)
SHAPES = "batch=8,seq=12"


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize(
    ("scales", "samples"), [(None, None), ("token", SAMPLES), ("static", SAMPLES)]
)
def test_a_transformer_stays_close_and_fuses(scales, samples, pre_norm):
    floats = transformer(pre_norm=pre_norm, opset=18 if pre_norm else 17)
    int8, report = quantize_model(floats, samples, scales=scales)
    default = {"rotated": 6} | ({"token": 1} if pre_norm else {})
    assert report["layers"] == ({scales: 6 + pre_norm} if scales else default)
    assert 0.999 < kept(int8, floats, UNSEEN) < 1 - 1e-6
    assert report["made_up"] == (samples is None) == ("made-up" in int8.doc_string)

    plan = tvm_int8cuda.inspect(int8, SHAPES)
    assert plan["int8_ops_offloaded"] == plan["int8_ops"] == 6 + pre_norm
    assert sum("int8*int8" in k.get("problem", "") for k in plan["kernels"]) == 4
    (ours,) = make_plan(int8, Gpu(90), Options(SHAPES)).run_reference(UNSEEN).values()
    assert cosine(ours[UNSEEN["attention_mask"] > 0], output_of(int8, UNSEEN)) > 0.9995


@pytest.mark.parametrize("scales", ["token", "static"])
def test_smoothing_that_cannot_fold_costs_no_launch(scales):
    quiet, loud = (quantize(transformer(loudness=gain), SAMPLES, scales=scales) for gain in (1, 60))
    assert len(loud.graph.node) > len(quiet.graph.node)
    launches = [
        [k["op"] for k in tvm_int8cuda.inspect(m, SHAPES)["kernels"]] for m in (quiet, loud)
    ]
    assert launches[0] == launches[1]


def test_a_convolutional_network_gets_static_scales_and_stays_in_bytes():
    floats = residual_network()
    int8, report = quantize_model(floats, images(16))
    assert report["layers"] == {"static": 5}
    assert kept(int8, floats, images(4, seed=1)) > 0.999
    ops = [k["op"] for k in tvm_int8cuda.inspect(int8, "batch=4")["kernels"]]
    assert ops[ops.index("conv2d") :][:5] == ["conv2d", "max_pool", "conv2d", "conv2d", "conv2d"]


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("scales", ["token", "static"])
def test_samples_tame_loud_channels(scales, pre_norm):
    floats = transformer(loudness=60, pre_norm=pre_norm)
    plain, smoothed = (
        quantize(floats, scales="token", min_cosine=0),
        quantize(floats, SAMPLES, scales=scales, min_cosine=0),
    )
    assert 1 - kept(smoothed, floats, UNSEEN) < 0.5 * (1 - kept(plain, floats, UNSEEN))


@pytest.mark.parametrize(
    ("floats", "feeds"),
    [
        (transformer(2, loudness=30), SAMPLES),
        (transformer(2, loudness=30, pre_norm=True), SAMPLES),
        (residual_network(), images(4)),
    ],
    ids=["post-norm", "pre-norm", "convolutions"],
)
def test_folded_smoothing_changes_no_result(floats, feeds):
    net = read_float_model(floats)
    builder = Builder(net, find_sites(net))
    builder.calibrate([feeds])
    smoothed = builder.build({}).to_proto()
    assert any("smoothed" in node.output[0] for node in smoothed.graph.node)
    np.testing.assert_allclose(output_of(smoothed, feeds), output_of(floats, feeds), 1e-3, 1e-3)


@pytest.mark.parametrize("scales", ["token", "static"])
def test_padded_positions_count_in_no_statistic(scales):
    other = SAMPLES | {"input_ids": np.where(SAMPLES["attention_mask"], SAMPLES["input_ids"], 7)}
    first, second = (quantize(transformer(), each, scales=scales) for each in (SAMPLES, other))
    assert first == second


def _compiled(int8, device):
    if device == "onnxruntime":
        return lambda feeds: output_of(int8, feeds)
    if device == "cuda":
        run = tvm_int8cuda.compile(int8, SHAPES)
    else:
        run = make_plan(int8, Gpu(90), Options(SHAPES)).run_reference
    return lambda feeds: next(iter(run(feeds).values()))[feeds["attention_mask"] > 0]


@pytest.mark.parametrize("scales", [None, "token", "static"])
@pytest.mark.parametrize(
    "device", ["onnxruntime", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_sentence_does_not_depend_on_its_batch(scales, device):
    floats = transformer(loudness=5)
    run, others = _compiled(quantize(floats, SAMPLES, scales=scales), device), sentences(8, seed=2)
    mixed = {name: np.concatenate([others[name][1:], UNSEEN[name][:1]]) for name in UNSEEN}
    length = UNSEEN["attention_mask"][0].sum()
    np.testing.assert_array_equal(run(UNSEEN)[:length], run(mixed)[-length:])
    assert cosine(run(UNSEEN), output_of(floats, UNSEEN)) > 0.999


def test_a_target_makes_the_sensitive_layers_precise_and_names_them():
    floats = transformer(2, loudness=300)
    before = quantize_model(floats, SAMPLES, scales="static")[1]["cosine"]
    target = 1 - (1 - before) / 3
    int8, report = quantize_model(floats, SAMPLES, scales="static", min_cosine=target)
    assert kept(int8, floats, UNSEEN) >= target
    assert report["layers"]["static"] and report["made_precise"]
    assert all(label in int8.doc_string for label in report["made_precise"])
    assert not quantize_model(floats, SAMPLES, scales="static", min_cosine=0.5)[1]["made_precise"]


def test_a_target_out_of_reach():
    with pytest.raises(Int8CudaError, match=r"out of reach.*Lower min_cosine="):
        quantize(transformer(), SAMPLES, min_cosine=1)


def test_the_cosine_comes_from_samples_that_calibration_did_not_see():
    samples = images(8)
    samples["image"][1] *= 30
    report = quantize_model(residual_network(), samples, min_cosine=0)[1]
    assert (report["calibrated_on"], report["measured_on"]) == (6, 2)
    assert report["least_cosine"] < 0.98  # it clips


def test_an_fp16_model_keeps_its_interface():
    model = residual_network()
    for tensor in model.graph.initializer:
        halves = numpy_helper.to_array(tensor).astype("float16")
        tensor.CopyFrom(numpy_helper.from_array(halves, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    int8, feeds = quantize(model, images(16)), {"image": images(4, 1)["image"].astype("float16")}
    assert (int8.graph.input, int8.graph.output) == (model.graph.input, model.graph.output)
    assert kept(int8, model, feeds) > 0.999


def test_external_data_and_an_old_opset(tmp_path):
    old = residual_network()
    old.opset_import[0].version = 11
    onnx.save(old, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert kept(quantize(tmp_path / "m.onnx", images(16)), residual_network(), images(4)) > 0.999


def test_memory_does_not_grow_with_the_samples(tmp_path):
    peaks = []
    for count in 200, 200, 1400:  # the first one imports
        np.savez(tmp_path / "in.npz", **images(count))
        tracemalloc.start()
        quantize(residual_network(), tmp_path / "in.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < images(1200)["image"].nbytes / 4


def test_the_model_given_is_not_changed():
    floats = residual_network()
    quantize(floats, images(4))
    assert floats == residual_network()


@pytest.mark.parametrize(("name", "phrase"), [("nowhere", "nothing computes"), (None, "cycle")])
def test_a_damaged_graph(name, phrase):
    model = residual_network()
    model.graph.node[0].input[0] = name or model.graph.output[0].name
    with pytest.raises(Int8CudaError, match=f"damaged.*{phrase}"):
        quantize(model, images(4))


def test_only_quantizing_needs_onnx_ir():
    program = """
import sys
sys.modules["onnx_ir"] = None
import tvm_int8cuda.api, tvm_int8cuda.cli
sys.exit(tvm_int8cuda.cli.main(["quantize", "float.onnx", "-o", "int8.onnx"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr == "error: this needs onnx-ir. Run: pip install onnx-ir\n"
