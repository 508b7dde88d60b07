"""What becomes of a whole layer: projections inside attention, odd heads, and unread rows."""

import numpy as np
import pytest
from onnx import TensorProto

import tvm_int8cuda
from python_tests.onnx_builder import Builder
from python_tests.similarity import similarity
from tvm_int8cuda.codegen import dispatch
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.verify import run_onnxruntime
from tvm_int8cuda.strategy.choice import Choice
from tvm_int8cuda.support import dims
from tvm_int8cuda.support.gpu import Gpu
from tvm_int8cuda.tuning.tuner import tasks_of

MASK = np.array([[1] * 9, [1] * 5 + [0] * 4, [0, 1, 1, 0, 1, 1, 1, 0, 1]])
FIXED, SHORT = {"shapes": "batch=3,seq=9"}, {"max_shapes": "batch=32,seq=64"}
LONG = {"max_shapes": "batch=32,seq=300"}


def layer(
    heads=2, size=32, bytes_in="qkpv", zero=0, dynamic=False, merged=False, read=None, mask=MASK
):
    """`bytes_in` names which of Q, K, the probabilities and V are quantized."""
    b, width = Builder(), heads * size
    ids = b.input(b.rng.integers(0, 50, mask.shape), "ids", ("batch", "seq"))
    real = b.Cast(
        b.Unsqueeze(b.input(mask, "mask", ("batch", "seq")), [1, 2]), to=TensorProto.FLOAT
    )

    def static(x, scale=0.03):
        return x if dynamic else b.fake_quantize(x, scale)

    dense = b.dynamic_dense if dynamic else b.dense

    def norm(x):
        return b.LayerNormalization(x, 1 + b.normal(64, size=0.1), b.normal(64, size=0.1))

    def part(x, name, order):
        x = b.Transpose(b.Reshape(x, [0, 0, heads, size]), perm=order)
        return b.fake_quantize(x, 0.03, np.int8(zero)) if name in bytes_in else x

    x = static(norm(b.Gather(b.normal(50, 64), ids)))
    if merged:
        projected = b.Split(dense(x, 64, 3 * width), axis=2, num_outputs=3, outputs=3)
    else:
        projected = [dense(x, 64, width) for _ in "qkv"]
    q, k, v = map(part, projected, "qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    hidden = b.Mul(b.Sub(1.0, real), float(np.finfo("float32").min))
    weights = b.Softmax(b.Add(b.Mul(b.MatMul(q, k), size**-0.5), hidden))
    weights = b.fake_quantize(weights, 1 / 127) if "p" in bytes_in else weights
    context = b.Reshape(b.Transpose(b.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, width])
    x = static(norm(b.Add(dense(static(context), width, 64), x)))
    x = norm(b.Add(dense(static(b.Gelu(dense(x, 64, 128))), 128, 64), x))
    return b.model(*(read(b, x) if read else [x])), b.feeds


def agreeing_plan(model, feeds, arch=90, least=0.9995, **options):
    plan = make_plan(model, Gpu(arch), Options(**options))
    wanted = run_onnxruntime(model, feeds, set()).values()
    for got, want in zip(plan.run_reference(feeds).values(), wanted, strict=True):
        if options.get("padding") == "skip" and want.shape[:2] == MASK.shape:
            got, want = got[MASK > 0], want[MASK > 0]
        assert similarity(got, want) > least
    assert sum(k.attrs["int8_ops"] for k in plan.graph.find("kernel")) == plan.graph.int8_ops
    assert not plan.graph.notes
    return plan


def problems(plan, *names):
    every = (kernel.attrs["problem"] for kernel in plan.graph.find("kernel"))
    return [problem for problem in every if problem.op in names]


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ({}, FIXED),
        ({"size": 64, "bytes_in": ""}, SHORT | {"padding": "skip"}),
        ({"bytes_in": "", "dynamic": True}, SHORT),
        ({"merged": True}, LONG | {"padding": "skip"}),
    ],
)
def test_q_k_and_v_of_short_sequences_never_reach_memory(form, options):
    plan = agreeing_plan(*layer(**form), **options)
    (fused,) = problems(plan, "projected_attention", "attention")
    assert fused.op == "projected_attention"
    assert fused.may_overflow == ("dynamic" in form)
    assert (fused.split is not None) == ("300" in options.get("max_shapes", ""))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ({}, {"arch": 89}),
        ({"size": 48}, {}),
        ({"size": 64}, {}),
        ({"zero": 5}, {}),
        ({}, {"backends": "cublas"}),
    ],
)
def test_two_launches_remain_where_the_one_kernel_does_not_serve(form, options):
    plan = agreeing_plan(*layer(**form), **FIXED, **options)
    assert [p.op for p in problems(plan, "projected_attention", "attention")] == ["attention"]


