"""Each shows a fault of TVM's. When one of them fails, its workaround can go."""

import inspect

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.backend.cuda import export_cuda_host

from python_tests.generator import LAYERS, draw
from python_tests.generator.case import FREE_FP32
from python_tests.generator.known import OUTPUTS_BEHIND_A_VIEW
from tvm_int8cuda.backends.tir import Dp4a, TensorCore
from tvm_int8cuda.backends.tir.configs import Wmma
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relax import codegen, pipeline, workarounds
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.codegen.targets import make_target
from tvm_int8cuda.problems import Epilogue, Gemm
from tvm_int8cuda.support.gpu import Gpu
from tvm_int8cuda.toolchain import tvm_source
from tvm_int8cuda.toolchain.build import ToolError, Unit, compile_unit, compile_units, link_object

TARGET = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="cuda_host")


def function_of(backend, problem):
    return backend.prim_func(problem, backend.configs(problem, Gpu(90), problem)[0], Gpu(90))


def test_storage_rewrite_mixes_the_types_of_shared_buffers():
    function = TensorCore().prim_func(
        Gemm(256, 256, 512), Wmma(16, 16, 2, 2, 2, 2, 128, 2), Gpu(90)
    )
    with tvm_source.source_only():
        with tvm.transform.PassContext(config=tvm_source.WMMA_LOWERING):
            assert "mma_sync" in tvm.tirx.build(function, TARGET).imports[0].inspect_source("cuda")
        with pytest.raises(tvm.error.InternalError, match="element type must match"):
            tvm.tirx.build(function, TARGET)


def test_mixed_dp4a_is_not_declared():
    with tvm_source.source_only():
        built = tvm.tirx.build(function_of(Dp4a(), Gemm(8, 8, 16, a_dtype="uint8")), TARGET)
    source = built.imports[0].inspect_source("cuda")
    with pytest.raises(ToolError, match="__dp4a"):
        compile_unit(Unit(source, 90))
    assert compile_unit(Unit(tvm_source.with_mixed_dp4a(source), 90)).exists()


def test_two_sources_define_the_same_helpers_for_fp16():
    problems = [Gemm(8, 8, k, epilogue=Epilogue("float16")) for k in (16, 32)]
    kernels = [Dp4a().kernel(p, Dp4a().configs(p, Gpu(90), p)[0], Gpu(90)) for p in problems]
    assert link_object(compile_units([kernel.unit(Gpu(90)) for kernel in kernels])).exists()
    with tvm_source.source_only():
        built = tvm.tirx.build(function_of(Dp4a(), problems[0]), TARGET)
    source = built.imports[0].inspect_source("cuda")
    stock = [Unit(source.replace("main_kernel", name), 90) for name in ("first", "second")]
    with pytest.raises(ToolError, match="multiple definition"):
        link_object(compile_units(stock))


def test_the_host_source_defines_what_an_export_adds_again():
    function = function_of(Dp4a(), Gemm(8, 8, 16)).with_attr("global_symbol", "f")
    with tvm_source.source_only():
        stock = export_cuda_host(tvm.tirx.build(function, TARGET))
    ours = tvm_source.cuda_source_with_host(function, TARGET)
    for symbol in ("__tvm_ffi__library_ctx =", "__tvm_ffi_main("):
        assert symbol in stock
        assert symbol not in ours


def outputs_are_the_callers_own(case):
    """Whether a generated graph, built for free sizes, returns only what each call allocates."""
    target = make_target(Gpu(90))
    plan = make_plan(case.model, Gpu(90), Options(**case.options))
    module, _ = pipeline.build(
        *pipeline.schedule(to_module(plan.graph, plan.strategy), target), target
    )
    origins = [call.script() for call in workarounds.returned_calls(module["main"]).values()]
    return any("alloc_storage" in text for text in origins) and not any(
        "get_cached_alloc" in text or "run_graph" in text for text in origins
    )


def test_cuda_graphs_keep_the_storage_of_outputs_behind_a_view(monkeypatch):
    monkeypatch.setattr(codegen, "external_modules", lambda *_: [])  # nothing here needs nvcc
    drawn = [draw(seed, LAYERS, [FREE_FP32]) for seed in range(18)]
    assert all(map(outputs_are_the_callers_own, drawn + OUTPUTS_BEHIND_A_VIEW))
    monkeypatch.setattr(pipeline, "rewrite_cuda_graph", relax.transform.RewriteCUDAGraph())
    assert not any(map(outputs_are_the_callers_own, OUTPUTS_BEHIND_A_VIEW))


def test_tvm_compiles_cuda_with_fast_math():
    assert "--use_fast_math" in inspect.getsource(tvm.support.nvcc)
    assert not any("fast" in flag for flag in Unit("", 90).flags)


def test_an_empty_constant_cannot_be_loaded(tmp_path):
    def reloaded(module, path):
        tvm.compile(module, "llvm").export_library(str(path))
        return relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]()

    builder = relax.BlockBuilder()
    with builder.function("main", []):
        builder.emit_func_output(relax.const(np.zeros((2, 0), "float32")))
    module = builder.get()
    assert reloaded(workarounds.fold_constants(module), tmp_path / "made.so").shape == (2, 0)
    with pytest.raises(RuntimeError, match="Invalid DLTensor"):
        reloaded(module, tmp_path / "stored.so")
