"""Symbolic sizes must behave as the numbers that they stand for."""

import itertools
import random

import pytest

from tvm_int8cuda.graph.sizes import decide_less
from tvm_int8cuda.support import dims

SYMBOLS = dims.Symbol(0, 3), dims.Symbol(1, 5)
VALUES = [
    dict(zip(SYMBOLS, pair, strict=True)) for pair in itertools.product(range(1, 4), range(1, 6))
]


def draw(rng, depth=3):
    if depth == 0:
        return rng.choice([*map(dims.variable, SYMBOLS), rng.randint(-3, 4)])
    a, b = draw(rng, depth - 1), draw(rng, rng.randrange(depth))
    return rng.choice([a + b, a - b, a * b])


@pytest.mark.parametrize("seed", range(50))
def test_arithmetic_bounds_and_comparisons(seed):
    rng = random.Random(seed)
    a, b = draw(rng), draw(rng)
    low, high = dims.bounds(a)
    for values in VALUES:
        x, y = dims.substitute(a, values), dims.substitute(b, values)
        assert [dims.substitute(each, values) for each in (a + b, a - b, a * b)] == [
            x + y,
            x - y,
            x * y,
        ]
        assert low <= x <= high
        assert decide_less(a, b) in (None, x < y)
        assert eval(dims.spell(a, lambda symbol, values=values: str(values[symbol]))) == x
    factor = 6 * dims.variable(SYMBOLS[1])
    assert dims.divide(a * factor, factor) == a
    assert dims.divide(a * factor + 1, factor) is None


def test_numbers_divide_as_multiples_of_a_symbol_do():
    size = dims.variable(SYMBOLS[0])
    for a, b in itertools.product(range(-12, 13), range(-6, 7)):
        assert dims.divide(a, b) == dims.divide(a * size, b * size)
