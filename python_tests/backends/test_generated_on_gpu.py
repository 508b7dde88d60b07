"""Generated kernels against the reference, on the data that their graphs give them."""

import dataclasses

import pytest

from python_tests.generated_cases import NAMED, assert_close, random_case
from tvm_int8cuda.backends import harness
from tvm_int8cuda.backends.joining import units_of
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu, devices
from tvm_int8cuda.toolchain.build import compile_units, link_library

CASES = [*NAMED, *map(random_case, range(63))]
GROUPS = [CASES[first : first + 7] for first in range(0, len(CASES), 7)]


def built(cases, arch, machine):
    """Each program's kernel, and a library that has them all."""
    strategy = Strategy(Gpu(arch))
    kernels = {p: strategy.choose(p).kernels[0] for case in cases for p in case.programs}
    units = units_of(kernels.values(), Gpu(arch)).values()
    units = [dataclasses.replace(u, machine=None if arch == machine else machine) for u in units]
    return kernels, link_library(compile_units([*units, harness.harness_unit(Gpu(machine))]))


def check(case, kernels, library):
    for sizes, inputs, _ in case.runs():
        sized = {program.at(sizes): kernels[program] for program in case.programs}

        def run(problem, operands, sized=sized):
            got = harness.run(library, problem, sized[problem], operands)[0]
            assert_close(got, problem.evaluate(operands), f"{case}: {problem}")
            return got

        interpret(case.generated, inputs, sizes, run)


@pytest.mark.gpu
@pytest.mark.parametrize("group", range(len(GROUPS)))
def test_agrees_with_the_reference(group):
    machine = devices()[0].gpu.arch
    kernels, library = built(GROUPS[group], 75 if group % 4 == 1 else machine, machine)
    for case in GROUPS[group]:
        check(case, kernels, library)


def test_kernels_share_a_file_that_compiles():
    kernels, library = built(GROUPS[1], 75, 75)
    assert len(set(units_of(kernels.values(), Gpu(75)).values())) < len(kernels) / 4
    assert all(kernel.name.encode() in library.read_bytes() for kernel in kernels.values())
