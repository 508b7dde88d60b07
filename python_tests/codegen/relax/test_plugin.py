"""A user's own Relax graph, through TVM's extension points."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_int8cuda
from python_tests.llvm_runner import run_on_llvm
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.codegen.relax import pipeline
from tvm_int8cuda.codegen.relax.codegen import choices_of
from tvm_int8cuda.toolchain.tvm_loader import import_tvm

R, RNG = relax.op, np.random.default_rng(0)
import_tvm()


def module_of(build, *types):
    builder = relax.BlockBuilder()
    params = [relax.Var(f"x{i}", relax.TensorType(*ty)) for i, ty in enumerate(types)]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(build(*params))
        builder.emit_func_output(result)
    return builder.get()


def weights(*shape):
    return relax.const(RNG.integers(-128, 128, shape).astype("int8"))


def real(x, scale, zero=0):
    return R.dequantize(x, relax.const(scale, "float32"), relax.const(zero, "int8"))


def mlp(rows):
    """Two quantized layers, with operators between and after them that are not ours."""
    first, second = weights(64, 48), weights(32, 48)

    def build(x):
        hidden = R.nn.gelu(
            R.matmul(real(x, 0.02, 3), real(first, 0.002)) + relax.const(np.ones(48, "float32"))
        )
        stored = R.quantize(
            R.flip(hidden, 1), relax.const(0.0513, "float32"), relax.const(0, "int8")
        )
        return R.nn.silu(R.matmul(real(stored, 0.0513), R.permute_dims(real(second, 0.003))))

    return module_of(build, ((rows, 64), "int8"))


def convolution():
    filters = weights(16, 16, 3, 3)
    return module_of(
        lambda x: R.nn.conv2d(x, filters, padding=1, out_dtype="int32"), ((2, 16, 7, 7), "int8")
    )


def batched():
    shapes = ((3, 5, 32), "uint8"), ((3, 32, 7), "int8")
    return module_of(lambda a, b: R.matmul(a, b, out_dtype="int32"), *shapes)


CASES = {
    "mlp": (lambda: mlp(5), [(5, 64)], 3),
    "symbolic": (lambda: mlp(tvm.ir.Var("rows", "int64")), [(9, 64)], 3),
    "conv2d": (convolution, [(2, 16, 7, 7)], 3),
    "batched": (batched, [(3, 5, 32), (3, 32, 7)], 2),
}


def prepared(name):
    make, shapes, kernels = CASES[name]
    module = make()
    arrays = [
        RNG.integers(0, 256, s).astype(str(p.ty.dtype))
        for s, p in zip(shapes, module["main"].params, strict=True)
    ]
    return module, arrays, run_on_llvm(module, *arrays)[0], kernels


@pytest.mark.parametrize("name", CASES)
def test_partitioning_makes_composite_functions_that_mean_the_same(name):
    module, arrays, want, kernels = prepared(name)
    partitioned = tvm_int8cuda.partition_for_int8cuda(module, tvm_int8cuda.target("sm_90"))
    ours = [f for f in partitioned.functions.values() if f.attrs.get("Codegen") == "int8cuda"]
    assert len(ours) == kernels
    assert all('"Composite": "int8cuda.' in function.script() for function in ours)
    np.testing.assert_allclose(run_on_llvm(partitioned, *arrays)[0], want, 1e-5, 1e-4)


def test_the_registered_pipeline_and_code_generator_build_with_no_gpu(tmp_path):
    target = tvm_int8cuda.target("sm_90")
    assert "int8cuda" in target.keys
    tvm.compile(mlp(5), target, relax_pipeline="int8cuda").export_library(str(tmp_path / "m.so"))
    assert "int8cuda_gemm" in tvm.runtime.load_module(str(tmp_path / "m.so"))["as_text"]()
    generated = relax.transform.RunCodegen()(tvm_int8cuda.partition_for_int8cuda(mlp(5), target))
    assert generated["main"].script().count("call_dps_packed") == 3
    assert generated.attrs["external_mods"][-1].kind == "static_library"


@pytest.mark.parametrize("prepare", [lambda module, _: module, tvm_int8cuda.partition_for_int8cuda])
def test_the_target_alone_selects_our_pipeline(prepare, tmp_path):
    target = tvm_int8cuda.target("sm_90")
    tvm.compile(prepare(mlp(5), target), target).export_library(str(tmp_path / "m.so"))
    assert "int8cuda_gemm" in tvm.runtime.load_module(str(tmp_path / "m.so"))["as_text"]()


def test_other_targets_keep_the_default_pipeline_of_tvm():
    plain = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
    assert relax.get_default_pipeline(plain).info.name != "int8cuda"


def test_weights_may_be_given_as_to_other_partitioners():
    module = module_of(
        lambda x, w: R.matmul(x, w, out_dtype="int32"), ((5, 32), "int8"), ((32, 16), "int8")
    )
    x, w = (RNG.integers(-9, 9, shape, "int8") for shape in ((5, 32), (32, 16)))
    for partitioned in (
        tvm_int8cuda.partition_for_int8cuda(module, {"x1": w}),
        tvm_int8cuda.partition_for_int8cuda(
            module, {"kind": "cuda", "arch": "sm_80"}, params={"x1": w}
        ),
    ):
        np.testing.assert_array_equal(run_on_llvm(partitioned, x)[0], x.astype("int32") @ w)
    with pytest.raises(Int8CudaError, match="no input 'w'"):
        tvm_int8cuda.partition_for_int8cuda(module, {"w": w})


def test_an_error_in_the_pipeline_keeps_its_type_and_its_text():
    module = tvm_int8cuda.partition_for_int8cuda(mlp(5), tvm_int8cuda.target("sm_80"))
    with pytest.raises(Int8CudaError, match=r"^the module was partitioned for sm_80"):
        tvm.compile(module, tvm_int8cuda.target("sm_90"))


def test_the_search_space_needs_no_extra():
    program = (
        "import sys; sys.modules.update(tornado=None, xgboost=None, torch=None); "
        "import tvm_int8cuda; tvm_int8cuda.tuning_space(64, 64, 64, arch='sm_90')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_module_partitioned_for_another_gpu_is_refused():
    module = tvm_int8cuda.partition_for_int8cuda(mlp(5), tvm_int8cuda.target("sm_80"))
    with pytest.raises(Int8CudaError, match="partitioned for sm_80"):
        pipeline.schedule(module, tvm_int8cuda.target("sm_90"))


def test_importing_tvm_registers_the_plugin_and_loads_none_of_it():
    program = (
        "import sys, tvm; tvm.relax.get_pipeline; "
        "assert 'int8cuda' in tvm.relax.pipeline.PIPELINE_MAP; "
        "print(*(m for m in sys.modules if m.startswith(('tvm_int8cuda.', 'onnx'))))"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    ours = {name.removeprefix("tvm_int8cuda.") for name in loaded.stdout.split()}
    small = {"support", "support.errors", "support.names", "support.tvm_version"}
    assert ours == {"plugin", "codegen", "codegen.registration", *small}


def test_a_function_of_the_other_generation_says_what_to_use():
    with pytest.raises(Int8CudaError, match=r"Use tvm_int8cuda\.compile"):
        tvm_int8cuda.relay_from_onnx("model.onnx")


def test_the_search_space_gives_schedules_that_metaschedule_can_replay_and_build(monkeypatch):
    from tvm.s_tir import meta_schedule as ms

    # The space uses none of TVM's own intrinsics, which take minutes to import under pytest.
    monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", mock.Mock())
    space = tvm_int8cuda.tuning_space(64, 64, 64, arch="sm_90")
    context = ms.TuneContext(space["mod"], target=space["target"], space_generator=space["space"])
    schedules = context.generate_design_space()
    assert len({schedule.mod.script() for schedule in schedules}) == len(schedules) > 1
    replayed = tvm.s_tir.Schedule(context.mod)
    schedules[0].trace.apply_to_schedule(replayed, remove_postproc=False)
    assert "m16n8k32" in replayed.mod.script()
    assert any("tvm_mma_sync" in schedule.mod.script() for schedule in schedules)
    (built,) = space["builder"].build([ms.builder.BuilderInput(replayed.mod, space["target"])])
    assert built.error_msg is None
    assert tvm.runtime.load_module(built.artifact_path).implements_function("main")


@pytest.mark.gpu
def test_metaschedule_tunes_the_search_space(tmp_path, monkeypatch):
    from tvm.s_tir import meta_schedule as ms

    # The space uses none of TVM's own intrinsics, which take minutes to import under pytest.
    monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", mock.Mock())
    space = tvm_int8cuda.tuning_space(64, 64, 64)
    database = ms.tune_tir(
        **space, work_dir=str(tmp_path), max_trials_global=2, num_trials_per_iter=2
    )
    times = [float(record.run_secs[0]) for record in database.get_all_tuning_records()]
    assert len(times) == 2
    assert max(times) < 1  # a failed run is recorded as 1e10


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_pipeline_on_the_gpu(name):
    module, arrays, want, _ = prepared(name)
    executable = tvm.compile(module, tvm_int8cuda.target(), relax_pipeline="int8cuda")
    main = relax.VirtualMachine(executable, tvm.cuda())["main"]
    for _ in range(3):
        got = main(*(tvm.runtime.tensor(array, tvm.cuda()) for array in arrays)).numpy()
        np.testing.assert_allclose(got, want, 1e-5, 1e-4)


def test_results_in_a_tuple_are_fused_as_a_single_one_is():
    def kernels(results):
        def build(x):
            q, k, v = (R.matmul(real(x, 0.02), real(weights(64, 64), 0.002)) for _ in range(3))
            scores = R.matmul(q, R.permute_dims(k, [0, 1, 3, 2]))
            return results(R.matmul(R.nn.softmax(scores), v), x)

        module = tvm_int8cuda.partition_for_int8cuda(module_of(build, ((2, 3, 16, 64), "int8")))
        ours = [f for _, f in module.functions_items() if "Codegen" in f.attrs]
        return sorted(choice.problem.op for choice in choices_of(ours).values())

    alone = kernels(lambda y, x: y)
    assert "attention" in alone
    assert kernels(lambda y, x: relax.Tuple([y, x])) == alone
