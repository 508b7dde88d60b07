"""The centred cosine sees ruin that the plain one hides, and passes what is only rounded."""

import numpy as np
import pytest

from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.quantizer.measure import compare


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def test_it_is_the_mean_cosine_with_the_float_mean_taken_off():
    want = 20 * normal(64, seed=1) + normal(40, 64)
    have, mean = want + 0.3 * normal(40, 64, seed=2), want.mean(0)
    expected = np.mean([cosine(x - mean, y - mean) for x, y in zip(have, want, strict=True)])
    assert cosine(have, want) > 0.9995
    assert expected - 0.002 < compare(have, want).cosine <= expected < 0.97


def test_scores_that_are_all_equal():
    want = -11 + 0.15 * normal(30, 1)
    found = compare(np.full_like(want, want.mean()), want)
    assert found.cosine < 0.01
    assert found.rank_correlation == 0
    assert compare(want + 0.003 * normal(30, 1, seed=1), want).rank_correlation > 0.99


def test_a_few_high_scores_do_not_hide_the_order_of_the_rest():
    want, noise = -11 + 0.15 * normal(36, 1), normal(36, 1, seed=1)
    want[::6] = 5 * normal(6, 1) + 5
    assert np.corrcoef((want + 0.1 * noise).T, want.T)[0, 1] > 0.9995
    assert compare(want + 0.1 * noise, want).cosine < 0.95
    assert compare(want + 0.05 + 0.01 * noise, want).cosine > 0.99


@pytest.mark.parametrize("quiet", [slice(4, 8), slice(7, 8), slice(1, 8), slice(0, 8, 2)])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("count", [1, 4, 20])
def test_a_loud_part_hides_no_quiet_one(quiet, axis, count):
    sizes = np.full((8, 1), 640, "float32")
    sizes[quiet] = 1
    want = sizes / (1 + np.exp(-normal(count, 8, 64)))
    rounded, ruined = want + 0.002 * sizes * normal(count, 8, 64, seed=1), want.copy()
    ruined[:, quiet] = 0
    rounded, ruined, want = (np.moveaxis(x, 1, axis) for x in (rounded, ruined, want))
    assert cosine(ruined, want) > 0.9999
    assert compare(ruined, want).cosine < 0.1
    assert compare(ruined, want).part
    assert compare(rounded, want).cosine > 0.999


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["vector", "relu", "softmax", "sigmoid"])
def test_rounding_passes(kind, seed):
    count, width = np.random.default_rng(seed).integers([3, 4], [40, 300])
    last = {
        "vector": lambda x: x,
        "relu": lambda x: np.maximum(x - 1, 0),
        "softmax": lambda x: np.exp(3 * x) / np.exp(3 * x).sum(1, keepdims=True),
        "sigmoid": lambda x: 1 / (1 + np.exp(6 - 3 * x)),
    }[kind]
    x = normal(count, width, seed=seed) + normal(width, seed=50 + seed)
    assert compare(last(x + 0.02 * normal(count, width, seed=99)), last(x)).cosine > 0.99


@pytest.mark.parametrize(("place", "counts"), [(34, False), (-1, True)])
def test_one_quiet_channel_counts_only_if_it_was_appended(place, counts):
    want = normal(20, 128)
    want[:, place] /= 1000
    assert (compare(want + 0.01 * normal(20, 128, seed=1), want).cosine < 0.98) == counts


def test_a_loud_token_hides_no_other():
    want = [normal(length, 32, seed=length) for length in range(5, 15)]
    for x in want:
        x[0] *= 1000
    have = [np.concatenate([x[:1], -x[1:]]) for x in want]
    assert compare(have, want).cosine < 0.9


def test_values_that_a_mask_filled_hide_nothing():
    want = np.where(normal(20, 32, seed=1) > 0, normal(20, 32), np.float32(-1e9))
    assert compare(np.minimum(want, -1) * (want < -1e8), want).cosine < 0.5
    assert compare(want, want).cosine == pytest.approx(1)


@pytest.mark.parametrize("change", [lambda x: x / 2, lambda x: x * np.nan, lambda x: x[:, 1:]])
def test_a_wrong_gain_a_nan_and_another_shape(change):
    assert compare(change(normal(50, 32)), normal(50, 32)).cosine < 0.85


def test_top_answers():
    want = normal(20, 5)
    have = np.concatenate([-want[:5], want[5:]])
    assert compare(have, want, is_classifier=True).top_answers == 0.75
    assert compare(have.argmax(1), want.argmax(1)).cosine == 0.75


def test_it_says_when_the_samples_cannot_judge():
    x = normal(20, 32)
    assert compare(x, x).caveat is None
    assert "too few" in compare(x[:3], x[:3]).caveat
    assert "too alike" in compare(x[[0] * 20], x[[0] * 20]).caveat
    assert "too alike" in compare(500 + x, 500 + x).caveat
