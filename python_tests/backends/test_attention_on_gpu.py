"""Ragged attention, whose operands need more care than a problem's own sample takes."""

import numpy as np
import pytest

from python_tests.attention_cases import RAGGED, ragged_operands
from python_tests.backends.test_kernels_on_gpu import run
from python_tests.kernel_cases import case
from tvm_int8cuda.problems.agreement import disagreement

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("c", [case(None, p, arch, **w) for p, arch, w in RAGGED], ids=str)
def test_a_ragged_batch_agrees_and_leaves_later_rows_alone(c):
    operands = ragged_operands(c.problem, np.random.default_rng(0))
    assert disagreement(c.problem, run(c, operands), c.problem.evaluate(operands)) is None
