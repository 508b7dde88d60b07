"""Recurrent layers against onnxruntime."""

import numpy as np
import onnx
import pytest

import tvm_int8cuda
from python_tests.importer.test_onnx_node_tests import RUNS, plan_of
from python_tests.onnx_builder import Builder
from python_tests.similarity import similarity
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.importer import import_onnx

LENGTH, BATCH, WIDTH, HIDDEN = 7, 5, 32, 24
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(b, op, x, direction, *optional, **attributes):
    ways, gates = 1 + (direction == "bidirectional"), GATES[op] * HIDDEN
    weights = (b.normal(ways, gates, size, size=size**-0.5) for size in (WIDTH, HIDDEN))
    operands = x, *weights, b.normal(ways, 2 * gates, size=0.3), *optional
    attributes |= {"direction": direction, "hidden_size": HIDDEN, "outputs": 2 + (op == "LSTM")}
    return getattr(b, op)(*operands, **attributes)


def every_kind():
    b = Builder(opset=17)
    x = b.input(b.normal(LENGTH, BATCH, WIDTH), "x", ("t", "n"))
    lengths = b.input(np.int32([7, 3, 1, 0, 6]), "lengths", ("n",))
    state = b.Transpose(b.input(b.normal(BATCH, 2, HIDDEN), "state", ("n",)), perm=[1, 0, 2])
    peepholes = b.normal(2, 3 * HIDDEN, size=0.3)
    outputs = [
        *layer(b, "LSTM", x, "bidirectional", lengths, state, b.Neg(state), peepholes),
        *layer(b, "GRU", x, "bidirectional", lengths, state, linear_before_reset=1),
        *layer(b, "GRU", x, "reverse", lengths),
        *layer(b, "RNN", x, "forward", activations=["Relu"]),
    ]
    return b, b.model(*outputs)


@pytest.mark.parametrize("run", RUNS)
def test_every_kind_with_free_sizes(run):
    b, model = every_kind()
    plan = plan_of(import_onnx(model, None, "t=9,n=8"))
    wanted = onnxruntime_session(model).run(None, b.feeds)
    for have, want in zip(run(plan, b.feeds).values(), wanted, strict=True):
        np.testing.assert_allclose(have, want, 1e-4, 1e-4)
    for length in -1, LENGTH + 1:
        with pytest.raises(Int8CudaError, match="index"):
            run(plan, b.feeds | {"lengths": np.full(BATCH, length, "int32")})


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_quantize_makes_the_product_with_the_inputs_int8(op):
    b = Builder(opset=17)
    y = layer(b, op, b.input(b.normal(LENGTH, BATCH, WIDTH), "x"), "bidirectional")[0]
    model = b.model(y)
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info(y, 1, (LENGTH, 2, BATCH, HIDDEN))
    )
    int8 = tvm_int8cuda.quantize(model)
    report = tvm_int8cuda.inspect(int8)
    ops = [each["op"] for each in report["kernels"]]
    assert (report["int8_ops_offloaded"], ops.count("gemm"), ops.count("recurrence")) == (1, 1, 1)
    want = onnxruntime_session(model).run(None, b.feeds)[0]
    for session in onnxruntime_session(int8), tvm_int8cuda.InferenceSession(int8, device="cpu"):
        assert similarity(session.run(None, b.feeds)[0], want) > 0.999


def test_onnxruntime_s_int8_lstm():
    b = Builder(opset=17)
    w, r = (b.rng.integers(-60, 60, (2, rows, 4 * HIDDEN), "int8") for rows in (WIDTH, HIDDEN))
    by_column = b.rng.uniform(0.002, 0.006, (2, 4 * HIDDEN)).astype("float32")
    scales = by_column, np.zeros(by_column.shape, "int8"), np.float32([4e-3, 5e-3]), np.int8([0, 0])
    operands = b.input(b.normal(LENGTH, BATCH, WIDTH)), w, r, *[""] * 5, *scales
    how = {"hidden_size": HIDDEN, "direction": "bidirectional", "domain": "com.microsoft"}
    model = b.model(b.DynamicQuantizeLSTM(*operands, **how))
    assert tvm_int8cuda.inspect(model)["int8_ops_offloaded"] == 1
    (have,) = tvm_int8cuda.InferenceSession(model, device="cpu").run(None, b.feeds)
    assert similarity(have, onnxruntime_session(model).run(None, b.feeds)[0]) > 0.9995


@pytest.mark.parametrize("attributes", [{"clip": 3.0}, {"activations": ["Relu", "Tanh"]}])
def test_other_cells_are_refused_by_name(attributes):
    b = Builder(opset=17)
    y = layer(b, "GRU", b.input(b.normal(LENGTH, BATCH, WIDTH)), "forward", **attributes)[0]
    with pytest.raises(Int8CudaError, match=f"GRU.*{next(iter(attributes))}"):
        import_onnx(b.model(y))


def test_its_result_may_be_quantized():
    b = Builder(opset=17)
    y = layer(b, "LSTM", b.input(b.normal(LENGTH, BATCH, WIDTH)), "forward")[0]
    model = b.model(b.dense(b.fake_quantize(y, 0.01), HIDDEN, 16))
    (have,) = tvm_int8cuda.InferenceSession(model, device="cpu").run(None, b.feeds)
    assert similarity(have, onnxruntime_session(model).run(None, b.feeds)[0]) > 0.9999


def test_the_padding_that_it_reads_is_computed():
    b, heads = Builder(opset=17), [0, 0, 1, WIDTH]
    real = np.arange(LENGTH) < np.array([[7], [3], [1], [5], [6]])
    ids = b.input(b.rng.integers(0, 50, real.shape), "ids", ("batch", "seq"))
    mask = b.input(real.astype("int64"), "mask", ("batch", "seq"))
    x = b.LayerNormalization(b.Gather(b.normal(50, WIDTH), ids), np.ones(WIDTH, "float32"))
    x = b.fake_quantize(x, 0.03)
    q, k, v = (
        b.Transpose(b.Reshape(b.dense(x, WIDTH, WIDTH), heads), perm=[0, 2, 1, 3]) for _ in "qkv"
    )
    scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), WIDTH**-0.5)
    scores = b.Where(b.Equal(b.Unsqueeze(mask, [1, 2]), 0), -np.inf, scores)
    x = b.Reshape(b.Transpose(b.MatMul(b.Softmax(scores), v), perm=[0, 2, 1, 3]), [0, 0, WIDTH])
    x = b.dense(b.fake_quantize(x, 0.02), WIDTH, WIDTH)
    model = b.model(layer(b, "LSTM", b.Transpose(x, perm=[1, 0, 2]), "reverse")[1])
    report = tvm_int8cuda.inspect(model, max_shapes="batch=64,seq=128")
    assert any(each["op"].endswith("attention") for each in report["kernels"])
    assert report["padding"] != "skipped"
    (have,) = tvm_int8cuda.InferenceSession(model, device="cpu").run(None, b.feeds)
    assert similarity(have, onnxruntime_session(model).run(None, b.feeds)[0]) > 0.999
