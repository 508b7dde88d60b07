import pytest

from python_tests.released import stored
from tvm_int8cuda.support.gpu import Gpu, devices


@pytest.mark.gpu
def test_a_file_that_a_release_compiled_runs(tmp_path):
    if devices()[0].gpu != Gpu(90):
        pytest.skip("needs sm_90")
    stored.check_runs(stored.load("encoder_relay", tmp_path), "quantized_encoder")
