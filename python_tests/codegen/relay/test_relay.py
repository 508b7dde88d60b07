"""Against real TVM 0.19. scripts/test runs these in an environment of their own."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import autotvm, relay, te

import tvm_int8cuda
from python_tests.codegen.relay.cases import (
    ARCH,
    Case,
    as_best,
    batch_matmul,
    conv2d,
    dense,
    embedded,
    exported,
    kinds_in,
    qnn_chain,
    random_bytes,
    reference_of,
    run,
    tasks_of,
)
from python_tests.generator import LAYERS, draw, quantized
from python_tests.generator.case import FIXED_FP32
from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda.cli import main
from tvm_int8cuda.driver.verify import cosine


def placeholders(call):
    return [te.placeholder(x.checked_type.shape, x.checked_type.dtype) for x in call.args]


def offered(case, target):
    call = case.module["main"].body
    with target:
        found = relay.backend.te_compiler.get_valid_implementations(
            call.op, call.attrs, placeholders(call), call.checked_type, target
        )
    return [each.name for each in sorted(found, key=lambda each: -each.plevel)]


def ours(op, *backends):
    return [f"{op}_{backend}.int8cuda" for backend in backends]


@pytest.mark.parametrize(
    ("case", "backends", "expected"),
    [
        (dense(), None, ours("dense", "cutlass", "cublas", "tensorcore", "dp4a")),
        (dense(), "tensorcore,cutlass", ours("dense", "tensorcore", "cutlass")),
        (dense("uint8"), None, ours("dense", "cutlass", "cublas")),
        (dense(m=1, n=2, k=10), None, ours("dense", "cutlass")),
        (batch_matmul(), None, ours("batch_matmul", "cutlass", "cublas", "tensorcore", "dp4a")),
        (batch_matmul(False), None, ours("batch_matmul", "cutlass", "cublas")),
        (conv2d(), None, ours("conv2d", "cutlass", "cudnn")),
    ],
)
def test_strategies_come_in_the_shared_order_and_under_its_guards(case, backends, expected):
    names = offered(case, tvm_int8cuda.target(ARCH, backends=backends))
    assert names == expected


@pytest.mark.parametrize("sizes", [(32, 32, 32), (1, 2, 10), (33, 7, 12)])
@pytest.mark.parametrize("b_dtype", ["int8", "uint8"])
@pytest.mark.parametrize("a_dtype", ["int8", "uint8"])
@pytest.mark.parametrize("op", ["dense", "batch_matmul"])
def test_nothing_on_offer_raises(op, a_dtype, b_dtype, sizes):
    """relay.build computes every implementation before it picks one."""
    (m, n, k), batch, target = sizes, (2,) * (op != "dense"), tvm_int8cuda.target(ARCH)
    w = relay.const(random_bytes((*batch, n, k), b_dtype))
    x = random_bytes((*batch, m, k), a_dtype)
    call = Case(x, lambda v: getattr(relay.nn, op)(v, w, out_dtype="int32"), x).module["main"].body
    with target:
        chosen, _ = relay.backend.te_compiler.select_implementation(
            call.op, call.attrs, placeholders(call), call.checked_type, target
        )
    assert chosen.name == f"{op}_cutlass.int8cuda"


def test_other_types_and_other_targets_are_untouched():
    x = np.zeros((64, 64), "float32")
    floats, stock = (
        Case(x, lambda v: relay.nn.dense(v, v), x),
        tvm.target.Target(f"cuda -arch={ARCH}"),
    )
    assert offered(floats, tvm_int8cuda.target(ARCH)) == offered(floats, stock)
    assert offered(dense(), stock) == ["dense_tensorcore.cuda", "dense_int8.cuda"]


def test_a_log_changes_the_backend_and_the_config_that_are_built(tmp_path):
    case, target = dense(), tvm_int8cuda.target(ARCH)
    tasks = tasks_of(case)
    assert set(tasks) == {*ours("dense", "cutlass", "cublas", "tensorcore"), "dense_int8.cuda"}
    assert "tile_n" in tasks["dense_cutlass.int8cuda"].config_space.space_map
    built = [embedded(exported(case.module, target, tmp_path))]
    for name, index in (("dense_cutlass.int8cuda", 1), ("dense_cublas.int8cuda", 0)):
        with as_best(tasks[name], tasks[name].config_space.get(index)):
            built.append(embedded(exported(case.module, target, tmp_path)))
    assert [len(kernels) for kernels in built] == [1, 1, 1]
    assert len(set.union(*built)) == 3


def tensorcore_config(case, op, **knobs):
    """The task, and its first config with these knobs."""
    task = tasks_of(case)[f"{op}_tensorcore.int8cuda"]
    space = task.config_space
    point = [
        [entity.val for entity in choices.entities].index(knobs[name]) if name in knobs else 0
        for name, choices in space.space_map.items()
    ]
    return task, space.get(space.knob2point(point))


WIDE = {"block_row_warps": 2, "block_col_warps": 2, "chunk": 4, "offset": 16, "wmma_m": 16}


@pytest.mark.parametrize("make", [dense, batch_matmul])
def test_the_tensorcore_space_keeps_rows_aligned_and_tiles_inside(make):
    case, op = make(), make.__name__
    task, config = tensorcore_config(case, op, **WIDE)
    assert [entity.val for entity in task.config_space.space_map["offset"].entities] == [0, 16]
    with as_best(task, config):
        source = relay.build(case.module, task.target).get_lib().imported_modules[0].get_source()
    assert set(re.findall(r"load_matrix_sync\(.*, (\d+)\);", source)) == {"80"}

    with pytest.raises(IndexError):
        tensorcore_config(case, op, block_row_warps=4, block_col_warps=4, warp_row_tiles=4)


def drawn_tensorcore_config(case, op, seed):
    task = tasks_of(case)[f"{op}_tensorcore.int8cuda"]
    space = task.config_space
    valid = [i for i in range(space.range_length) if space.is_index_valid(i)]
    return task, space.get(int(np.random.default_rng(seed).choice(valid)))


@pytest.mark.parametrize("make", [dense, batch_matmul])
def test_no_trial_is_spent_on_a_tensorcore_config_that_cannot_be_built(make):
    case = make()
    for seed in range(8):
        task, config = drawn_tensorcore_config(case, make.__name__, seed)
        with task.target:
            (kernel,) = tvm.lower(*task.instantiate(config)).functions.values()
        assert tvm.tir.analysis.verify_gpu_code(kernel, {"max_shared_memory_per_block": 48 * 1024})


def test_tvms_own_tensorcore_space_still_misaligns_rows_of_bytes():
    stock = tvm.target.Target(f"cuda -arch={ARCH}")
    tasks = autotvm.task.extract_from_program(dense().module, {}, stock)
    (space,) = (task.config_space for task in tasks if task.name == "dense_tensorcore.cuda")
    assert [entity.val for entity in space.space_map["offset"].entities] == [0, 8]


@pytest.mark.parametrize("kind", ["dense", "batch_matmul", "conv2d"])
def test_qnn_chains_become_one_kernel_that_means_the_same(kind, tmp_path):
    case = qnn_chain(kind)
    text = tvm_int8cuda.partition_for_int8cuda(case.module, tvm_int8cuda.target(ARCH)).astext(False)
    assert 'Compiler="int8cuda"' in text
    assert not re.search(r"qnn\.|bias_add\(|clip\(", text)
    (stock,) = run(exported(case.module, "llvm", tmp_path), tvm.cpu(), x=case.x)
    difference = np.abs(reference_of(case.module, case.x).astype(int) - stock)
    assert difference.max() <= 1
    assert difference.mean() < 0.01


@pytest.mark.parametrize(
    "seed", [s for s in range(18) if draw(s, LAYERS).kind is not quantized.ties]
)
def test_onnx_graphs_mean_the_same_in_relay(seed, tmp_path):
    case = draw(seed, LAYERS, [FIXED_FP32])
    module = tvm_int8cuda.relay_from_onnx(
        case.model, {"batch": len(next(iter(case.feeds.values())))}
    )
    used = {param.name_hint for param in relay.analysis.free_vars(module["main"].body)}
    outputs = run(
        exported(module, "llvm", tmp_path),
        tvm.cpu(),
        **{k: v for k, v in case.feeds.items() if k in used},
    )
    case.check(dict(zip((value.name for value in case.model.graph.output), outputs, strict=True)))


def test_a_partitioned_encoder_builds_into_one_library(tmp_path):
    target = tvm_int8cuda.target(ARCH)
    module = tvm_int8cuda.partition_for_int8cuda(
        tvm_int8cuda.relay_from_onnx(encoder()[0], "batch=2,seq=9"), target
    )
    kinds = "gemm", "gemm_norm", "projected_attention", "norm"
    assert [kinds_in(module)[kind] for kind in kinds] == [3, 3, 2, 2]
    assert len(embedded(exported(module, target, tmp_path))) >= 5


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_table_and_a_pool_are_partitioned(on_gpu, tmp_path):
    b, target = Builder(), tvm_int8cuda.target(ARCH)
    w = b.DequantizeLinear(b.bytes((16, 3, 3, 3), "int8"), 0.00313, np.int8(0))
    x = b.fake_quantize(b.Conv(b.fake_quantize(b.input(b.normal(2, 3, 9, 9)), 0.03), w), 0.0413)
    x = b.fake_quantize(b.Mul(x, b.fake_quantize(b.Sigmoid(x), 0.0079)), 0.0517)
    model = b.model(b.MaxPool(x, kernel_shape=[2, 2]))
    module = tvm_int8cuda.partition_for_int8cuda(tvm_int8cuda.relay_from_onnx(model, None), target)
    text = module.astext(False)
    assert "int8cuda.max_pool" in text
    assert "sigmoid" not in text
    if on_gpu:
        (got,) = run(exported(module, target, tmp_path), **b.feeds)
        assert np.mean(np.abs(got - ReferenceEvaluator(model).run(None, b.feeds)[0]) > 1e-5) < 0.01


def test_the_command_line_compiles(tmp_path, capsys):
    onnx.save(encoder()[0], tmp_path / "m.onnx")
    arguments = ["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.so"), "--arch", ARCH]
    assert main([*arguments, "--shapes", "batch=2,seq=9"]) == 0
    assert "16 of 16 int8 products offloaded" in capsys.readouterr().out
    assert len(embedded(tmp_path / "m.so")) >= 5
    assert main([*arguments, "--max-shapes", "batch=2,seq=9"]) == 1
    assert "give --shapes" in capsys.readouterr().err


def test_a_function_of_the_other_generation_says_what_to_use():
    with pytest.raises(tvm_int8cuda.Int8CudaError, match="extract_from_program"):
        tvm_int8cuda.tuning_space(64, 64, 64, arch=ARCH)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_examples_in_the_docs_run(on_gpu, tmp_path, monkeypatch):
    text = (Path(__file__).parents[3] / "docs/relay.md").read_text()
    monkeypatch.chdir(tmp_path)
    model, feeds = encoder()
    onnx.save(model, "bert.onnx")
    np.savez("inputs.npz", **feeds)
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if on_gpu or "# needs a GPU" not in block:
            exec(block, scope)
    assert embedded("plain.so")
    assert embedded("partitioned.so")
    if on_gpu:
        assert cosine(scope["hidden"], ReferenceEvaluator(model).run(None, feeds)[0]) > 0.999


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "backend"),
    [
        *(
            (make(), b)
            for make in (dense, batch_matmul)
            for b in ("cutlass", "cublas", "tensorcore", "dp4a")
        ),
        *(
            (case, b)
            for case in (dense("uint8"), batch_matmul(False))
            for b in ("cutlass", "cublas")
        ),
        *((conv2d(), backend) for backend in ("cutlass", "cudnn")),
    ],
)
def test_each_implementation_is_exact(case, backend, tmp_path):
    target = tvm_int8cuda.target(backends=backend)
    assert backend in offered(case, target)[0]
    np.testing.assert_array_equal(
        run(exported(case.module, target, tmp_path), x=case.x)[0], case.want
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "batch_matmul", "conv2d"])
def test_partitioned_qnn_chains_run(kind, tmp_path):
    case, target = qnn_chain(kind), tvm_int8cuda.target()
    (got,) = run(
        exported(tvm_int8cuda.partition_for_int8cuda(case.module), target, tmp_path), x=case.x
    )
    assert np.abs(got.astype(int) - reference_of(case.module, case.x)).max() <= 1


@pytest.mark.gpu
def test_autotvm_measures_with_its_stock_tuner_builder_and_runner(tmp_path):
    case, log = dense(), str(tmp_path / "log.json")
    option = autotvm.measure_option(
        autotvm.LocalBuilder(timeout=120), autotvm.LocalRunner(timeout=60)
    )
    tuner = autotvm.tuner.GridSearchTuner(tasks_of(case)["dense_cublas.int8cuda"])
    tuner.tune(2, option, callbacks=[autotvm.callback.log_to_file(log)])
    assert [result.error_no for _, result in autotvm.record.load_from_file(log)] == [0, 0]
    default = exported(case.module, tvm_int8cuda.target(), tmp_path)
    with autotvm.apply_history_best(log):
        tuned = exported(case.module, tvm_int8cuda.target(), tmp_path)
    assert embedded(tuned) != embedded(default)
    np.testing.assert_array_equal(run(tuned, x=case.x)[0], case.want)


def assert_config_is_exact(case, task, config, folder):
    with as_best(task, config):
        library = exported(case.module, task.target, folder)
    np.testing.assert_array_equal(run(library, x=case.x)[0], case.want)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [dense, batch_matmul])
def test_a_padded_tensorcore_config_is_exact(make, tmp_path):
    case = make()
    assert_config_is_exact(case, *tensorcore_config(case, make.__name__, **WIDE), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("make", [dense, batch_matmul])
def test_any_tensorcore_config_is_exact(make, seed, tmp_path):
    case = make()
    assert_config_is_exact(case, *drawn_tensorcore_config(case, make.__name__, seed), tmp_path)


@pytest.mark.gpu
def test_the_command_line_tunes_and_runs(tmp_path, capsys):
    case = draw(8, [quantized.ties], [FIXED_FP32])
    onnx.save(case.model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **case.feeds)
    common = [
        str(tmp_path / "m.onnx"),
        "--records",
        str(tmp_path / "r.jsonl"),
        "--backends",
        "cutlass",
    ]
    batch = len(next(iter(case.feeds.values())))
    assert main(["tune", *common, "--shapes", f"batch={batch}", "--budget", "2"]) == 0
    assert (
        main(
            [
                "run",
                *common,
                "--inputs",
                str(tmp_path / "in.npz"),
                "--outputs",
                str(tmp_path / "out.npz"),
            ]
        )
        == 0
    )
    case.check(dict(np.load(tmp_path / "out.npz")))
    shapes = ["--shapes", f"batch={batch}"]
    assert main(["verify", *common, *shapes]) == 0
    capsys.readouterr()
    assert main(["bench", *common, *shapes, "--profile"]) == 0
    assert "cutlass" in capsys.readouterr().out
