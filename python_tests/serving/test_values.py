"""Values, as other libraries read them through DLPack."""

import numpy as np
import pytest
import tvm_ffi

from tvm_int8cuda.serving.values import Value


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16"])
@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_a_bare_address_on_a_gpu_keeps_its_device_type_and_shape(shape, dtype):
    value = Value.at(1 << 40, shape, dtype, gpu=2)
    for tensor in (value.tensor(), tvm_ffi.from_dlpack(value.__dlpack__())):
        assert (tensor.data_ptr(), tensor.__dlpack_device__()) == (1 << 40, (2, 2))
        assert (tuple(tensor.shape), str(tensor.dtype)) == (shape, dtype)


def test_a_tensor_outlives_the_value_that_held_it():
    value = Value.of(tvm_ffi.from_dlpack(np.arange(1 << 20)))
    tensor = tvm_ffi.from_dlpack(value.__dlpack__())
    del value
    np.testing.assert_array_equal(np.from_dlpack(tensor), np.arange(1 << 20))
