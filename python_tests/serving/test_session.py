"""`InferenceSession` beside onnxruntime's."""

import pickle
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

from python_tests.onnx_builder import Builder, encoder
from python_tests.runtime.test_model_on_gpu import tokens
from tvm_int8cuda import InferenceSession, Int8CudaError
from tvm_int8cuda.driver.verify import cosine, onnxruntime_session
from tvm_int8cuda.serving import builds, store
from tvm_int8cuda.serving.limits import Limits, candidates
from tvm_int8cuda.support import gpu

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
same = np.testing.assert_array_equal


def two_outputs(table_rows=77):
    """Adds a table of positions, as CLIP does."""
    b = Builder()
    x = b.input(b.normal(2, 9, 16), "x", ("batch", "seq"))
    x = b.Add(x, b.Slice(b.normal(table_rows, 16), [0], b.Shape(x, start=1, end=2), [0]))
    y = b.dense(b.fake_quantize(x, 0.05), 16, 32)
    model = onnx.shape_inference.infer_shapes(b.model(y, b.ReduceMax(y, [1], keepdims=0)))
    model.producer_name, model.model_version = "a test", 3
    onnx.helper.set_model_props(model, {"names": "cat, dog"})
    return model.SerializeToString()


MODEL = two_outputs()
THEIRS = onnxruntime_session(onnx.load_from_string(MODEL))
ROWS, POOLED = (each.name for each in THEIRS.get_outputs())


def feed(batch, length):
    return {"x": np.random.default_rng(0).standard_normal((batch, length, 16), "float32")}


def close(got, wanted):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
    assert all(cosine(x, y) > 0.999 for x, y in zip(got, wanted, strict=True))


def logged(caplog):
    return [message.split(", for ")[-1] for message in caplog.messages]


@pytest.fixture(scope="module", params=DEVICES)
def session(request):
    options, providers = onnxruntime.SessionOptions(), [("CUDAExecutionProvider", {})]
    return InferenceSession(MODEL, options, providers, device=request.param)


