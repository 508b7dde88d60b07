import numpy as np
import pytest
from tvm import relax

import tvm_int8cuda
from python_tests.llvm_runner import run_on_llvm
from python_tests.onnx_builder import Builder
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.support.gpu import Gpu

INFINITE_ROWS = np.array(
    [[-np.inf] * 3, [np.inf] * 3, [-np.inf, 1, np.inf], [np.finfo("d").min] * 3]
)


def maximum_module():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((4, 3), "float64"))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(relax.op.max(x, [1]))
        builder.emit_func_output(result)
    return builder.get()


def test_tvms_maximum_is_never_minus_infinity():
    """When this fails, the pass can go."""
    assert np.isfinite(run_on_llvm(maximum_module(), INFINITE_ROWS)[0][0])


def on_llvm(model, feeds, **options):
    plan = make_plan(model, Gpu(90), Options(**options))
    return run_on_llvm(to_module(plan.graph, plan.strategy), *map(feeds.get, plan.signature.inputs))


def on_the_reference(model, feeds, **options):
    return make_plan(model, Gpu(90), Options(**options)).run_reference(feeds).values()


def on_the_gpu(model, feeds, **options):
    return tvm_int8cuda.compile(model, **options)(feeds).values()


def results(run, b, outputs, **options):
    quantized = b.QuantizeLinear(b.input(b.normal(2)), 0.1)  # or the model would be refused
    return [each.tolist() for each in run(b.model(*outputs, quantized), b.feeds, **options)][:-1]


@pytest.mark.parametrize("run", [on_llvm, pytest.param(on_the_gpu, marks=pytest.mark.gpu)])
def test_extremes_of_infinities(run):
    b = Builder()
    rows = b.input(INFINITE_ROWS)
    got = results(run, b, [reduce(rows, [1], keepdims=0) for reduce in (b.ReduceMax, b.ReduceMin)])
    assert got == [INFINITE_ROWS.max(1).tolist(), INFINITE_ROWS.min(1).tolist()]


@pytest.mark.parametrize("run", [on_the_reference, pytest.param(on_the_gpu, marks=pytest.mark.gpu)])
def test_extremes_of_no_values(run):
    b, outputs, wanted = Builder(), [], []
    for dtype in ("float64", "float32", "float16", "int64", "int32", "uint8"):
        empty = b.Slice(b.input(np.ones((1, 3), dtype), free=("length",)), [1], [1 << 40], [0])
        outputs += [reduce(empty, [0], keepdims=0) for reduce in (b.ReduceMax, b.ReduceMin)]
        is_float = "float" in dtype
        limits = (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        wanted += [[limit] * 3 for limit in limits]
    assert results(run, b, outputs, max_shapes="length=9") == wanted
