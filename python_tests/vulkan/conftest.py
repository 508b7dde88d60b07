import pytest

from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.driver.devices import device_name
from tvm_int8cuda.support.gpu import VULKAN


def pytest_runtest_setup(item):
    if item.get_closest_marker("vulkan"):
        try:
            device_name(VULKAN, "")
        except Int8CudaError as error:
            pytest.skip(str(error))
