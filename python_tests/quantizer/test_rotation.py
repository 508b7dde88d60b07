"""The default recipe for transformers: the same function, fixed scales, and few launches."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

import tvm_int8cuda
from python_tests.onnx_builder import Builder as ModelBuilder
from python_tests.quantizer.float_models import kept, output_of, sentences, transformer
from tvm_int8cuda import Int8CudaError, quantize
from tvm_int8cuda.cli import main
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.quantizer import quantize_model
from tvm_int8cuda.quantizer.layers import find_sites
from tvm_int8cuda.quantizer.prepare import read_float_model
from tvm_int8cuda.quantizer.recipe import Builder
from tvm_int8cuda.quantizer.rotation.bases import BLOCK, stream_rotation
from tvm_int8cuda.support.gpu import Gpu

WIDTH, HEADS, INNER, WORDS = 64, 4, 512, 50
SAMPLES, UNSEEN = sentences(24), sentences(8, seed=1)


@dataclasses.dataclass(frozen=True)
class Spelling:
    """One of the ways in which models and exporters write an encoder."""

    pre_norm: bool = False
    norm: str = "operator"  # or "written out", or "rms"
    merged: bool = False  # Q, K and V are one layer
    kv_heads: int = HEADS
    layer_scale: bool = False
    also_returns: str = ""  # "v", "sum" or "activation"
    loud_neuron: float = 0  # what token 1 makes of one neuron
    pools: bool = False
    loud_stream: float = 1  # a factor on the feed-forwards' outputs
    hears: bool = False  # it takes floats, of which only those far from 0 move it


def encoder(s, seed=0):
    b, size, extra = ModelBuilder(seed, opset=17), WIDTH // HEADS, {}
    ids, mask = (
        b.input(np.ones((1, 1), "int64"), name, ("batch", "seq"))
        for name in ("input_ids", "attention_mask")
    )
    real = b.Cast(mask, to=TensorProto.FLOAT)
    hidden_keys = b.Mul(b.Sub(1.0, b.Unsqueeze(real, [1, 2])), -1e30)

    def dense(x, weights):
        return b.Add(b.MatMul(x, weights), b.normal(weights.shape[1], size=0.2))

    def matrix(k, n):
        return b.normal(k, n, size=k**-0.5)

    def norm(x):
        gamma, beta = 1 + b.normal(WIDTH, size=0.2), b.normal(WIDTH, size=0.2)
        if s.norm == "operator":
            return b.LayerNormalization(x, gamma, beta)
        x = (
            b.Cast(x, to=TensorProto.FLOAT)
            if s.norm == "rms"
            else b.Sub(x, b.ReduceMean(x, axes=[-1]))
        )
        root = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), axes=[-1]), 1e-6))
        if s.norm == "rms":
            return b.Mul(gamma, b.Mul(x, b.Div(1.0, root)))
        return b.Add(b.Mul(b.Div(x, root), gamma), beta)

    def heads(x, count):
        x = b.Transpose(b.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])
        if count == HEADS:
            return x
        repeated = b.Expand(b.Unsqueeze(x, [2]), [1, 1, HEADS // count, 1, 1])
        return b.Reshape(repeated, [0, HEADS, -1, size])

    def attend(x):
        counts = HEADS, s.kv_heads, s.kv_heads
        widths = [size * count for count in counts]
        if s.merged:
            parts = b.Split(dense(x, matrix(WIDTH, sum(widths))), widths, axis=-1, outputs=3)
        else:
            parts = [dense(x, matrix(WIDTH, width)) for width in widths]
        q, k, v = map(heads, parts, counts)
        extra["v"] = v
        scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), size**-0.5)
        context = b.MatMul(b.Softmax(b.Add(scores, hidden_keys)), v)
        context = b.Reshape(b.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        return dense(context, matrix(WIDTH, WIDTH))

    def feed_forward(x):
        up, down = matrix(WIDTH, INNER), matrix(INNER, WIDTH) / 2
        up[9, 0], down[0] = s.loud_neuron / 8, down[0] * (10 if s.loud_neuron else 1)
        y = dense(x, up)
        extra["activation"] = y = b.Mul(b.Mul(y, 0.5), b.Add(b.Erf(b.Div(y, 2**0.5)), 1.0))
        return dense(y, down * s.loud_stream)

    table = b.normal(WORDS, WIDTH)
    table[:, 9], table[1, 9] = -3, 60
    x = b.Gather(table, ids)
    if s.hears:
        b.inputs[0] = helper.make_tensor_value_info(ids, TensorProto.FLOAT, ["batch", "seq", WIDTH])
        b.nodes.pop()
        x = b.Add(b.Sub(ids, b.Clip(ids, -6.0, 6.0)), b.normal(WIDTH))
    for block in (attend, feed_forward) * 2:
        normal = norm(x)
        change = b.Mul(block(normal), b.normal(WIDTH)) if s.layer_scale else block(normal)
        x = b.Add(change, x if s.pre_norm else normal)
        extra.setdefault("sum", x)
    y = b.ReduceSum(b.Mul(norm(x), b.Unsqueeze(real, [2])), [1], keepdims=0) if s.pools else norm(x)
    model = b.model(y, *filter(None, [extra.get(s.also_returns)]))
    for output in model.graph.output:
        output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    return model


SPELLINGS = [
    Spelling(),
    Spelling(norm="written out", merged=True),
    Spelling(pre_norm=True, layer_scale=True),
    Spelling(pre_norm=True, norm="rms", kv_heads=2),
    Spelling(merged=True, kv_heads=1),
]


def calibrated(floats):
    net = read_float_model(floats)
    sites = find_sites(net)
    builder = Builder(net, sites)
    builder.calibrate([SAMPLES], sites)
    return builder, sites


def outputs(model, feeds=UNSEEN):
    return onnxruntime_session(model).run(None, feeds)


def launches(int8, shapes="batch=64,seq=12", **options):
    return [k["op"] for k in tvm_int8cuda.inspect(int8, shapes, **options)["kernels"]]


def test_the_rotation_is_orthogonal_flat_and_keeps_the_mean():
    matrix = stream_rotation()
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(BLOCK), atol=1e-6)
    np.testing.assert_allclose(matrix.sum(0), 1, atol=1e-6)
    assert np.abs(matrix).max() < 0.25


@pytest.mark.parametrize("also_returns", ["", "v", "sum", "activation"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_rewritten_float_model_gives_the_same_results(spelling, also_returns):
    floats = encoder(dataclasses.replace(spelling, also_returns=also_returns))
    builder, sites = calibrated(floats)
    attention_outputs = sites[1::4]
    assert all(map(builder.is_rotated, sites[::2]))
    assert list(map(builder.is_rotated, attention_outputs)) == [True, also_returns != "v"]
    for have, want in zip(outputs(builder.build({}).to_proto()), outputs(floats), strict=True):
        np.testing.assert_allclose(have, want, 5e-3, 1e-2)  # the mixing matrices are fp16


@pytest.mark.parametrize("seed", range(4))
def test_any_site_can_be_made_more_precise(seed):
    floats, rng = encoder(SPELLINGS[seed], seed), np.random.default_rng(seed)
    builder, sites = calibrated(floats)
    kinds = ["token", "float", "rotated"]
    precisions = {site: kinds[rng.integers(2 + builder.is_rotated(site))] for site in sites}
    int8 = builder.build(precisions).to_proto()
    want = output_of(floats, UNSEEN)
    assert cosine(output_of(int8, UNSEEN), want) > 0.999
    (ours,) = make_plan(int8, Gpu(90), Options("batch=8,seq=12")).run_reference(UNSEEN).values()
    assert cosine(ours[UNSEEN["attention_mask"] > 0], want) > 0.999


def test_loud_channels_need_no_samples():
    floats = transformer(2, loudness=60)
    default, token = (quantize(floats, scales=each, min_cosine=0) for each in (None, "token"))
    assert 1 - kept(default, floats, UNSEEN) < 0.2 * (1 - kept(token, floats, UNSEEN))
    assert "fixed scales come from the weights and from made-up inputs" in default.doc_string


def test_a_loud_neuron_is_split_and_keeps_its_whole_range():
    floats = encoder(Spelling(loud_neuron=60))
    feeds = UNSEEN | {"input_ids": np.where(np.arange(12) == 0, 1, UNSEEN["input_ids"])}
    int8, report = quantize_model(floats)
    assert report["layers"] == {"rotated": 12}
    assert (WIDTH, INNER + 128) in {tuple(x.dims) for x in int8.graph.initializer}
    (have,), (want,) = outputs(int8, feeds), outputs(floats, feeds)
    assert cosine(have[:, 0], want[:, 0]) > 0.999 and cosine(have[:, 1], want[:, 1]) > 0.999


def test_made_up_inputs_fix_no_scale_after_a_pre_norm_activation():
    assert quantize_model(encoder(Spelling(pre_norm=True)))[1]["layers"] == {
        "rotated": 10,
        "token": 2,
    }


def test_a_model_that_noise_does_not_stir_keeps_room_for_real_inputs():
    floats, sound = encoder(Spelling(hears=True)), ModelBuilder().normal(8, 12, WIDTH, size=20)
    int8, report = quantize_model(floats, min_cosine=0)
    assert report["layers"] == {"rotated": 10, "token": 2}
    feeds = UNSEEN | {"input_ids": sound}
    assert cosine(output_of(int8, feeds), output_of(floats, feeds)) > 0.999


@pytest.mark.parametrize("arch", ["sm_75", "sm_89", "sm_90"])
@pytest.mark.parametrize("spelling", SPELLINGS[:4])
def test_no_rotation_and_no_quantizer_costs_a_launch(spelling, arch):
    floats = encoder(spelling)
    ours = launches(quantize(floats), arch=arch)
    assert "quantize" not in ours
    assert sum(op.startswith("gemm") for op in ours) <= 8
    assert ours.count("generated") == launches(quantize(floats, scales="token")).count("generated")


OPTIONS = [
    {"max_shapes": "batch=40,seq=32"},
    {"max_shapes": "batch=40,seq=32", "arch": "sm_89"},
    {"shapes": "batch=8,seq=12"},
    {"shapes": "batch=1,seq=1"},
    {"shapes": "batch=8,seq=12", "float": "fp32"},
    {"shapes": "batch=8,seq=12", "backends": "cublas"},
]


@pytest.mark.parametrize(
    ("on_gpu", "options"),
    [*((False, each) for each in OPTIONS), pytest.param(True, OPTIONS[0], marks=pytest.mark.gpu)],
    ids=str,
)
@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_plan_agrees_with_onnxruntime(on_gpu, pre_norm, options):
    int8, options = quantize(encoder(Spelling(pre_norm=pre_norm, pools=True))), dict(options)
    feeds = {k: x[:1, :1] for k, x in UNSEEN.items()} if "seq=1'" in str(options) else UNSEEN
    if on_gpu:
        run = tvm_int8cuda.compile(int8, **options)
    else:
        plan = make_plan(int8, Gpu(int(options.pop("arch", "sm_90")[3:])), Options(**options))
        assert plan.graph.packing or "max_shapes" not in options
        run = plan.run_reference
    assert cosine(*run(feeds).values(), *outputs(int8, feeds)) > 0.9995


def test_a_stream_that_may_pass_fp16_leaves_the_rotation_in_fp32():
    int8 = quantize(encoder(Spelling(pre_norm=True, loud_stream=3000)))
    problems = [
        k.get("problem", "") for k in tvm_int8cuda.inspect(int8, "batch=8,seq=12")["kernels"]
    ]
    assert any("x 32 x 32 float32*float32" in each for each in problems)


def dynamic_file(floats, folder, **options):
    onnx.save(floats, folder / "float.onnx")
    quantization.quantize_dynamic(folder / "float.onnx", folder / "dynamic.onnx", **options)
    return folder / "dynamic.onnx"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "weight_type": quantization.QuantType.QUInt8},
        {"per_channel": True, "extra_options": {"MatMulConstBOnly": False}},
    ],
    ids=["plain", "uint8 by channel", "attention too"],
)
def test_a_dynamically_quantized_file_is_rewritten_and_gains(options, tmp_path):
    floats = transformer(2, loudness=20)
    path = dynamic_file(floats, tmp_path, op_types_to_quantize=["MatMul"], **options)
    int8, report = quantize_model(path)
    assert report["layers"] == {"rotated": 12} and "int8 already" in int8.doc_string
    want = output_of(floats, UNSEEN)
    assert kept(int8, floats, UNSEEN) > cosine(output_of(onnx.load(path), UNSEEN), want)


@pytest.mark.parametrize("fused", [False, True])
def test_a_dynamic_product_becomes_its_float_form(fused):
    b = ModelBuilder(opset=17)
    x, weights = b.input(b.normal(5, 32)), b.bytes((32, 16), "uint8")
    scales, zeros, bias = np.abs(b.normal(16, size=0.01)), b.bytes(16, "uint8"), b.normal(16)
    if fused:
        y = b.DynamicQuantizeMatMul(x, weights, scales, zeros, bias, domain="com.microsoft")
    else:
        values, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
        sums = b.MatMulInteger(values, weights, zero, zeros)
        y = b.MatMulIntegerToFloat(
            values, weights, scale, scales, zero, zeros, bias, domain="com.microsoft"
        )
        y = b.Sub(
            b.Add(y, y),
            b.Add(b.Mul(b.Mul(b.Cast(sums, to=TensorProto.FLOAT), scale), scales), bias),
        )
    want = b.feeds[x] @ ((weights.astype("float32") - zeros) * scales) + bias
    (have,) = outputs(read_float_model(b.model(y)).to_proto(), b.feeds)
    np.testing.assert_allclose(have, want, 1e-4, 1e-4)


def test_a_product_that_lacks_its_scale_is_not_taken_for_a_dynamic_one():
    b = ModelBuilder(opset=17)
    values, _, zero = b.DynamicQuantizeLinear(b.input(b.normal(5, 32)), outputs=3)
    sums = b.MatMulInteger(values, b.bytes((32, 16), "int8"), zero)
    with pytest.raises(Int8CudaError, match="cannot be rewritten"):
        quantize(b.model(b.Mul(b.Cast(sums, to=TensorProto.FLOAT), 0.1)))


def test_inspect_suggests_rewriting_only_a_dynamic_file(tmp_path, capsys):
    path = dynamic_file(transformer(), tmp_path)
    onnx.save(quantize(path), tmp_path / "rewritten.onnx")
    for file, suggests in (path, True), (tmp_path / "rewritten.onnx", False):
        main(["inspect", str(file), "--shapes", "batch=2,seq=12"])
        assert ("tvm-int8cuda quantize" in capsys.readouterr().out) == suggests
