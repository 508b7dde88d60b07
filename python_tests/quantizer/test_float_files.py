"""Every kind of float file becomes int8, and whatever stays in float is named."""

import queue
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tvm_int8cuda
from python_tests.onnx_builder import Builder
from python_tests.quantizer.float_models import output_of, sentences, transformer
from tvm_int8cuda import Int8CudaError, quantize
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.quantizer import prepare, quantize_model, running

MS = "com.microsoft"


def dense(b, x, k=32, n=32, dtype="float32"):
    return b.MatMul(x, b.normal(k, n, size=k**-0.5).astype(dtype))


def conv(b, x, k, n, size=3, **attributes):
    weights = b.normal(n, k, size, size, size=k**-0.5 / size)
    return b.Conv(x, weights, b.normal(n, size=0.1), pads=[size // 2] * 4, **attributes)


def declared(b, y, kind=TensorProto.FLOAT):
    model = b.model(y)
    model.graph.output[0].type.tensor_type.elem_type = kind
    return model


def drawn(b, count=12):
    return [
        {
            k: b.normal(*x.shape).astype(x.dtype) if x.dtype.kind == "f" else x
            for k, x in b.feeds.items()
        }
        for _ in range(count)
    ]


def check(b, model, samples=None, **options):
    """All is int8, and onnxruntime and our reference both give the float model's result."""
    int8, report = quantize_model(model, samples, **options)
    assert "float" not in report["layers"]
    assert not report["made_precise"]
    want = output_of(model, b.feeds)
    assert 0.998 < cosine(output_of(int8, b.feeds), want) < 1 - 1e-7
    session = tvm_int8cuda.InferenceSession(int8.SerializeToString(), device="cpu")
    assert cosine(session.run(None, b.feeds)[0], want) > 0.998
    return int8, report


def branch(b, make, kind=TensorProto.FLOAT, own_weights=False):
    """The builder numbers what it holds, so what moves to the branch leaves a constant behind."""
    first_node, first_weight = len(b.nodes), len(b.weights)
    y, nodes = make(), [n for n in b.nodes[first_node:] if n.op_type != "Constant"]
    weights = [t for t in b.weights[first_weight:] if own_weights and "unused" not in t.name]
    for i in range(first_node, len(b.nodes)):
        b.nodes[i] = helper.make_node("Constant", [], [f"unused{i}"], value_int=0)
    for i in range(first_weight, len(b.weights) * own_weights):
        b.weights[i] = numpy_helper.from_array(np.int8(0), f"unused/{i}")
    return helper.make_graph(nodes, y, [], [helper.make_tensor_value_info(y, kind, None)], weights)


@pytest.mark.parametrize("own_weights", [False, True])
@pytest.mark.parametrize("scales", [None, "static"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_inside_branches(dtype, scales, own_weights):
    b, kind = Builder(), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x = b.input(b.normal(2, 5, 32).astype(dtype))
    is_wide = b.Equal(b.Gather(b.Shape(x), 2), 32)

    def choice(then):
        other = branch(b, lambda: dense(b, b.Neg(x), dtype=dtype), kind, own_weights)
        return b.If(is_wide, then_branch=branch(b, then, kind, own_weights), else_branch=other)

    def inner():
        return dense(b, b.Relu(dense(b, x, 32, 48, dtype)), 48, 32, dtype)

    model = declared(b, choice(lambda: dense(b, choice(inner), dtype=dtype)), kind)
    _, report = check(b, model, drawn(b) if scales else None, scales=scales)
    assert sum(report["layers"].values()) == 5


def test_convolutions_inside_a_branch():
    b = Builder()
    x = b.input(b.normal(1, 3, 8, 8), free=["batch"])
    then = branch(b, lambda: conv(b, b.Relu(conv(b, x, 3, 16)), 16, 3))
    other = branch(b, lambda: conv(b, b.Neg(x), 3, 3))
    model = declared(b, b.If(np.array(True), then_branch=then, else_branch=other))
    _, report = quantize_model(model, drawn(b))
    assert report["layers"] == {"static": 2, "float": 1}
    assert list(report["left_in_float"].values()) == ["no sample reaches it"]


FUSED = {
    "Attention": lambda b, x: b.Attention(
        x,
        b.normal(32, 96, size=0.18),
        b.normal(96, size=0.1),
        b.input(np.int32([[1] * 8, [1] * 5 + [0] * 3])),
        num_heads=2,
        domain=MS,
    ),
    "causal Attention, with lengths": lambda b, x: b.Attention(
        x,
        b.normal(32, 80, size=0.18),
        b.normal(80, size=0.1),
        np.int32([8, 6]),
        num_heads=2,
        unidirectional=1,
        qkv_hidden_sizes=[16, 16, 48],
        domain=MS,
    ),
    "Attention, with ends and starts": lambda b, x: b.Attention(
        x, b.normal(32, 96, size=0.18), b.normal(96), np.int32([8, 6, 2, 1]), num_heads=2, domain=MS
    ),
    "FusedMatMul": lambda b, x: b.FusedMatMul(x, b.normal(48, 32), transB=1, alpha=0.3, domain=MS),
    "FusedGemm": lambda b, x: b.FusedGemm(
        b.Reshape(x, [32, -1]),
        b.normal(32, 48),
        b.normal(48),
        transA=1,
        activation="LeakyRelu",
        activation_alpha=0.3,
        domain=MS,
    ),
    "FusedConv": lambda b, x: b.FusedConv(
        b.Reshape(x, [2, 16, 4, 4]),
        b.normal(16, 16, 1, 1, size=0.25),
        b.normal(16),
        activation="Clip",
        activation_params=[-1.0, 2.0],
        domain=MS,
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_weights_inside_fused_operators(name):
    b = Builder(opset=17)
    model = declared(b, FUSED[name](b, b.input(b.normal(2, 8, 32))))
    check(b, model, drawn(b, 24))


@pytest.mark.parametrize("opset", [7, 9, 10, 12])
def test_old_opsets(opset, tmp_path):
    b, sizes = Builder(opset=opset), np.float32([1, 1, 2, 2])
    x = b.Relu(conv(b, b.input(b.normal(1, 3, 4, 4), free=["batch"]), 3, 64))
    if opset < 9:
        x = b.Upsample(x, scales=sizes.tolist(), mode="linear")
    elif opset < 11:
        x = (b.Upsample if opset == 9 else b.Resize)(x, sizes, mode="linear")
    model = declared(b, b.Softmax(conv(b, x, 64, 32), axis=2))
    check(b, model, drawn(b, 24))
    onnx.save(copy := onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m.onnx")
    onnx.save(copy, tmp_path / "external.onnx", save_as_external_data=True)
    samples = drawn(b)
    for file in "m.onnx", "external.onnx":
        assert quantize(tmp_path / file, samples).graph == quantize(model, samples).graph


def test_a_conversion_that_changes_results_is_caught(monkeypatch):
    def wrongly(net):
        next(node for node in net.graph if node.op_type == "Relu").op_type = "Abs"

    b = Builder()
    model = declared(b, dense(b, b.Relu(b.input(b.normal(1, 32)))))
    monkeypatch.setattr(prepare, "_fold_constants", wrongly)
    with pytest.raises(Int8CudaError, match="even with every layer in float"):
        quantize(model)


@pytest.mark.parametrize("as_coordinates", [False, True])
def test_sparse_weights(as_coordinates):
    b = Builder()
    weights = b.normal(32, 32) * (b.normal(32, 32) > 0)
    model = declared(b, b.MatMul(b.input(b.normal(4, 32)), "sparse"))
    places = np.argwhere(weights) if as_coordinates else np.flatnonzero(weights)
    values = numpy_helper.from_array(weights[weights != 0], "sparse")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), weights.shape)
    model.graph.sparse_initializer.append(sparse)
    check(b, model)


def test_a_large_model_is_fed_its_weights(monkeypatch, tmp_path):
    b = Builder()
    x = b.Relu(b.Gemm(b.input(b.normal(1, 256), free=["n"]), b.normal(256, 256), transB=1))
    onnx.save(declared(b, dense(b, x, 256, 512)), tmp_path / "m.onnx", save_as_external_data=True)
    samples = drawn(b)
    small = quantize_model(tmp_path / "m.onnx", samples)[1]
    monkeypatch.setattr(running, "_MOST_COPIED", 0)
    large = quantize_model(tmp_path / "m.onnx", samples)[1]
    assert large["cosine"] == pytest.approx(small["cosine"], abs=1e-4)


def with_depth(b):
    x = b.Mul(b.input(b.normal(1, 4, 8, 8), free=["n"]), np.float32([1, 1, 1, 1000])[:, None, None])
    return x, b.Slice(x, [0], [3], [1])


def sliced_away(b):
    return conv(b, with_depth(b)[1], 3, 8)


def split_away(b):
    return conv(b, b.Split(with_depth(b)[0], [3, 1], axis=1, outputs=2)[0], 3, 8)


def both_parts_read(b):
    x, colours = with_depth(b)
    return b.Add(conv(b, colours, 3, 8), b.Mul(conv(b, b.Slice(x, [3], [4], [1]), 1, 8), 1e-4))


def padded_pool(fill):
    def build(b):
        x = b.Pad(b.input(b.normal(1, 3, 8, 8), free=["n"]), [0, 0, 1, 1] * 2, fill)
        return conv(b, b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2]), 3, 8)

    return build


@pytest.mark.parametrize(
    "build", [sliced_away, split_away, both_parts_read, padded_pool(-1e4), padded_pool(-np.inf)]
)
def test_what_no_layer_reads_sets_no_scale(build):
    b = Builder()
    check(b, declared(b, build(b)), drawn(b, 24))


def test_a_mixed_model_gets_mixed_recipes():
    b = Builder()
    x = b.Reshape(conv(b, b.input(b.normal(1, 3, 4, 4), free=["n"]), 3, 32), [0, 32, 16])
    tokens = b.Transpose(x, perm=[0, 2, 1])
    mixed = b.MatMul(b.Softmax(b.Mul(b.MatMul(dense(b, tokens), x), 0.1)), tokens)
    model = declared(b, dense(b, b.Relu(dense(b, mixed))))
    layers = check(b, model, drawn(b, 24))[1]["layers"]
    assert (layers.pop("static"), sum(layers.values())) == (1, 3)
    assert quantize_model(model)[1]["left_in_float"] == {"Conv_0": "convolutions need samples"}


def test_excluded_layers_are_named_here_and_by_inspect():
    floats = transformer()
    query, *_, last = (node.name for node in floats.graph.node if node.op_type == "MatMul")
    int8, report = quantize_model(floats, sentences(12), exclude=f"^({query}|{last})$")
    assert report["left_in_float"] == {query: "excluded", last: "excluded"}
    assert report["layers"]["float"] == 2
    assert f"2 left in float (excluded): {query}, {last}" in int8.doc_string
    note = tvm_int8cuda.inspect(int8, "batch=2,seq=8")["notes"][0]
    assert re.search(rf"float.*: 2 \('{query}', '{last}'\)", note)


@pytest.mark.parametrize(
    ("pattern", "phrase"),
    [("(", "not a regular"), ("typo", "matches no layer"), (".", "nothing to")],
)
def test_a_wrong_exclusion(pattern, phrase):
    with pytest.raises(Int8CudaError, match=phrase):
        quantize(transformer(), exclude=pattern)


def test_it_says_what_compile_will_refuse():
    b = Builder()
    x = dense(b, b.input(b.normal(1, 32, 32)))
    with pytest.warns(UserWarning, match=r"(?s)compile will refuse.*Det"):
        report = quantize_model(declared(b, b.Mul(x, b.Sign(b.Abs(b.Det(x))))), min_cosine=0)[1]
    assert "Det" in report["caveats"][-1]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: quantize(7),
        lambda model: quantize(b"not a model"),
        lambda model: quantize(model, 7),
        lambda model: quantize(model, np.ones((2, 3))),
        lambda model: quantize(model, text=["a text"], tokenizer="tokenizer.json"),
        lambda model: quantize(model, min_cosine="0.9"),
        lambda model: quantize(model, exclude=["a"]),
        lambda model: tvm_int8cuda.inspect(None),
        lambda model: tvm_int8cuda.inspect(quantize(model), (2, 8)),
        lambda model: tvm_int8cuda.compile(model, arch=90),
        lambda model: tvm_int8cuda.load(7),
        lambda model: tvm_int8cuda.InferenceSession(7, device="cpu"),
    ],
)
def test_a_wrong_type_raises_our_error(call):
    with pytest.raises(Int8CudaError):
        call(transformer())


def test_a_model_may_be_bytes():
    int8 = quantize(transformer().SerializeToString()).SerializeToString()
    assert tvm_int8cuda.inspect(int8, "batch=2,seq=8")["int8_ops"] == 6


@pytest.mark.parametrize("feed", [7, {"input_ids": object(), "attention_mask": None}])
def test_run_async_calls_back_with_a_wrong_type(feed):
    session = tvm_int8cuda.InferenceSession(
        quantize(transformer()).SerializeToString(), device="cpu"
    )
    errors = queue.Queue()
    session.run_async(None, feed, lambda results, data, error: errors.put(error), None)
    assert errors.get(timeout=60)
