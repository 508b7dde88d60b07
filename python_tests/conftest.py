import os
from pathlib import Path

import pytest

from tvm_int8cuda.support.gpu import devices
from tvm_int8cuda.support.tvm_version import is_relay_generation

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or importing onnxruntime contacts its makers


def pytest_ignore_collect(collection_path, config):
    """Each generation of TVM has its own environment, and its own tests."""
    if not collection_path.match("test_*.py"):
        return None
    # Every worker imports every file, and GPU time is dear.
    if config.option.markexpr == "gpu" and "mark.gpu" not in collection_path.read_text():
        return True
    relay = Path(__file__).parent / "codegen/relay"
    return (relay in collection_path.parents) != is_relay_generation() or None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not devices():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