def test_it_describes_a_model_as_onnxruntime_does(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(MODEL)
    for ours in map(InferenceSession, (MODEL, path, str(path))):
        assert [vars(each) for each in ours.get_inputs()] == [
            {"name": x.name, "type": x.type, "shape": x.shape} for x in THEIRS.get_inputs()
        ]
        assert [(x.name, x.type, x.shape[-1]) for x in ours.get_outputs()] == [
            (x.name, x.type, x.shape[-1]) for x in THEIRS.get_outputs()
        ]
        for name, value in vars(ours.get_modelmeta()).items():
            assert value == getattr(THEIRS.get_modelmeta(), name)
        assert ours.get_providers() == ["CUDAExecutionProvider"]
    on_second = InferenceSession(MODEL, providers=[("CUDAExecutionProvider", {"device_id": 1})])
    assert on_second.get_provider_options() == {"CUDAExecutionProvider": {"device_id": "1"}}


def test_run(session):
    inputs = feed(2, 9)
    for names in (None, [], [POOLED, ROWS], [POOLED]):
        close(session.run(names, inputs), THEIRS.run(names, inputs))
    wanted = session.run(None, inputs)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(inputs["x"])
    for given in (inputs["x"].tolist(), value):
        same(session.run([ROWS], {"x": given})[0], wanted[0])
    same(session.run_with_ort_values([POOLED], {"x": value})[0].numpy(), wanted[1])
    answers = queue.Queue()
    session.run_async([POOLED], inputs, lambda *answer: answers.put(answer), "mine")
    (pooled,), *rest = answers.get(timeout=60)
    same(pooled, wanted[1])
    assert rest == ["mine", ""]


def test_bad_calls_say_why_and_do_no_harm(session):
    good = feed(2, 9)
    for names, inputs, message in (
        (["pooled"], good, "no output 'pooled'"),
        (POOLED, good, "must be a list"),
        (None, {}, "no value was given for x"),
        (None, [good["x"]], "Give a dict"),
        (None, good | {"y": 1}, "no input 'y'"),
        (None, {"x": good["x"][0]}, "rank"),
        (None, {"x": good["x"][:0]}, "is empty"),
        (None, {"x": [[[1.0], [1.0, 2.0]]]}, "ragged"),
        (None, {"x": good["x"].astype("int64")}, "takes float32"),
        (None, feed(1, 78), "78"),
    ):
        with pytest.raises(Int8CudaError, match=message):
            session.run(names, inputs)
    close(session.run(None, good), THEIRS.run(None, good))


def test_binding_on_the_host(session):
    inputs, binding = feed(3, 5), session.io_binding()
    rows, pooled = session.run(None, inputs)
    buffer = np.zeros_like(rows)
    binding.bind_input("x", "cpu", 0, np.float32, (3, 5, 16), inputs["x"].ctypes.data)
    with pytest.raises(Int8CudaError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_output(POOLED)
    binding.bind_output(ROWS, "cpu", 0, onnx.TensorProto.FLOAT, rows.shape, buffer.ctypes.data)
    session.run_with_iobinding(binding)
    same(buffer, rows)
    same(binding.copy_outputs_to_cpu()[0], pooled)
    assert [value.shape() for value in binding.get_outputs()] == [[3, 32], [3, 5, 32]]
    binding.bind_cpu_input("x", feed(3, 6)["x"])
    with pytest.raises(Int8CudaError, match="Bind one that fits"):
        session.run_with_iobinding(binding)
    same(buffer, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("from_host", [False, True])
def test_binding_on_the_gpu(offset, from_host):
    torch, session = pytest.importorskip("torch"), InferenceSession(MODEL)
    rows, pooled = session.run(None, feed(3, 5))
    x, binding = torch.from_numpy(feed(3, 5)["x"]).cuda(), session.io_binding()
    buffer = torch.zeros(offset + rows.size, device="cuda")[offset:]
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    if from_host:
        binding.bind_cpu_input("x", feed(3, 5)["x"])
    binding.bind_output(ROWS, "cuda", 0, np.float32, rows.shape, buffer.data_ptr())
    binding.bind_output(POOLED, "cuda")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    same(buffer.cpu().numpy(), rows.ravel())
    same(binding.copy_outputs_to_cpu()[1], pooled)
    assert binding.get_outputs()[1].device_name() == "cuda"
    same(torch.from_dlpack(binding.get_outputs()[1]).cpu().numpy(), pooled)
    same(session.run([POOLED], {"x": x})[0].cpu().numpy(), pooled)


def test_limits_grow_up_to_what_the_model_takes(caplog):
    session = InferenceSession(MODEL, device="cpu")
    shapes = [(1, 7), (32, 77), (40, 3), (2, 70), (64, 77)]
    calls = [feed(*shape) for shape in shapes for _ in range(2)]
    for inputs in calls[:4]:
        close(session.run(None, inputs), THEIRS.run(None, inputs))
    assert logged(caplog) == ["batch up to 32, seq up to 77"]
    results = ThreadPoolExecutor(4).map(lambda inputs: session.run(None, inputs), calls[4:])
    for inputs, got in zip(calls[4:], results, strict=True):
        close(got, THEIRS.run(None, inputs))
    assert logged(caplog)[1:] == ["batch up to 64, seq up to 77"]


def test_a_model_that_takes_only_fixed_shapes(monkeypatch, caplog):
    def only_fixed(model, gpu, options, make_plan=builds.make_plan):
        if options.max_shapes:
            raise Int8CudaError("no free dimensions")
        return make_plan(model, gpu, options)

    monkeypatch.setattr(builds, "make_plan", only_fixed)
    session = InferenceSession(MODEL, device="cpu")
    for shape in [(2, 3), (2, 4), (2, 3)]:
        close(session.run(None, feed(*shape)), THEIRS.run(None, feed(*shape)))
    assert logged(caplog) == ["batch=2, seq=3", "batch=2, seq=4"]


def test_every_candidate_covers_its_call():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes, latest, most = (
            dict(zip("abc", (2 ** rng.uniform(0, 10, 3)).astype(int).tolist(), strict=True))
            for _ in range(3)
        )
        given = Limits({"c": sizes["c"]} if rng.random() < 0.3 else {}, {"b": most["b"]})
        found = list(candidates(sizes, 99, "a", [77, 514], given, Limits({}, latest)))
        assert all(limits.covers(sizes) for limits in found)
        assert found[-1] == Limits(sizes, {})


def test_it_never_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(gpu, "devices", lambda: ())
    session = InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    with pytest.raises(Int8CudaError, match=r'no NVIDIA GPU.*device="cpu"'):
        session.run(None, feed(1, 2))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (MODEL[:200], {}, "truncated"),
        ("missing.onnx", {}, "cannot read"),
        (None, {}, "Give a path or bytes"),
        (MODEL, {"device": "tpu"}, "Give 'cuda'"),
        (MODEL, {"max_shape": {}}, "no option 'max_shape'"),
        (MODEL, {"max_shapes": {"y": 3}}, "no input or free dimension 'y'"),
    ],
    ids=range(6),
)
def test_what_cannot_be_opened(source, options, message):
    with pytest.raises(Int8CudaError, match=message):
        InferenceSession(source, **options)


def test_only_outputs_and_pickling_on_the_cpu():
    session = InferenceSession(
        MODEL, onnxruntime.SessionOptions(), device="cpu", only_outputs=POOLED
    )
    wanted = session.run(None, feed(2, 3))
    close(wanted, THEIRS.run([POOLED], feed(2, 3)))
    same(pickle.loads(pickle.dumps(session)).run(None, feed(2, 3)), wanted)


def test_a_restart_a_pickle_and_a_compiled_file_compile_nothing(monkeypatch, tmp_path):
    model, arch = encoder()[0], gpu.choose_gpu(None, or_default=True).name
    options = {"max_shapes": "batch=4,seq=64", "arch": arch}
    first = InferenceSession(model, **options)
    monkeypatch.setattr(builds, "make_plan", None)
    restarted = InferenceSession(model.SerializeToString(), **options)
    monkeypatch.setattr(store, "cached", None)
    sessions = [restarted, pickle.loads(pickle.dumps(first))]
    for each in sessions:
        each._runs.for_call(tokens(3, 9))[0].save(tmp_path / "m.so")
    sessions.append(InferenceSession(tmp_path / "m.so"))
    sessions.append(InferenceSession((tmp_path / "m.so").read_bytes(), trust_code=True))
    for each in sessions:
        assert each.get_inputs() == first.get_inputs()
        assert each.get_modelmeta() == first.get_modelmeta()
        if gpu.devices():
            same(each.run(None, tokens(3, 9)), first.run(None, tokens(3, 9)))
    for options in ({"device": "cpu"}, {"float": "fp32"}):
        with pytest.raises(Int8CudaError, match="ONNX file"):
            InferenceSession(tmp_path / "m.so", **options)


def test_a_restart_finds_the_limits_that_it_grew_to(monkeypatch, tmp_path, caplog):
    class Compiled:
        """Stands in for nvcc, and for the file."""

        def __init__(self, *_):
            self._signature = plans[-1].signature

        def save(self, path):
            path.write_text("a file")

    plans = []
    monkeypatch.setenv("TVM_INT8CUDA_CACHE", str(tmp_path))
    monkeypatch.setattr(builds, "compile_plan", lambda plan: plans.append(plan) or Compiled())
    monkeypatch.setattr(builds, "Model", Compiled)

    def start(model, *shapes, **options):
        caplog.clear()
        session = InferenceSession(model, arch="sm_90", **options)
        for shape in shapes:
            session._runs.for_call(feed(*shape))
        return logged(caplog)

    assert len(start(MODEL, (1, 5), (100, 5))) == 2
    assert start(MODEL, (2, 9), (128, 77)) == []
    assert len(start(MODEL, (2, 9), float="fp32")) == len(start(two_outputs(78), (2, 9))) == 1
