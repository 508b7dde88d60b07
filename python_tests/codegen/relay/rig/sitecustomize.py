"""On the path of the Relay tests, so that AutoTVM's subprocesses get the CUDA add-on too."""

import math
import os
import sys
import types

import cuda_addon
import numpy as np


def _onnx_types(name):
    if name != "TENSOR_TYPE_TO_NP_TYPE":
        raise AttributeError(name)
    from onnx import helper

    return {kind: helper.tensor_dtype_to_np_dtype(kind) for kind in helper.get_all_tensor_dtypes()}


# TVM's ONNX importer reads one table from this module, which onnx 1.19 removed.
sys.modules["onnx.mapping"] = types.ModuleType("onnx.mapping")
sys.modules["onnx.mapping"].__getattr__ = _onnx_types
np.math = math  # relay.quantize uses this alias, which NumPy 2 removed

os.environ["TOPHUB_LOCATION"] = "NONE"  # or relay.build downloads tuning logs
cuda_addon.load()
