"""ONNX's own test cases: for quantization, and for every other operator that we convert."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tvm_int8cuda
from python_tests.llvm_runner import run_on_llvm
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.plan import Options, Plan, make_plan
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.codegen.signature import signature_of
from tvm_int8cuda.driver.compile import compile_plan
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.graph.ops import GraphError
from tvm_int8cuda.importer import import_onnx
from tvm_int8cuda.importer.operator import CONVERTERS
from tvm_int8cuda.passes import canonicalize, fuse
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu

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
    """Of 8- or 16-bit integers, without blocking."""
    kinds = {array.dtype.name for values in case.data_sets[0] for array in arrays(values)}
    return "block" not in case.name and kinds <= {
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
        assert (have.dtype, have.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(have, want, tolerance, tolerance)


PLAIN = [case for case in QUANTIZATION if is_plain(case)]


def test_the_cases_were_found():
    assert len(PLAIN) >= 28


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.name)
def test_quantization_of_integers_passes(case):
    plan = make_plan(case.model, Gpu(90), Options())
    check(case, plan.run_reference(feeds(case)).values())
    check(case, run_on_llvm(to_module(plan.graph, plan.strategy), *feeds(case).values()))


@pytest.mark.gpu
@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.name)
def test_quantization_of_integers_passes_on_the_gpu(case):
    check(case, tvm_int8cuda.compile(case.model)(feeds(case)).values())


@pytest.mark.parametrize(
    "case", [c for c in QUANTIZATION if not is_plain(c)], ids=lambda case: case.name
)
def test_other_quantization_is_refused_by_name(case):
    with pytest.raises(
        Int8CudaError, match=r"(type \w+|blocked quantization): (De)?[qQ]uantizeLinear"
    ):
        make_plan(case.model, Gpu(90), Options())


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


def planned(case):
    """With all inputs but the first as constants, as shapes and axes must be. None if refused."""
    model, given, strategy = onnx.ModelProto(), feeds(case), Strategy(Gpu(90))
    model.CopyFrom(case.model)
    for name in list(given)[op_of(case) not in ("Range", "ConstantOfShape") :]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(given.pop(name), name))
    try:
        graph = import_onnx(model)
    except Int8CudaError as error:
        if not isinstance(error.__cause__, GraphError | None):
            raise  # the converter crashed, where it should have refused
        return None
    canonicalize(graph)
    fuse(graph, strategy, "fp32")
    return Plan(graph, strategy, signature_of(graph)), given


def check_loosely(case, outputs):
    try:
        check(case, outputs, 2e-2 if "bf16" in case.name else 5e-3 if "16" in case.name else 1e-4)
    except AssertionError as error:
        raise AssertionError(case.name) from error


OPERATORS = sorted(set(map(op_of, single_operator_cases())))


def taken_cases(op):
    for case in single_operator_cases():
        if op_of(case) == op and (found := planned(case)):
            yield case, *found


@pytest.mark.parametrize("op", OPERATORS)
def test_every_other_operator_is_right_or_is_refused(op):
    cases = list(taken_cases(op))
    for case, plan, given in cases:
        check_loosely(case, interpret(plan.graph, given, {}).values())
    # Building takes time, so only the first is built, and those on bools, which TVM handles apart.
    for case, plan, given in (cases[0], *(c for c in cases[1:] if "bool" in c[0].name)):
        if given:
            check_loosely(case, run_on_llvm(to_module(plan.graph, plan.strategy), *given.values()))


IMAGE_OPERATORS = (
    *("Resize", "Upsample", "ConvTranspose", "InstanceNormalization", "GroupNormalization"),
    *("SpaceToDepth", "DepthToSpace", "Pad"),
)


@pytest.mark.parametrize("op", IMAGE_OPERATORS)
def test_no_case_of_an_image_operator_is_refused(op):
    cases = [c for c in single_operator_cases() if op_of(c) == op and "3d" not in c.name]
    assert cases
    assert [case.name for case in cases if not planned(case)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPERATORS)
def test_every_other_operator_on_the_gpu(op):
    case, plan, given = next(taken_cases(op))
    check_loosely(case, compile_plan(plan)(given).values())
