"""Convolutional networks: what fuses, what needs no kernel, and images of any size."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tvm_int8cuda
from python_tests.image_builder import ImageBuilder, detector_block, mobile_block, unet
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.problems import Conv2d, Copy, Part, Window
from tvm_int8cuda.support.gpu import Gpu

FREE = ("batch", 16, "height", "width")


def check(have, model, feeds, error=0.01):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (want,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    (have,) = have.values()
    assert have.shape == want.shape
    assert np.linalg.norm(have.astype("f8") - want) <= error * np.linalg.norm(want.astype("f8"))


def planned(b, output, **options):
    """Returns the plan, after checking its results and that every convolution is in a kernel."""
    model = b.model(output)
    plan = make_plan(model, Gpu(90), Options(**options))
    check(plan.run_reference(b.feeds), model, b.feeds)
    assert not list(plan.graph.find("conv", "int_conv"))
    assert sum(k.attrs["int8_ops"] for k in plan.graph.find("kernel")) == plan.graph.int8_ops
    return plan


def convolutions(plan):
    problems = (kernel.attrs["problem"] for kernel in plan.graph.find("kernel"))
    return [problem for problem in problems if isinstance(problem, Conv2d)]


def between(plan):
    """All else that moves memory from the first convolution to the last."""
    nodes = [n for n in plan.graph.nodes() if n.op not in ("const", "reshape", "output", "input")]
    at = [i for i, n in enumerate(nodes) if isinstance(n.attrs.get("problem"), Conv2d)]
    others = (n for i, n in enumerate(nodes[: at[-1]]) if i > at[0] and i not in at)
    return [n.attrs["problem"].op if n.op == "kernel" else n.op for n in others]


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(77)])
@pytest.mark.parametrize(
    ("channels", "filters", "group", "op"),
    [
        (24, 24, 24, "depthwise_conv2d"),
        (7, 7, 7, "depthwise_conv2d"),
        (128, 128, 2, "grouped_conv2d"),
        (128, 128, 32, "grouped_conv2d"),
        (64, 128, 64, "grouped_conv2d"),
        (6, 9, 3, "conv2d"),
    ],
)
def test_groups_of_any_width_get_a_kernel(channels, filters, group, op, zero):
    b = ImageBuilder()
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 3]}
    y = b.conv(b.image(2, channels, 9, 8), channels, filters, (3, 2), group, zero=zero, **window)
    (conv,) = convolutions(planned(b, b.QuantizeLinear(b.Relu(y), 0.03, np.int8(0))))
    assert (conv.op, conv.epilogue.out_dtype) == (op, "int8")


@pytest.mark.parametrize("size", [(3, 3), (3,)])
@pytest.mark.parametrize("group", [1, 16])
@pytest.mark.parametrize(
    ("step", "activation"),
    [
        ("swish", lambda b, x, rank: b.silu(x)),
        ("hard_swish", lambda b, x, rank: b.HardSwish(x)),
        ("leaky_relu", lambda b, x, rank: b.LeakyRelu(x, alpha=0.1)),
        ("prelu", lambda b, x, rank: b.PRelu(x, b.normal(16, *[1] * rank, size=0.3))),
        ("sigmoid", lambda b, x, rank: b.Sigmoid(x)),
    ],
)
def test_a_batch_norm_and_an_activation_join_the_epilogue(step, activation, group, size):
    b = ImageBuilder()
    y = b.conv(b.image(2, 16, *[9] * len(size)), 16, 16, size, group)
    y = b.BatchNormalization(y, *b.normal(3, 16), 1 + np.abs(b.normal(16)))
    plan = planned(b, b.conv(activation(b, y, len(size)), 16, 8, size))
    assert convolutions(plan)[0].epilogue.steps == (step,)
    assert between(plan) == []


@pytest.mark.parametrize(
    ("zero", "steps"),
    [
        (np.int8(0), ("as_int8", "residual")),
        (np.int8(-128), ("as_uint8", "residual")),
        (np.uint8(128), ("as_int8", "residual")),
        (np.uint8(100), ("clip", "round", "scale", "residual")),
    ],
)
def test_rounding_before_a_residual_is_one_step_if_its_bounds_are_a_bytes(zero, steps):
    b = ImageBuilder()
    x = b.fake_quantize(b.image(2, 16, 5, 5), 0.03)
    y = b.fake_quantize(b.conv(x, 16, 16, scale=None), 0.01, zero)
    assert convolutions(planned(b, b.Add(y, x)))[0].epilogue.steps == steps


@pytest.mark.parametrize("quantized_first", [False, True])
def test_a_pad_joins_the_convolutions_own(quantized_first):
    b = ImageBuilder()
    x = b.Relu(b.conv(b.image(1, 16, 8, 8), 16, 16))
    x = b.Pad(b.fake_quantize(x, 0.03) if quantized_first else x, [0, 0, 0, 1, 0, 0, 2, 1])
    plan = planned(b, b.conv(x, 16, 16, strides=[2, 2]))
    assert convolutions(plan)[1].window == Window((3, 3), (2, 2), padding=(1, 2, 3, 2))
    assert between(plan) == []


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(77)])
def test_the_input_is_quantized_transposed_and_padded_in_one_launch(zero):
    b = ImageBuilder()
    x = b.image(2, 3, 9, 8, free=("batch", 3, "height", "width"))
    y = b.conv(x, 3, 16, zero=zero, strides=[2, 1], pads=[1, 0, 2, 3])
    pixels, conv, *_ = planned(b, y, max_shapes="batch=3,height=20,width=20").choices
    assert (pixels.problem.op, pixels.problem.padding) == ("quantize_pixels", (1, 0, 2, 3))
    assert not any(kernel.prepares for kernel in conv.kernels)


def test_a_split_and_a_concat_move_no_memory():
    b = ImageBuilder()
    plan = planned(b, detector_block(b, b.image(2, 32, 8, 8)))
    first, inner, last = convolutions(plan)
    assert first.epilogue.copy == Copy("int8", of_bytes=True)
    assert inner.parts == (Part(32, 32, 64),) == (inner.epilogue.residual_part,)
    assert last.parts == (Part(64, 0, 64), Part(32, 0, 32))
    assert between(plan) == []


def test_a_split_of_floats_is_made_of_their_bytes():
    b = ImageBuilder()
    both = b.silu(b.conv(b.image(2, 32, 8, 8), 32, 64, (1, 1)))
    left, right = b.Split(both, axis=1, num_outputs=2, outputs=2)
    more = b.silu(b.conv(right, 32, 32, scale=0.02))
    plan = planned(b, b.conv(b.Concat(left, right, more, axis=1), 96, 32, (1, 1), scale=0.05))
    assert convolutions(plan)[0].epilogue.out_dtype == "int8"
    assert between(plan) == []


@pytest.mark.parametrize("up", ["transposed", "nearest"])
def test_a_unet_stays_in_bytes(up):
    b = ImageBuilder()
    plan = planned(b, unet(b, b.image(1, 16, 8, 12), 2, up))
    assert {conv.epilogue.out_dtype for conv in convolutions(plan)[:-1]} == {"int8"}
    assert between(plan).count("max_pool") == 2
    assert "concat" not in between(plan)


def test_a_norm_over_channels_needs_no_transpose():
    b = ImageBuilder()
    last = b.Transpose(b.conv(b.image(2, 32, 6, 6), 32, 32, (7, 7), 32), perm=[0, 2, 3, 1])
    normal = b.LayerNormalization(last, 1 + b.normal(32, size=0.1), b.normal(32, size=0.1))
    plan = planned(b, b.conv(b.Transpose(normal, perm=[0, 3, 1, 2]), 32, 8))
    assert between(plan) == ["norm"]


def test_a_block_with_a_gate():
    b = ImageBuilder()
    found = convolutions(planned(b, mobile_block(b, b.image(2, 16, 7, 7))))
    steps = [("as_int8", "hard_swish"), ("relu",), ("hard_sigmoid",), ("as_int8", "residual")]
    assert [conv.epilogue.steps for conv in found] == steps


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_window_over_the_whole_image_is_a_reduction(op):
    b = ImageBuilder()
    y = getattr(b, op)(b.conv(b.image(2, 16, 9, 9), 16, 16), kernel_shape=[9, 9])
    assert not list(planned(b, y).graph.find("max_pool", "sum_pool"))


def pyramid(b, x):
    """Each level has half the pixels, rounded up, so only some sizes meet on the way back."""
    levels = [x]
    for _ in range(5):
        levels.append(b.conv(levels[-1], 16, 16, strides=[2, 2]))
    for level in levels[-2:2:-1]:
        levels[-1] = b.conv(b.Concat(b.doubled(levels[-1]), level, axis=1), 32, 16)
    return levels[-1]


@pytest.mark.parametrize("limit", [64, 100, 256])
@pytest.mark.parametrize(
    ("network", "multiple"),
    [
        (lambda b, x: unet(b, x, 3), 8),
        (lambda b, x: unet(b, x, 2, "linear"), 4),
        (pyramid, 32),
        (mobile_block, 1),
    ],
)
def test_free_sides_take_every_multiple_of_the_total_stride(network, multiple, limit):
    b = ImageBuilder()
    model = b.model(network(b, b.image(1, 16, 32, 32, free=FREE)))
    plan = make_plan(model, Gpu(90), Options(max_shapes=f"batch=2,height={limit},width={limit}"))
    for height, width in ((multiple, limit // multiple * multiple), (2 * multiple, multiple)):
        feeds = {"input0": b.normal(2, 16, height, width)}
        check(plan.run_reference(feeds), model, feeds, 0.03)
    if multiple > 1:
        with pytest.raises(Int8CudaError, match=f"a multiple of {multiple},"):
            plan.run_reference({"input0": b.normal(1, 16, multiple, multiple + 1)})


def test_small_images_get_configs_of_their_own():
    b = ImageBuilder()
    y = b.conv(b.image(1, 256, 4, 4, free=(1, 256, "height", "width")), 256, 256)
    plan = planned(b, y, max_shapes="height=128,width=128")
    (choice,) = (each for each in plan.choices if isinstance(each.problem, Conv2d))
    assert [variant.up_to for variant in choice.variants] == [32 * 32, 64 * 64, 128 * 128]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            lambda b, x: b.conv(b.Unsqueeze(x, [2]), 4, 4, (1, 1, 1)),
            "Conv.*three-dimensional",
        ),
        (lambda b, x: b.Det(x), "operator Det"),
    ],
)
def test_what_is_refused_is_named(layer, message):
    b = ImageBuilder()
    model = b.model(layer(b, b.conv(b.image(1, 4, 4, 4), 4, 4)))
    with pytest.raises(Int8CudaError, match=message):
        make_plan(model, Gpu(90), Options())


def test_quantize_takes_a_float_network_of_all_these_layers():
    b = ImageBuilder()

    def conv(x, channels, filters, size, group=1):
        w = b.normal(filters, channels // group, size, size, size=(group / channels) ** 0.5 / size)
        return b.Conv(x, w, b.normal(filters, size=0.1), group=group, pads=[size // 2] * 4)

    skip = b.silu(conv(b.image(2, 3, 16, 16), 3, 32, 3))
    x = b.HardSwish(conv(b.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]), 32, 32, 3, 32))
    x = b.Mul(x, b.Sigmoid(conv(b.GlobalAveragePool(x), 32, 32, 1)))
    high = b.ConvTranspose(x, b.normal(32, 32, 2, 2, size=0.2), strides=[2, 2])
    floats = b.model(conv(b.Concat(skip, high, b.doubled(x), axis=1), 96, 32, 3, 2))
    model = tvm_int8cuda.quantize(floats, samples=[b.feeds])
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(model))
    plan = make_plan(model, Gpu(90), Options())
    check(plan.run_reference(b.feeds), floats, b.feeds, 0.05)
    assert [conv.a_dtype[-4:] for conv in convolutions(plan)] == ["int8"] * 5


@pytest.mark.gpu
def test_one_file_serves_images_of_several_sizes():
    b = ImageBuilder()
    x = mobile_block(b, b.conv(b.image(1, 3, 8, 8, free=("batch", 3, *FREE[2:])), 3, 16))
    model = b.model(unet(b, detector_block(b, x, 16), 1))
    compiled = tvm_int8cuda.compile(model, "batch=2", max_shapes="height=40,width=56")
    for sides in ((40, 56), (2, 2), (18, 34)):
        feeds = {"input0": b.normal(2, 3, *sides)}
        check(compiled(feeds), model, feeds, 0.05)
