"""What the analyses claim must hold for real values, and what is not so must not be proved."""

import numpy as np
import pytest

from python_tests.generator import draw, encoders, lookalikes, tokens
from python_tests.generator.case import FIXED_FP32
from tvm_int8cuda.codegen.plan import read_graph
from tvm_int8cuda.graph import ops
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.graph.ops import add, divide, elementwise, multiply, subtract
from tvm_int8cuda.passes.analysis.intervals import Digit, Intervals
from tvm_int8cuda.passes.analysis.lengths import Lengths
from tvm_int8cuda.passes.analysis.normal_form import computes, is_homogeneous
from tvm_int8cuda.problems.steps import STEPS, gelu

X = ops.placeholder((4, 8), "float32")
SILU = multiply(X, elementwise("sigmoid", X))


def step(name, y):
    return lambda math, v: STEPS[name].formula(math, v, 1.0, y, None)


def clipped(x, low, high):
    return elementwise("minimum", elementwise("maximum", x, low), high)


def except_between(low, high, usual, other=0):
    above = elementwise("where", elementwise("less_equal", X, high), other, usual)
    return elementwise("where", elementwise("less", X, low), usual, above)


@pytest.mark.parametrize(
    ("node", "formula"),
    [
        (SILU, step("swish", 1)),
        (divide(X, add(elementwise("exp", multiply(X, -1.702)), 1)), step("swish", 1.702)),
        (multiply(multiply(X, 0.5), add(elementwise("tanh", divide(X, 2)), 1)), step("swish", 1)),
        (divide(multiply(X, clipped(add(X, 3), 0, 6)), 6), step("hard_swish", 1 / 6)),
        (multiply(X, clipped(add(multiply(X, 1 / 6), 0.5), 0, 1)), step("hard_swish", 1 / 6)),
        (elementwise("maximum", X, multiply(X, 0.1)), step("leaky_relu", 0.1)),
        (
            divide(multiply(X, subtract(1, elementwise("erf", divide(X, -(2**0.5))))), 2),
            lambda math, v: gelu(v, math),
        ),
    ],
)
def test_each_spelling_of_a_curve_is_proved(node, formula):
    assert computes(node, X, formula)


@pytest.mark.parametrize(
    "node",
    [
        except_between(2.01, 2.02, SILU),
        except_between(1.5, 1.5, SILU),
        except_between(1e31, 1e32, SILU),
        except_between(1e-9, 1e-8, SILU),
        multiply(X, elementwise("sigmoid", multiply(X, 1.001))),
        multiply(subtract(add(X, 2.0**23), 2.0**23), elementwise("sigmoid", X)),
        multiply(ops.cast(ops.cast(X, "int32"), "float32"), elementwise("sigmoid", X)),
    ],
)
def test_a_curve_that_differs_anywhere_is_not_proved(node):
    assert not computes(node, X, step("swish", 1))


def test_only_a_bend_at_zero_is_homogeneous():
    def bent(at):
        return elementwise("where", elementwise("less", X, at), multiply(X, 0.3), X)

    assert is_homogeneous(bent(0), X)
    assert not is_homogeneous(bent(-5), X)
    assert not is_homogeneous(multiply(bent(0), X), X)


def test_an_index_is_followed_through_views_but_not_through_a_slice():
    wanted = {Digit("row", 4, 8), Digit("column", 8, 1)}
    intervals = Intervals(lambda _, digits: (2, 3) if set(digits) == wanted else None)
    turned = ops.broadcast(
        ops.reshape(ops.transpose(multiply(X, -2), (1, 0)), (8, 1, 4)), (8, 5, 4)
    )
    digits = Digit("row", 4, 1), Digit("column", 8, 20)
    assert intervals.of(ops.reshape(turned, (40, 4)), digits) == (-6, -4)
    assert intervals.of(ops.slice_(turned, 0, 7, 8, -1), digits) is None
    assert intervals.of(ops.reshape(X, (8, 4)), (Digit("row", 4, 1), Digit("column", 8, 4))) is None


def test_an_integer_that_may_wrap_has_the_range_of_its_type():
    x = clipped(ops.placeholder((4,), "int8"), 0, 100)
    assert Intervals().of(add(x, 27)) == (27, 127)
    assert Intervals().of(add(x, 28)) == (-128, 127)


def test_turning_each_block_of_a_row_keeps_its_length():
    normal = ops.layer_norm(X, ops.const(1, "float32"), ops.const(0, "float32"), 1e-5)
    blocks = ops.matmul(
        ops.reshape(normal, (16, 2)), ops.const([[0.6, 0.8], [-0.8, 0.6]], "float32")
    )
    assert Lengths().length(ops.reshape(blocks, X.shape)) == pytest.approx(8**0.5)


@pytest.mark.parametrize("seed", range(24))
def test_bounds_hold_for_every_tensor_of_a_drawn_graph(seed):
    kinds = encoders.encoder, encoders.encoder, tokens.blocks, lookalikes.padding
    case = draw(seed, kinds, [FIXED_FP32])
    graph, lengths = read_graph(case.model, case.options["shapes"]), Lengths()

    def check(node, value):
        if value.size and node.dtype != "bool":
            wide = value.astype("float64")
            low, high = lengths.of(node) or (-np.inf, np.inf)
            assert low - 1e-3 * abs(low) <= wide.min() <= wide.max() <= high + 1e-3 * abs(high)
            for axis in range(node.rank):
                assert np.linalg.norm(wide, axis=axis).max() <= 1.001 * lengths.length(node, axis)
        return value

    interpret(graph, case.feeds, {}, observe=check)
    if case.kind is encoders.encoder:  # its first norm bounds all that follows
        assert all(lengths.peak(node) < 1e12 for node in graph.find("matmul", "int_matmul"))
