"""A small ResNet as onnxruntime's static quantizer writes it."""

from unittest import mock

import onnx
import onnxruntime
from onnxruntime import quantization

from python_tests.quantizer.float_models import images, residual_network


def quantized_resnet(folder, symmetric=True, per_channel=False):
    """The model, and inputs for a batch of 2."""
    options = onnxruntime.SessionOptions()
    # This folds the batch norms into the filters.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "float.onnx")
    onnxruntime.InferenceSession(residual_network().SerializeToString(), options)
    quantization.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        mock.Mock(get_next=mock.Mock(side_effect=[images(8), None])),
        per_channel=per_channel,
        extra_options={"ActivationSymmetric": symmetric},
    )
    return onnx.load(folder / "int8.onnx"), images(2, seed=1)
