"""What a compiled model does with no GPU: describing itself, travelling, and refusing."""

import pickle

import numpy as np
import pytest

import tvm_int8cuda
from python_tests.onnx_builder import encoder
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.runtime import container
from tvm_int8cuda.runtime.builds import Build, best_build, builds_of
from tvm_int8cuda.runtime.warm_up import warm_up_calls
from tvm_int8cuda.support import gpu


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.so"
    tvm_int8cuda.compile(encoder()[0], max_shapes="batch=4,seq=64", arch="sm_90").save(path)
    return path


def test_inputs_and_outputs_have_shapes_types_and_limits(path):
    model = tvm_int8cuda.load(path)
    assert list(model.inputs) == ["input_ids", "attention_mask"]
    ids, (hidden,) = model.inputs["input_ids"], model.outputs.values()
    assert (ids.shape, ids.dtype, ids.limits) == (("batch", "seq"), "int64", (4, 64))
    assert (hidden.shape, hidden.dtype) == (("batch", "seq", 64), "float32")
    assert hidden.limits == (4, 64, 64)


def test_a_pickle_carries_the_file(path, tmp_path):
    (own := tmp_path / "own.so").write_bytes(path.read_bytes())
    sent = pickle.dumps(tvm_int8cuda.load(own, device=3))
    own.unlink()
    (copy := pickle.loads(sent)).save(own)
    assert own.read_bytes() == path.read_bytes()
    assert copy._device is None


def test_damage_anywhere_is_found(path, tmp_path):
    good, damaged = path.read_bytes(), tmp_path / "m.so"
    places = [*np.random.default_rng(0).integers(0, len(good), 20), good.rindex(b"input_ids")]
    for place in places:
        damaged.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        with pytest.raises(Int8CudaError, match=r"damaged|truncated"):
            tvm_int8cuda.load(damaged)


def test_the_newest_build_that_fits_the_gpu_is_chosen(path):
    (own,) = builds_of(container.read_description(path))
    assert own.arch == 90
    assert 0 < own.shared_bytes <= gpu.Gpu(90).shared_bytes

    def chosen(arch, *builds):
        return best_build(builds, gpu.Device("a card", gpu.Gpu(arch))).arch

    small, large = Build(80, 99 << 10), Build(80, 144 << 10)
    assert [chosen(arch, own, small, Build(86, 0)) for arch in (80, 89, 90)] == [80, 86, 90]
    with pytest.raises(Int8CudaError, match=r'needs 144 KiB.*has 99 KiB.*arch="sm_89"'):
        chosen(89, large, own)
    with pytest.raises(Int8CudaError, match=r'for sm_80, sm_90, and this GPU.*arch="sm_120"'):
        chosen(120, small, own)


def test_warming_up_takes_shapes_as_compiling_does(path):
    signature = tvm_int8cuda.load(path)._signature

    def shapes(given):
        return {
            signature.host_arrays(x)["input_ids"].shape for x in warm_up_calls(signature, given)
        }

    assert shapes({"input_ids": (2, 9)}) == shapes("batch=2, seq=9") == {(2, 9)}
    assert shapes([{"seq": 5}, "attention_mask:1x3"]) == {(4, 5), (1, 3)}
    assert {(4, 64), (1, 64), (1, 8), (1, 1)} < shapes(None)
    for wrong, message in (
        ({"input_ids": (5, 9)}, "max_shapes"),
        ({"input_ids": (5,)}, "rank"),
        ({"input_id": (2, 9)}, "Did you mean"),
        ({"seq": (2, 9)}, "one size"),
        ((2, 9), "Name the input"),
    ):
        with pytest.raises(Int8CudaError, match=message):
            shapes(wrong)
