"""With no GPU, this is all that reads most kernels' headers.

nvcc's front end instantiates every case that the GPU tests run, which is quick. One kernel of each
kind is then assembled for each architecture: only ptxas checks inline PTX.
"""

import collections
import dataclasses
import functools
import re
import subprocess

import pytest

from python_tests.generated_cases import NAMED
from python_tests.kernel_cases import CASES, PROBLEM_KINDS, Case
from tvm_int8cuda.backends.harness import harness_unit
from tvm_int8cuda.backends.joining import joint_unit, units_of
from tvm_int8cuda.backends.registry import ALL_BACKENDS, backends_for
from tvm_int8cuda.backends.tir import TirBackend
from tvm_int8cuda.problems import Gemm
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu
from tvm_int8cuda.toolchain.build import PACKAGE, ToolError, compile_unit
from tvm_int8cuda.toolchain.locate import find_cutlass, find_cxx

ARCHES = (75, 89, 90, 100, 120)
FRONT_END, DEVICE_CODE = ("-ptx", "-fdevice-syntax-only"), ("-cubin",)


def compile_device_code(unit, phases, folder):
    """This skips the host compiler, which would take two thirds of the time."""
    if unit.libraries:  # only the toolchain knows where their headers are
        compile_unit(unit)
        return
    (folder / "unit.cu").write_text(unit.source)
    command = [unit.toolkit.nvcc, "-ccbin", find_cxx(), *unit.flags, *phases, "unit.cu"]
    subprocess.run([*command, f"-I{PACKAGE}", f"-I{find_cutlass()}"], cwd=folder, check=True)


@functools.cache
def programs():
    return [program for case in NAMED for program in case.programs]


@functools.cache
def one_of_each_kind(arch):
    """By backend and config kind and, for our small kernels, by the function that is launched."""
    gpu, kernels = Gpu(arch), {}
    strategy = Strategy(gpu)
    for problem in [*(case.problem for case in CASES), *programs()]:
        for backend in strategy.candidates(problem):
            for config in backend.configs(problem, gpu, problem):
                key = backend, type(config), type(problem) if backend.name == "cuda" else None
                if key not in kernels:
                    kernels[key] = backend.kernel(problem, config, gpu)
    return kernels


def assembled(arch):
    return list(dict.fromkeys(units_of(one_of_each_kind(arch).values(), Gpu(arch)).values()))


def instantiated():
    """All as for sm_90, which has the most shared memory. TVM's kernels have no templates."""
    gpu, alike = Gpu(90), collections.defaultdict(list)
    for case in CASES:
        if not isinstance(backends_for(case.problem).get(case.backend), TirBackend):
            alike[case.kernel().prelude].append(case.kernel())
    generated = units_of((Strategy(gpu).choose(p).kernels[0] for p in programs()), gpu)
    return [*(joint_unit(each, gpu) for each in alike.values()), *set(generated.values())]


def test_every_case_is_instantiated(tmp_path):
    for unit in instantiated():
        compile_device_code(unit, FRONT_END, tmp_path)


@pytest.mark.parametrize("arch", [arch for arch in ARCHES if arch != 90])
def test_each_kind_of_kernel_is_assembled(arch, tmp_path):
    for unit in assembled(arch):
        compile_device_code(unit, DEVICE_CODE, tmp_path)


def test_each_kind_of_kernel_is_built_whole_for_sm_90():
    for unit in [*assembled(90), harness_unit(Gpu(90))]:
        compile_unit(unit)


def test_every_header_is_reached():
    reached = {
        header for unit in [*assembled(90), harness_unit(Gpu(90))] for header in unit.headers
    }
    assert set((PACKAGE / "backends").rglob("*.cuh")) - reached == set()


@pytest.mark.parametrize("arch", ARCHES)
def test_every_config_kind_in_the_registry_is_reached(arch):
    registered = {(backend, kind) for backend in ALL_BACKENDS for kind in backend.config_kinds}
    needs_hopper = re.compile("Wgmma|Tma|Teams").search
    applies = {(b, kind) for b, kind in registered if arch == 90 or not needs_hopper(kind.__name__)}
    assert {key[:2] for key in one_of_each_kind(arch)} == applies


@pytest.mark.parametrize(
    ("backend", "fields", "message"),
    [
        ("cutlass", {"shared_bytes": 0}, "Kernel.shared_bytes is not"),
        ("cutlass", {"shared_bytes": 64 << 10}, "Kernel.shared_bytes is not"),
        ("dp4a", {"recordable": True}, "Stream"),
    ],
)
def test_a_kernel_whose_fields_are_untrue_does_not_compile(backend, fields, message):
    kernel = dataclasses.replace(Case(backend, Gemm(1, 2, 10), 75).kernel(), **fields)
    with pytest.raises(ToolError, match=message):
        compile_unit(kernel.unit(Gpu(75)))


def test_every_kind_of_problem_in_the_registry_has_a_case():
    assert {type(case.problem) for case in CASES} | set(map(type, programs())) == PROBLEM_KINDS
