"""Turning a float ONNX model into a standard int8 one."""

import onnx

from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .layers import find_sites
from .per_token import write_per_token
from .prepare import read_float_model


def quantize_model(source: PathLike | onnx.ModelProto) -> onnx.ModelProto:
    net = read_float_model(source)
    sites = [site for site in find_sites(net) if not site.is_image]
    if not sites:
        raise Int8CudaError("the model has no product with constant weights to quantize.")
    for site in sites:
        write_per_token(net, site)
    net.tidy()
    return net.to_model()
