"""What no pattern matches becomes a few generated kernels, which compute the same."""

import pytest

from python_tests.generated_cases import KINDS, NAMED, assert_close, random_case
from tvm_int8cuda.graph.interpreter import interpret


@pytest.mark.parametrize("case", [*NAMED, *map(random_case, range(200))], ids=str)
def test_nothing_is_left_and_the_results_are_the_same(case):
    assert {n.op for n in case.generated.nodes()} <= {
        "input",
        "const",
        "kernel",
        "output",
        "reshape",
    }
    for sizes, inputs, expected in case.runs():
        assert_close(interpret(case.generated, inputs, sizes), expected)


@pytest.mark.parametrize("case", NAMED, ids=str)
def test_launches_are_few(case):
    assert 1 <= len(case.programs) <= KINDS[case.name][0]
