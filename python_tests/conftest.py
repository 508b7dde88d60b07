import pytest

from tvm_int8cuda.gpu import devices


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and item.get_closest_marker("gpu") and not devices():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
