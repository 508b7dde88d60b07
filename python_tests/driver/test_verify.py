"""`verify` passes what is right, and fails each of the faults that are injected here."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from python_tests.onnx_builder import Builder, encoder
from tvm_int8cuda.cli import main
from tvm_int8cuda.codegen.plan import Options, Plan, make_plan
from tvm_int8cuda.driver import verify as verifying
from tvm_int8cuda.driver.verify import Verifier, launches
from tvm_int8cuda.driver.verify.cases import cases_for
from tvm_int8cuda.driver.verify.closeness import closeness
from tvm_int8cuda.graph import interpreter
from tvm_int8cuda.problems import Attention, Gemm
from tvm_int8cuda.support.gpu import Gpu

SHAPES = ("--shapes", "batch=4,seq=24")
LIMITS = ("--max-shapes", "batch=4,seq=24")


@pytest.fixture
def verify(tmp_path, capsys):
    """Gives the exit status, and all that was printed."""

    def run(model, *options, device="cpu"):
        onnx.save(model, tmp_path / "m.onnx")
        status = main(["verify", str(tmp_path / "m.onnx"), "--device", device, *options])
        return status, "".join(capsys.readouterr())

    return run


def spoil(monkeypatch, owner, method, change):
    """`change` alters, in place, the first array that the method returns."""
    right = getattr(owner, method)

    def wrong(*arguments):
        results = {name: array.copy() for name, array in right(*arguments).items()}
        change(next(iter(results.values())))
        return results

    monkeypatch.setattr(owner, method, wrong)


def tall_product(out):
    b = Builder()
    y = b.dense(b.fake_quantize(b.input(b.normal(4096, 32)), 0.03), 32, 32)
    return b.model(b.QuantizeLinear(y, 0.2, np.int8(0)) if out == "bytes" else y)


def running_sums():
    """The second CumSum is in float64, which is left to TVM. Its result is quantized for a product."""
    b = Builder()
    x = b.dense(b.fake_quantize(b.input(b.normal(16, 32)), 0.03), 32, 32)
    y = b.QuantizeLinear(b.CumSum(x, np.array(0)), 0.1, np.int8(0))
    steps = b.Cast(b.CumSum(b.Cast(y, to=TensorProto.DOUBLE), np.array(1)), to=TensorProto.FLOAT)
    return b.model(b.dense(b.fake_quantize(steps, 8.0), 32, 32))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("padding", ["auto", "skip"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sound_file_passes_at_several_shapes(dynamic, padding, device, verify):
    model = encoder(layers=1, dynamic=dynamic)[0]
    status, text = verify(model, *LIMITS, "--padding", padding, device=device)
    assert status == 0, text
    assert re.findall(r"at input_ids:(\w+)", text) == ["3x11", "4x24", "1x24", "1x1"]
    assert "what quantization cost was not checked" in text


def test_what_agrees_is_counted_unless_it_is_verbose(verify):
    (_, short), (_, long) = (verify(encoder()[0], *SHAPES, *flags) for flags in ([], ["-v"]))
    (count,) = re.findall(r"inner tensors that agree with onnxruntime: (\d+)", short)
    assert long.count("\nok ") - short.count("\nok ") == int(count) > 0


@pytest.mark.parametrize("batch", [1, 4])
def test_attention_that_ignores_its_mask(batch, monkeypatch, verify):
    right = Attention.evaluate
    monkeypatch.setattr(Attention, "evaluate", lambda p, x: right(p, x | {"mask": 0 * x["mask"]}))
    status, text = verify(encoder()[0], "--shapes", f"batch={batch},seq=24")
    assert status == 1
    assert re.search(r"WRONG +\w+ projected_attention", text)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.ravel()[: y.size // 8].fill(0),
        lambda y: y[..., :8].fill(0),
        lambda y: y[1, 2].fill(0),
        lambda y: np.multiply(y, 100, out=y),
        lambda y: y.put(7, np.nan),
    ],
    ids=["first eighth zeroed", "columns zeroed", "a row zeroed", "times 100", "one NaN"],
)
def test_a_wrong_output_after_sound_operators(change, monkeypatch, verify):
    spoil(monkeypatch, Plan, "run_reference", change)
    status, text = verify(encoder()[0], *SHAPES)
    assert status == 1
    assert "the first to disagree is output" in text


@pytest.mark.parametrize("out", ["bytes", "floats"])
@pytest.mark.parametrize("factor", [0.985, 1.015])
def test_scales_that_are_slightly_off(out, factor, monkeypatch, verify):
    assert verify(tall_product(out))[0] == 0
    right = Gemm.evaluate
    monkeypatch.setattr(
        Gemm, "evaluate", lambda p, x: right(p, x | {"scale": x["scale"] * np.float32(factor)})
    )
    status, text = verify(tall_product(out))
    assert status == 1
    assert re.search(r"WRONG +\w+ gemm .* its scale is .1\.\d% off", text)


@pytest.mark.parametrize("out", ["bytes", "floats"])
@pytest.mark.parametrize(
    "change",
    [lambda y: np.copyto(y[..., 100:120, :], y[..., 200:220, :]), lambda y: y[..., 100, :].fill(0)],
    ids=["20 garbage rows", "one zeroed row"],
)
def test_a_few_wrong_rows_in_4096(out, change, monkeypatch, verify):
    spoil(monkeypatch, Gemm, "evaluate", change)
    status, text = verify(tall_product(out))
    assert status == 1
    assert re.search(r"WRONG +\w+ gemm .* row 1[01]\d is", text)


@pytest.mark.parametrize("ties", ["rare", "many"])
def test_bytes_that_are_all_one_step_off(ties):
    want = np.random.default_rng(0).integers(-100, 100, (64, 64), "int8")
    assert not closeness(want + 1, want, ties).agrees
    assert closeness(want + want % 2, want, ties).agrees == (ties == "many")


def off_by_one(monkeypatch):
    right = interpreter.compute

    def wrong(node, *rest):
        result = right(node, *rest)
        return result + 1 if (node.op, node.dtype) == ("cumsum", "float64") else result

    monkeypatch.setattr(interpreter, "compute", wrong)


def test_an_off_by_one_in_an_operator_that_tvm_runs(monkeypatch, verify):
    assert verify(running_sums())[0] == 0
    off_by_one(monkeypatch)
    status, text = verify(running_sums())
    assert status == 1
    assert re.search(r"WRONG +tvm .*CumSum", text)


@pytest.mark.parametrize(
    ("model", "options", "fault", "culprit"),
    [
        (running_sums(), Options(), off_by_one, "tvm"),
        (
            encoder()[0],
            Options(max_shapes="batch=4,seq=24", padding="skip"),
            lambda patch: spoil(patch, Gemm, "evaluate", lambda y: y[..., 1, :].fill(0)),
            "projected_attention",
        ),
    ],
    ids=["in TVM's code", "in a packed kernel"],
)
def test_a_fault_that_only_the_compiled_model_has(model, options, fault, culprit, monkeypatch):
    def run_with_fault(plan, inputs):
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            return plan.run_reference(inputs)

    plan, wrong = make_plan(model, Gpu(90), options), []
    inputs = cases_for(plan.signature, None)[0]
    for run in Plan.run_reference, run_with_fault:
        for module in verifying, launches:
            monkeypatch.setattr(module, "compile_plan", lambda plan, run=run: run.__get__(plan))
        wrong.append([c for c in Verifier(model, plan, True).check(inputs) if not c.agrees])
    assert not wrong[0]
    assert re.search(culprit, wrong[1][0].kernel)


@pytest.mark.gpu
def test_operators_that_tvm_runs_are_checked_on_the_gpu(verify):
    status, text = verify(running_sums(), device="cuda")
    assert status == 0, text


@pytest.mark.parametrize("shape", [(4, 24), (1, 1)])
def test_a_fault_at_one_shape_of_the_shipped_file(shape, monkeypatch, verify):
    spoil(monkeypatch, Plan, "run_reference", lambda y: y.shape[:2] == shape and y.fill(0))
    assert verify(encoder()[0], *LIMITS)[0] == 1


def test_given_inputs_are_cut_and_repeated_to_other_shapes(tmp_path, verify):
    model, feeds = encoder(layers=1)
    np.savez(tmp_path / "in.npz", **feeds)
    status, text = verify(model, *LIMITS, "--inputs", str(tmp_path / "in.npz"))
    assert status == 0
    assert re.findall(r"at input_ids:(\w+)", text)[:3] == ["2x9", "3x11", "4x24"]


def test_skipped_padding_that_an_output_reads(verify):
    model = encoder(layers=1)[0]
    last = onnx.helper.make_node("ReduceMax", [model.graph.output[0].name, "axes"], ["pooled"])
    model.graph.node.append(last)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "axes"))
    model.graph.output[0].name = "pooled"
    status, text = verify(model, *SHAPES, "--padding", "skip")
    assert status == 1
    assert "use --padding keep" in text


def test_made_up_masks_are_ragged():
    plan = make_plan(encoder(layers=1)[0], Gpu(90), Options("batch=4,seq=100"))
    (inputs,) = cases_for(plan.signature, None)
    assert inputs["attention_mask"].sum(1).tolist() == [100, 70, 40, 10]
    assert inputs["input_ids"].max() > 1


def test_a_compiled_file_is_told_what_is_needed(tmp_path, capsys):
    (tmp_path / "model.so").write_bytes(b"\x7fELF")
    assert main(["verify", str(tmp_path / "model.so")]) == 1
    assert "verify needs the ONNX file" in capsys.readouterr().err
