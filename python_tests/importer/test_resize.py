"""Where Resize's rounding and cropping are easily got wrong, the specification decides."""

import math
from fractions import Fraction

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from python_tests.onnx_builder import Builder
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.importer import import_onnx
from tvm_int8cuda.support import dims

HALF = Fraction(1, 2)
POSITIONS = {
    "half_pixel": lambda i, n, m: (i + HALF) * n / m - HALF,
    "half_pixel_symmetric": lambda i, n, m: (i + HALF) * n / m - HALF,
    "pytorch_half_pixel": lambda i, n, m: (i + HALF) * n / m - HALF if m > 1 else 0,
    "asymmetric": lambda i, n, m: Fraction(i * n, m),
    "align_corners": lambda i, n, m: Fraction(i * (n - 1), max(m - 1, 1)),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mode", POSITIONS)
@pytest.mark.parametrize("free", [(), ("width",)])
def test_nearest_rounds_the_exact_position(mode, rounding, free):
    drawn = np.random.default_rng(0).integers(1, 40, (12, 2)).tolist()
    for n, m in [(14, 19), (14, 2), (20, 6), (28, 1), (4, 12), *drawn]:
        b = Builder()
        x = b.input(np.arange(n, dtype="float32"), free=free)
        y = b.Resize(x, "", "", [m], coordinate_transformation_mode=mode, nearest_mode=rounding)
        graph = import_onnx(b.model(y), max_shapes="width=40" if free else None)
        sizes = dict.fromkeys(dims.symbols(graph.inputs[x].shape), n)
        want = [ROUNDINGS[rounding](POSITIONS[mode](i, n, m)) for i in range(m)]
        assert interpret(graph, b.feeds, sizes)[y].tolist() == np.clip(want, 0, n - 1).tolist()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "size", [("", [1, 2, 5, 6]), ("", [1, 2, 5, 9]), (np.float32([1, 1, 1, 2]),)]
)
def test_an_axis_that_keeps_its_length_is_still_cropped(mode, size):
    b = Builder()
    region = np.float32([0, 0, 0.3, 0.23, 1, 1, 1.2, 0.71])
    how = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    y = b.Resize(b.input(b.normal(1, 2, 5, 6)), region, *size, mode=mode, **how)
    (want,) = ReferenceEvaluator(b.model(y)).run(None, b.feeds)
    np.testing.assert_allclose(interpret(import_onnx(b.model(y)), b.feeds, {})[y], want, atol=1e-5)
