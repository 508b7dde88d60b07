"""The comparison that the GPU tests and the tuner rely on must be able to fail."""

import numpy as np
import pytest

from python_tests.kernel_cases import CASES
from tvm_int8cuda.problems import Epilogue, Gemm, serial
from tvm_int8cuda.problems.agreement import disagreement

SMALL = list(dict.fromkeys(case.problem for case in CASES if case.problem.traffic < 2e5))


@pytest.mark.parametrize("problem", SMALL, ids=str)
def test_one_unwritten_element_is_noticed(problem):
    expected = problem.evaluate(problem.sample(np.random.default_rng(0)))
    assert disagreement(problem, expected, expected) is None
    expected.pop("board", None)  # scratch memory
    for name, array in expected.items():
        poison = np.frombuffer(b"\xfb" * array.itemsize, array.dtype)[0]
        damaged = array.copy()
        damaged.flat[np.nan_to_num(np.abs(array.astype("float64") - poison)).argmax()] = poison
        assert name in disagreement(problem, expected | {name: damaged}, expected)
    assert serial.loads(serial.dumps(problem)) == problem


def test_rounding_the_wrong_way_is_noticed():
    problem = Gemm(50, 50, 64, epilogue=Epilogue("int8"))
    operands = problem.sample(np.random.default_rng(0))
    floored = problem.evaluate(operands | {"bias": operands["bias"] - np.float32(0.5)})
    assert disagreement(problem, floored, problem.evaluate(operands))
