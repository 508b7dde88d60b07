import math
from types import SimpleNamespace

import numpy as np
import pytest

from tvm_int8cuda.problems.elementwise import ELEMENTWISE

BINARY = (
    *("equal", "less", "less_equal", "logical_and", "logical_or", "add", "subtract", "multiply"),
    *("divide", "floor_mod", "mod", "power", "maximum", "minimum"),
)
ARITY = {"where": 3} | dict.fromkeys(BINARY, 2)


NOT_OF_FLOATS = {"quantize", "dequantize", "bitwise_and", "bitwise_or", "bitwise_xor"}


@pytest.mark.parametrize("op", sorted(set(ELEMENTWISE) - NOT_OF_FLOATS))
def test_results_lie_within_the_bounds(op):
    entry, rng = ELEMENTWISE[op], np.random.default_rng(0)
    for size in (0.1, 1, 3, 100) * 10:
        intervals = np.sort(rng.normal(0, size, (ARITY.get(op, 1), 2)))
        operands = [rng.uniform(low, high, 500) for low, high in intervals]
        for x, (low, high) in zip(operands, intervals, strict=True):
            x[rng.random(500) < 0.1] = np.clip(0, low, high)
        with np.errstate(all="ignore"):
            values = entry.numpy(*operands).astype(float)
        for low, high in entry.bounds(*intervals), entry.limits:
            assert not ((values < low - 1e-9) | (values > high + 1e-9)).any()


def test_bounds_are_as_narrow_as_the_intervals_allow():
    assert ELEMENTWISE["multiply"].bounds((-2, 3), (-5, 1)) == (-15, 10)
    assert ELEMENTWISE["abs"].bounds((-2, 1)) == (0, 2)
    assert ELEMENTWISE["divide"].bounds((1, 2), (4, 8)) == (0.125, 0.5)
    assert ELEMENTWISE["divide"].bounds((1, 2), (-1, 1)) == (-np.inf, np.inf)
    assert ELEMENTWISE["exp"].bounds((-np.inf, 0)) == (0, 1)


def test_an_operator_is_written_out_in_another_librarys_functions():
    library = SimpleNamespace(add=float.__add__, multiply=float.__mul__, erf=math.erf)
    assert ELEMENTWISE["gelu"].write_out(library, float, 1.0) == pytest.approx(0.8413447)
