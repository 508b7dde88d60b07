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
    got, want = run(c, operands), c.problem.evaluate(operands)
    rows, wanted = (x["out"].reshape(-1, x["out"].shape[-1]) for x in (got, want))
    end = operands["starts"][-1]
    assert len(np.unique(rows[end:].view("uint8"))) == 1  # the harness's poison
    rows[end:] = wanted[end:]
    assert disagreement(c.problem, got, want) is None
