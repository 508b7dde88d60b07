"""Operators whose reads, writes or sizes depend on values, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from python_tests.onnx_builder import Builder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Plan
from tvm_int8cuda.codegen.signature import signature_of
from tvm_int8cuda.driver.compile import compile_plan
from tvm_int8cuda.importer import import_onnx
from tvm_int8cuda.passes import canonicalize, fuse
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu, devices

RUNS = [
    pytest.param(lambda plan: plan.run_reference, id="reference"),
    pytest.param(compile_plan, id="gpu", marks=pytest.mark.gpu),
]


def plan_of(model, **limits):
    graph = import_onnx(model, max_shapes=limits)
    strategy = Strategy(devices()[0].gpu if devices() else Gpu(90))
    canonicalize(graph)
    fuse(graph, strategy, "fp32")
    return Plan(graph, strategy, signature_of(graph))


def assert_as_onnxruntime(model, run, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    found = run(feeds)
    assert list(found) == [value.name for value in model.graph.output]
    for (name, have), want in zip(found.items(), wanted, strict=True):
        assert (have.shape, have.dtype) == (want.shape, want.dtype), name
        np.testing.assert_allclose(have, want, 1e-4, 1e-4, err_msg=name)


def chosen_rows(b, x):
    """The rows whose first entry is positive, and their places."""
    places = b.Squeeze(b.NonZero(b.Greater(b.Gather(x, 0, axis=1), 0.0)), [0])
    return b.Gather(x, places), places


def boxes_of(b, *shape):
    low = b.rng.uniform(0, 20, (*shape, 2))
    return np.concatenate([low, low + b.rng.uniform(2, 9, low.shape)], -1).astype("float32")


AFTER_A_COUNT = {
    "shape": lambda b, rows, x: b.Mul(b.Shape(rows), 2),
    "sum": lambda b, rows, x: b.ReduceSum(b.Exp(rows), [0]),
    "max": lambda b, rows, x: b.ReduceMax(b.Concat(b.Neg(b.Abs(rows)), b.normal(1, 4) - 9, axis=0)),
    "mean": lambda b, rows, x: b.ReduceMean(b.Concat(rows, x, axis=0), [0]),
    "argmax": lambda b, rows, x: b.ArgMax(b.Concat(b.normal(1, 4), rows, axis=0)),
    "softmax": lambda b, rows, x: b.Softmax(rows, axis=0),
    "cumsum": lambda b, rows, x: b.CumSum(rows, 0, reverse=1),
    "flat": lambda b, rows, x: b.Reshape(rows, [-1]),
    "flat columns": lambda b, rows, x: b.Reshape(b.Transpose(rows), [-1]),
    "first few": lambda b, rows, x: b.Slice(rows, [0], [3], [0]),
    "last few": lambda b, rows, x: b.Slice(rows, [-2], [2**62], [0]),
    "last": lambda b, rows, x: b.Gather(b.Concat(b.normal(1, 4), rows, axis=0), -1),
    "twice": lambda b, rows, x: b.Concat(rows, b.Neg(rows), axis=0),
    "pad": lambda b, rows, x: b.Pad(rows, [1, 0, 2, 1], 7.0),
    "product": lambda b, rows, x: b.MatMul(b.Transpose(rows), rows),
    "chosen again": lambda b, rows, x: chosen_rows(b, b.Sub(rows, 0.5))[0],
    "nonzero": lambda b, rows, x: b.NonZero(b.Relu(rows)),
    "best": lambda b, rows, x: b.TopK(
        rows, b.Min(b.Shape(rows, end=1), [3]), axis=0, largest=0, outputs=2
    )[0],
}


def tables(b):
    """With some rows chosen, with all, and with none."""
    for rows, shift in ((9, 0), (12, 0), (5, 9), (7, -9), (1, 9)):
        yield {"input0": b.normal(rows, 4) + np.float32([shift, 0, 0, 0])}


@pytest.mark.parametrize("name", AFTER_A_COUNT)
def test_operators_see_only_the_real_entries(name):
    b = Builder()
    x = b.input(b.normal(9, 4), free=["n"])
    model = b.model(AFTER_A_COUNT[name](b, chosen_rows(b, x)[0], x))
    plan = plan_of(model, n=12)
    for feeds in tables(b):
        assert_as_onnxruntime(model, plan.run_reference, feeds)


@pytest.mark.parametrize("build", RUNS)
def test_many_counted_outputs_side_by_side(build):
    b = Builder()
    x = b.input(b.normal(9, 4), free=["n"])
    rows, places = chosen_rows(b, x)
    written = b.ScatterND(x, b.Unsqueeze(places, [1]), b.Neg(rows))
    names = ("shape", "mean", "flat columns", "first few", "nonzero", "best")
    model = b.model(written, *(AFTER_A_COUNT[name](b, rows, x) for name in names))
    run = build(plan_of(model, n=12))
    for feeds in tables(b):
        assert_as_onnxruntime(model, run, feeds)


def detector():
    """Suppression of each class, and then features of the boxes that are kept."""
    b = Builder()
    boxes, scores, image = (
        b.input(x, free=["n"])
        for x in (boxes_of(b, 2, 70), b.normal(2, 3, 70).round(1), b.normal(2, 4, 15, 14))
    )
    kept = b.NonMaxSuppression(boxes, scores, [9], np.float32([0.3]), np.float32([0.8]))
    owners = b.Gather(kept, 0, axis=1)
    regions = b.GatherND(boxes, b.Gather(kept, [0, 2], axis=1))
    features = b.RoiAlign(
        image, regions, owners, output_height=2, output_width=3, spatial_scale=0.5
    )
    return b.model(kept, features), b.feeds


@pytest.mark.parametrize("build", RUNS)
def test_a_detector_gives_as_many_rows_as_it_keeps(build):
    model, feeds = detector()
    run = build(plan_of(model, n=3))
    for given in (
        feeds,
        {n: x[1:] for n, x in feeds.items()},
        feeds | {"input1": -abs(feeds["input1"])},
    ):
        assert_as_onnxruntime(model, run, given)


@pytest.mark.gpu
def test_counted_outputs_stay_on_the_gpu():
    torch = pytest.importorskip("torch")
    model, feeds = detector()
    compiled = compile_plan(plan_of(model, n=3))
    assert list(compiled.outputs) == [value.name for value in model.graph.output]

    def run(given):
        found = compiled({name: torch.from_numpy(x).cuda() for name, x in given.items()})
        assert all(x.is_cuda and x.is_contiguous() for x in found.values())
        return {name: x.cpu().numpy() for name, x in found.items()}

    for _ in range(2):  # the second takes the fast path
        assert_as_onnxruntime(model, run, feeds)


def test_suppression_after_a_threshold_with_no_limit():
    """As torchvision's detectors have it."""
    b = Builder()
    boxes, scores = b.input(boxes_of(b, 60)), b.input(b.normal(60))
    mask = b.Greater(scores, 0.0)
    boxes, scores = (b.GatherND(x, b.Transpose(b.NonZero(mask))) for x in (boxes, scores))
    kept = b.NonMaxSuppression(
        b.Unsqueeze(boxes, [0]), b.Unsqueeze(scores, [0, 1]), [2**63 - 1], np.float32([0.2])
    )
    model = b.model(b.Gather(boxes, b.Gather(kept, 2, axis=1)))
    assert_as_onnxruntime(model, plan_of(model).run_reference, b.feeds)


