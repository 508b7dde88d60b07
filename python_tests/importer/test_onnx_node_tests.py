"""ONNX's own test cases: for quantization, and for every other operator that we convert."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from python_tests.llvm_runner import run_on_llvm
from python_tests.onnx_builder import Builder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, Plan, make_plan
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.codegen.signature import signature_of
from tvm_int8cuda.driver.compile import compile_plan
from tvm_int8cuda.graph.ir import Graph
from tvm_int8cuda.graph.ops import GraphError
from tvm_int8cuda.importer import import_onnx
from tvm_int8cuda.importer.operator import CONVERTERS
from tvm_int8cuda.passes import canonicalize, fuse
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu, devices

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = [case for case in collect_testcases(None) if case.data_sets]
QUANTIZATION = [
    c
    for c in CASES
    if re.match(r"test_(\w*quantizelinear|qlinear|\w+integer(_with|$))", c.name)
    and "scatter" not in c.name
]


def arrays(values):
    """We compute bfloat16 as float32."""
    found = [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
        for v in values
    ]
    return [x.astype("float32") if x.dtype.name == "bfloat16" else x for x in found]


def feeds(case):
    return dict(
        zip(
            (value.name for value in case.model.graph.input),
            arrays(case.data_sets[0][0]),
            strict=True,
        )
    )


def is_plain(case):
    """Of 8- or 16-bit integers."""
    kinds = {array.dtype.name for values in case.data_sets[0] for array in arrays(values)}
    return kinds <= {
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "float16",
        "float32",
    }


def check(case, outputs, tolerance=1e-6):
    for have, want in zip(outputs, arrays(case.data_sets[0][1]), strict=True):
        assert (have.dtype, have.shape) == (want.dtype, want.shape), case.name
        np.testing.assert_allclose(have, want, tolerance, tolerance, err_msg=case.name)


PLAIN = [case for case in QUANTIZATION if is_plain(case)]


def test_the_cases_were_found():
    assert len(PLAIN) >= 28


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.name)
def test_quantization_of_integers_passes(case):
    plan = make_plan(case.model, Gpu(90), Options())
    check(case, plan.run_reference(feeds(case)).values())
    check(case, run_on_llvm(to_module(plan.graph, plan.strategy), *feeds(case).values()))


def plan_of(graph):
    strategy = Strategy(devices()[0].gpu if devices() else Gpu(90))
    canonicalize(graph)
    fuse(graph, strategy, "fp32")
    return Plan(graph, strategy, signature_of(graph))


def run_together(taken, run):
    """The outputs of each (case, graph, inputs), from one model, as building takes seconds."""
    inputs, outputs, given = {}, {}, {}
    for case, graph, own in taken:
        for joint, part in ((inputs, graph.inputs), (outputs, graph.outputs), (given, own)):
            joint |= {f"{case.name}/{name}": value for name, value in part.items()}
    found = run(plan_of(Graph(inputs, outputs)), given)
    for case, *_ in taken:
        yield case, [x for name, x in found.items() if name.startswith(f"{case.name}/")]


RUNS = [
    pytest.param(Plan.run_reference, id="reference"),
    pytest.param(lambda plan, given: compile_plan(plan)(given), id="gpu", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("part", range(2))
def test_quantization_of_integers_passes_side_by_side(part, run):
    taken = [(case, import_onnx(case.model), feeds(case)) for case in PLAIN[part::2]]
    for case, outputs in run_together(taken, run):
        check(case, outputs)


@pytest.mark.parametrize(
    "case", [c for c in QUANTIZATION if not is_plain(c)], ids=lambda case: case.name
)
def test_other_quantization_is_refused_by_name(case):
    with pytest.raises(Int8CudaError, match=r"type \w+: (De)?[qQ]uantizeLinear"):
        make_plan(case.model, Gpu(90), Options())


# The cases that we refuse, as patterns of their names, and what each refusal must say.
REFUSED = {
    r"_uint(32|64)$": r"type uint(32|64)",
    r"_bitwise_.*_ui64": "type uint64",
    r"_bitshift_.*_int64": "shifts of int64",
    r"_equal_string": "type string",
    r"_attention_.*(with_past|padded_kv|nonpad|ext_cache)": "key-value cache",
    r"_(averagepool|maxpool|convtranspose)_3d": "three-dimensional",
    r"_batchnorm_.*training_mode": "training_mode=1",
    r"_scatter.*_mean_integer": "cannot average int64",
    r"_training_dropout": "training mode",
    r"_maxpool_with_argmax": "optional outputs",
}
# The cases that we must never refuse. One in neither list comes from another version of onnx.
ACCEPTED = {
    f"test_{name}"
    for line in (Path(__file__).parent / "accepted_node_cases.txt").read_text().splitlines()
    if not line.startswith("#")
    for name in line.split()
}


def single_operator_cases():
    for case in CASES:
        nodes = case.model.graph.node
        if len(nodes) == 1 and ("", nodes[0].op_type) in CONVERTERS and case not in QUANTIZATION:
            if all(
                isinstance(x, np.ndarray | np.generic) and x.size
                for part in case.data_sets[0]
                for x in part
            ):
                yield case


def op_of(case):
    return case.model.graph.node[0].op_type


def imported(case):
    """With all inputs but the first as constants, as shapes and axes must be."""
    model, given = onnx.ModelProto(), feeds(case)
    model.CopyFrom(case.model)
    first_constant = 0 if op_of(case) in ("Range", "ConstantOfShape") else 1
    for name in list(given)[first_constant:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(given.pop(name), name))
    return import_onnx(model), given


def pinned_reason(case):
    if case.name in ACCEPTED:
        return None
    return next((why for names, why in REFUSED.items() if re.search(names, case.name)), None)


def check_loosely(case, outputs):
    check(case, outputs, 2e-2 if "bf16" in case.name else 5e-3 if "16" in case.name else 1e-4)


SINGLE = list(single_operator_cases())
OPERATORS = sorted({op_of(case) for case in SINGLE if case.name in ACCEPTED})


def taken_cases(op):
    for case in SINGLE:
        if op_of(case) == op and case.name in ACCEPTED:
            yield case, *imported(case)


def test_no_accepted_case_is_left_out():
    """As it would be if its operator lost its converter."""
    known = ACCEPTED & {case.name for case in CASES}
    assert len(known) > len(ACCEPTED) / 2
    assert known <= {case.name for case in SINGLE}


@pytest.mark.parametrize("case", list(filter(pinned_reason, SINGLE)), ids=lambda case: case.name)
def test_a_refusal_gives_its_reason(case):
    with pytest.raises(Int8CudaError, match=pinned_reason(case)):
        imported(case)


def test_a_case_in_neither_list_is_right_or_is_refused():
    for case in SINGLE:
        if case.name in ACCEPTED or pinned_reason(case):
            continue
        try:
            graph, given = imported(case)
        except Int8CudaError as error:
            if not isinstance(error.__cause__, GraphError | None):
                raise  # the converter crashed, where it should have refused
            warnings.warn(f"add {case.name} to REFUSED, or support it: {error}", stacklevel=1)
        else:
            check_loosely(case, plan_of(graph).run_reference(given).values())
            warnings.warn(f"add {case.name} to accepted_node_cases.txt", stacklevel=1)


@pytest.mark.parametrize("op", OPERATORS)
def test_every_other_operator_is_right(op):
    cases = [(case, plan_of(graph), given) for case, graph, given in taken_cases(op)]
    for case, plan, given in cases:
        check_loosely(case, plan.run_reference(given).values())
    # Building takes time, so only the first is built, and those on bools, which TVM handles apart.
    for case, plan, given in (cases[0], *(c for c in cases[1:] if "bool" in c[0].name)):
        if given:
            found = run_on_llvm(to_module(plan.graph, plan.strategy), *given.values())
            named = dict(zip(plan.graph.outputs, found, strict=True))
            check_loosely(case, plan.signature.trimmed(named).values())


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("part", range(4))
def test_every_other_operator_side_by_side(part, run):
    """test_indexing.py runs those whose sizes depend on values."""
    firsts = (next(taken_cases(op)) for op in OPERATORS[part::4])
    taken = [each for each in firsts if not each[1].counted]
    for case, outputs in run_together(taken, run):
        check_loosely(case, outputs)


@pytest.mark.parametrize("run", RUNS)
def test_powers_of_integers_are_exact(run):
    b, bases, exponents = Builder(), np.arange(-20, 21)[:, None], np.arange(11)
    squares = b.input(np.arange(41, dtype="int32") ** 2)
    model = b.model(b.Pow(b.input(bases), b.input(exponents)), b.Pow(squares, 0.5))
    powers, roots = run(plan_of(import_onnx(model)), b.feeds).values()
    np.testing.assert_array_equal(powers, bases**exponents)
    np.testing.assert_array_equal(roots, np.arange(41))
