"""Convolutions' weights are rounded for the pictures that they meet, and detectors judged on objects."""

import numpy as np
import pytest
from onnx import numpy_helper
from scipy.ndimage import gaussian_filter

from python_tests.onnx_builder import Builder
from python_tests.quantizer.float_models import output_of
from tvm_int8cuda import quantize
from tvm_int8cuda.quantizer.accuracy import Evaluator
from tvm_int8cuda.quantizer.accuracy.objects import object_rows
from tvm_int8cuda.quantizer.layers import quantized_weights
from tvm_int8cuda.quantizer.original import Original
from tvm_int8cuda.quantizer.prepare import read_float_model
from tvm_int8cuda.quantizer.running import Runner
from tvm_int8cuda.quantizer.samples import Feeder

QUERIES, CLASSES = 40, 6


@pytest.mark.parametrize(
    ("size", "options"),
    [((3, 3), {}), ((2, 3), {"dilations": [2, 1], "strides": [2, 2]}), ((1, 1), {}), ((5,), {})],
)
def test_the_rounding_errors_of_a_filter_cancel_on_smooth_pictures(size, options):
    rng = np.random.default_rng(0)
    filters = rng.standard_normal((16, 32, *size), "float32")
    noise = rng.standard_normal((24, 32, *[14] * len(size)), "float32")
    smooth = gaussian_filter(noise, [0, 2, *[2] * len(size)])
    pictures = np.maximum(1 + smooth / smooth.std(), 0)

    def convolution(weights):
        b = Builder(opset=17)
        return b.model(b.Conv(b.input(pictures[:1], "image", ["batch"]), weights, **options))

    def error(values):
        rounded = (values.T * scales).T.astype("float32")
        return np.square(output_of(convolution(rounded - filters), {"image": pictures[16:]})).mean()

    nearest, scales = quantized_weights(filters, 0)
    stored = quantize(convolution(filters), {"image": pictures[:16]}).graph.initializer
    (ours,) = (x for x in map(numpy_helper.to_array, stored) if x.shape == filters.shape)
    assert error(ours) < 0.3 * error(nearest)


def _scores(rng, count, background):
    """With an object in the first five rows of each sample."""
    scores = rng.standard_normal((count, QUERIES, CLASSES), "float32") - 6
    scores[:, np.arange(5), rng.integers(1, CLASSES - 1, 5)] = 4
    if background is not None:
        scores[..., background] = 2
    return scores


@pytest.mark.parametrize("background", [0, -1, None])
def test_objects_are_found_with_or_without_a_class_for_none(background):
    scores = _scores(np.random.default_rng(0), 3, background)
    scores[2, :5] = scores[2, 5:10]
    first, second, empty = object_rows(list(scores[:, None]))
    assert first.nonzero()[1].tolist() == second.nonzero()[1].tolist() == [0, 1, 2, 3, 4]
    assert empty.sum() == 3


@pytest.mark.parametrize(
    ("output", "rows", "passes"),
    [(1, np.s_[5:], True), (1, np.s_[:5], False), (0, np.s_[5:], False)],
    ids=["boxes of nothing", "boxes of objects", "scores of nothing"],
)
def test_only_the_boxes_of_objects_count_but_all_scores_do(output, rows, passes):
    b, given = Builder(opset=17), _scores(np.random.default_rng(0), 16, -1)
    x = b.input(given[:1], "x", ["batch"])
    names = (
        b.MatMul(x, np.eye(CLASSES, dtype="float32")),
        b.Sigmoid(b.MatMul(b.Sin(b.Mul(x, 3.0)), b.normal(CLASSES, 4))),
    )
    original = Original(b.model(*names))
    net = read_float_model(original)
    samples = list(Feeder(net).read({"x": given}))
    outputs = list(map(Runner(net), samples))
    for each in outputs:
        spoiled = each[names[output]][:, rows]
        spoiled += b.normal(*spoiled.shape, size=0.5)
    found = Evaluator(original, net, samples, False).compare(dict(enumerate(outputs)))
    assert all(each.cosine > 0.98 for each in found.values()) == passes
