"""Saying early what `compile` will refuse."""

import onnx

from ..importer import check_operators, import_onnx
from ..problems import Arrays
from ..support.errors import Int8CudaError
from .network import Network
from .running import without_weights
from .storage import weight_bytes

_MOST_BYTES = 2**28  # importing takes several copies of the weights


def refused_operators(net: Network) -> str | None:
    """Takes no time, and knows operators only by their names and types."""
    try:
        check_operators(without_weights(net)[0])
    except Int8CudaError as error:
        return f"compile will refuse this model: {error}"
    return None


def refused_at_shapes(model: onnx.ModelProto, feed: Arrays) -> str | None:
    """Also knows their attributes, and which branch each If takes."""
    if weight_bytes(model) > _MOST_BYTES:
        return None
    try:
        import_onnx(model, {name: x.shape for name, x in feed.items()})
    except Int8CudaError as error:
        return f"compile will refuse this model: {error}"
    return None