def sampled_and_scattered():
    b = Builder()
    image, grid = b.input(b.normal(2, 8, 5, 7)), b.input(b.normal(2, 6, 3, 2))
    ids = b.input(b.rng.integers(-7, 7, (2, 3, 5, 9)))
    updates = b.input(b.normal(2, 3, 5, 9))
    outputs = [
        b.GridSample(image, grid),
        b.GridSample(image, grid, mode="nearest", padding_mode="reflection", align_corners=1),
        b.ScatterElements(image, b.Neg(ids), updates, axis=3, reduction="add"),
        b.ScatterElements(image, b.Neg(ids), updates, axis=3),
        *b.TopK(b.Round(image), [3], axis=1, outputs=2),
    ]
    return b.model(*outputs), b.feeds | {"input2": b.feeds["input2"].clip(-6)}


@pytest.mark.parametrize("build", RUNS)
def test_a_bad_index_is_the_fault_of_its_call(build):
    model, feeds = sampled_and_scattered()
    run = build(plan_of(model))
    with pytest.raises(Int8CudaError, match="index 7"):
        run(feeds | {"input2": np.minimum(feeds["input2"], 0) - (feeds["input2"] == -6)})
    assert_as_onnxruntime(model, run, feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample_is_as_pytorchs(mode, padding, aligned):
    torch = pytest.importorskip("torch")
    b = Builder()
    given = b.normal(2, 3, 5, 4), b.normal(2, 9, 7, 2, size=2)
    out = b.GridSample(*map(b.input, given), mode=mode, padding_mode=padding, align_corners=aligned)
    name = mode if mode == "nearest" else f"bi{mode}"
    want = torch.nn.functional.grid_sample(
        *map(torch.from_numpy, given), name, padding, bool(aligned)
    )
    np.testing.assert_allclose(plan_of(b.model(out)).run_reference(b.feeds)[out], want, atol=1e-4)


def test_deformable_attention_reads_its_levels_in_place():
    b = Builder()
    values, grid = (
        b.input(b.normal(2, 26, 3, 8), free=["n"]),
        b.input(b.normal(2, 3, 10, 2), free=["n"]),
    )
    levels, outputs = b.Split(values, [20, 6], axis=1, outputs=2), []
    for level, size in zip(levels, ([4, 5], [2, 3]), strict=True):
        heads = b.Transpose(b.Reshape(level, [0, 0, 24]), perm=[0, 2, 1])
        outputs.append(
            b.GridSample(b.Reshape(heads, [-1, 8, *size]), b.Reshape(grid, [-1, 5, 2, 2]))
        )
    plan = plan_of(model := b.model(*outputs), n=4)
    assert [choice.problem.op for choice in plan.choices] == ["sample_grid"] * 2
    assert_as_onnxruntime(model, plan.run_reference, b.feeds)


def test_assigning_to_a_slice_needs_no_scatter():
    b = Builder()
    x, update = b.input(b.normal(6, 5)), b.input(b.normal(2, 5))
    model = b.model(b.ScatterND(x, [[4], [-5]], update))
    plan = plan_of(model)
    assert [choice.problem.op for choice in plan.choices] == ["generated"]
    assert_as_onnxruntime(model, plan.run_reference, b.feeds)


@pytest.mark.parametrize(
    "read",
    [lambda b, rows: b.Gather(rows, 2), lambda b, rows: b.TopK(rows, [3], axis=0, outputs=2)[1]],
)
def test_reading_past_a_count_is_a_fault(read):
    b = Builder()
    x = b.input(np.float32([[1], [-1], [1], [-1]]))
    with pytest.raises(Int8CudaError, match="index"):
        plan_of(b.model(read(b, chosen_rows(b, x)[0]))).run_reference(b.feeds)


def _pairs(b, rows):
    flat = b.Reshape(b.Cast(b.NonZero(b.Expand(rows, [900, 1, 1])), to=TensorProto.FLOAT), [-1, 1])
    return b.Add(flat, b.Transpose(flat))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (_pairs, "Add.*its only bound is"),
        (lambda b, rows: b.Add(rows, b.normal(9, 4)), "Add.*a size depends on values"),
        (lambda b, rows: b.Range(b.Size(rows), 99, 1), "Range.*shrinks as a count grows"),
        (lambda b, rows: b.MaxPool(b.Unsqueeze(rows, [0, 1]), kernel_shape=[1, 1]), "MaxPool"),
        (lambda b, rows: b.TopK(rows, [5], outputs=2)[0], "TopK.*5 of 4 values"),
    ],
)
def test_what_has_no_sensible_size_is_refused_by_name(use, message):
    b = Builder()
    model = b.model(use(b, chosen_rows(b, b.input(b.normal(9, 4)))[0]))
    with pytest.raises(Int8CudaError, match=message):
        plan_of(model)