def test_longer_sequences_of_a_free_length_take_two_launches_which_are_tuned_too():
    plan = agreeing_plan(*layer(), **LONG)
    (choice,) = (c for c in plan.choices if c.parts)
    assert [part.problem.op for part in choice.parts] == ["gemm", "attention"]
    assert choice.workspace >= 32 * 300 * 3 * 64
    assert Choice.loads(choice.dumps()) == choice
    assert all(kernel.name in dispatch.dispatcher(choice) for kernel in choice.all_kernels)
    tuned = {task.default.problem.op for task in tasks_of(plan) if task.count}
    assert {"projected_attention", "attention"} <= tuned


@pytest.mark.parametrize(
    ("form", "padded"),
    [
        ({"heads": 4, "size": 26}, 32),
        ({"heads": 3, "size": 15, "zero": -9}, 16),
        ({"heads": 8, "size": 15, "merged": True}, 16),
        ({"heads": 3, "size": 26, "bytes_in": "", "dynamic": True}, 32),
    ],
)
def test_odd_heads_are_filled_up_in_the_weights_with_no_more_launches(form, padded):
    plan = agreeing_plan(*layer(**form), **SHORT, arch=89)
    (attention,) = problems(plan, "attention")
    assert attention.head_size == padded
    whole = make_plan(layer(**form | {"size": padded})[0], Gpu(89), Options(**SHORT))
    assert [c.problem for c in plan.choices] == [c.problem for c in whole.choices]


@pytest.mark.parametrize("zero", [0, 7])
@pytest.mark.parametrize(
    ("bytes_in", "weights"), [("qk", "float16"), ("qkv", "float16"), ("pv", "int8")]
)
def test_attention_is_fused_if_only_one_of_its_products_is_quantized(bytes_in, weights, zero):
    plan = agreeing_plan(*layer(bytes_in=bytes_in, zero=zero), **SHORT)
    (attention,) = problems(plan, "attention")
    assert (attention.dtype, attention.probability_dtype) == ("float16", weights)
    assert not problems(plan, "generated")[1:]  # but for the mask


READS = {
    "first": lambda b, x: [b.Gather(x, np.int64(0), axis=1)],
    "both ends": lambda b, x: [b.Gather(b.Tanh(x), [-1, 1], axis=1)],
    "slice": lambda b, x: [b.Slice(x, [0], [1], [1])],
}


@pytest.mark.parametrize("padding", ["keep", "auto"])
@pytest.mark.parametrize("read", READS)
def test_the_last_layer_ends_on_the_rows_that_are_read(read, padding):
    plan = agreeing_plan(*layer(read=READS[read]), **SHORT, padding=padding)
    assert bool(plan.graph.packing) == (padding == "auto")
    rows = [dims.largest(p.sizes["m"]) for p in problems(plan, "gemm", "gemm_norm")]
    assert rows == [64 if read == "both ends" else 32] * 3


@pytest.mark.parametrize(
    "form",
    [
        {"read": lambda b, x: [b.Gather(x, np.int64(0), axis=1), b.Tanh(x)]},
        {"read": READS["first"], "dynamic": True, "bytes_in": ""},
    ],
    ids=["another output", "a scale for the whole tensor"],
)
def test_rows_that_something_depends_on_are_all_computed(form):
    plan = agreeing_plan(*layer(**form), **SHORT)
    assert dims.largest(problems(plan, "gemm", "gemm_norm")[-2].sizes["m"]) == 32 * 64


@pytest.mark.gpu
def test_one_file_serves_short_and_long_sequences_on_the_gpu():
    model, _ = layer(heads=4, size=26, bytes_in="", read=READS["both ends"])
    compiled, plan = tvm_int8cuda.compile(model, **LONG), make_plan(model, Gpu(90), Options(**LONG))
    rng = np.random.default_rng(0)
    for batch, length in (1, 9), (32, 128), (5, 129), (32, 300), (32, 40):
        mask = np.arange(length) < rng.integers(2, length + 1, (batch, 1))
        mask[1:, -1] = True
        feeds = {"ids": rng.integers(0, 50, mask.shape), "mask": mask.astype("int64")}
        (got,), (want,) = compiled(feeds).values(), plan.run_reference(feeds).values()
        assert min(map(similarity, got, want)) > 0.999
